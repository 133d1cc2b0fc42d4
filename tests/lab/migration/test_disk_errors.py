"""Disks that fail requests in the middle of a migration. No acknowledged write may be lost."""

import json
import time
from contextlib import contextmanager

import pytest

from tests.lab.harness import migration
from tests.lab.harness.observe import cli
from tests.lab.migration.crashes import EVENTS, finish, freeze_at, thaw

OUTER, MIRROR = "lab-vm--mover", "vm--mover-pvmove0"
# In sectors of the outer LV: where the unused first volume and then vda begin, and their size.
SPARE, VDA, SIZE = 8192, 73728, 65536


@pytest.fixture(scope="module")
def kept():
    return []


@pytest.fixture
def writer(shared_host, kept, request):
    """One guest goes from test to test, and is replaced only after a failure."""
    failures = request.session.testsfailed
    if kept:
        found = kept.pop().write()
    else:
        hosts = shared_host.take_cluster()
        migration.two_tier(hosts[0], "mover", "spare", 32)
        found = migration.WritingGuest(hosts, disks=2).start()
    yield found
    if request.session.testsfailed == failures:
        kept.append(found)


def failing_flushes(length, device, offset):
    """A flush goes to every target of a table, and no other request reaches the added one."""
    return [
        f"0 {length} linear {device} {offset}",
        f"{length} 8 flakey {device} {offset} 0 1000 1 error_writes",
    ]


def bad_sectors(start, count):
    def table(length, device, offset):
        end = start + count
        return [
            f"0 {start} linear {device} {offset}",
            f"{start} {count} error",
            f"{end} {length - end} linear {device} {offset + end}",
        ]

    return table


@contextmanager
def damaged(host, fault, name=OUTER):
    """Replaces the table of a linear LV for the time of the block."""
    script = f"dmsetup load {name}; dmsetup resume --nolockfs --noudevsync {name}"
    original = host.run(["dmsetup", "table", name]).stdout
    _, length, _, device, offset = original.split()
    host.run(script, stdin="\n".join(fault(int(length), device, int(offset))))
    try:
        yield
    finally:
        host.run(script, stdin=original)


def await_health(host, letters):
    host.wait_until(f"dmsetup status --noflush {MIRROR} | grep -q ' 1 {letters} '", timeout=20)


def await_warning(host):
    host.wait_until(f"grep -q '\"warning\"' {EVENTS}", timeout=60)


def check_whole(writer, figures):
    figures("acknowledged writes", writer.check().devices["vda"].requests)
    writer.check_tidy()


def check_rolled_back(writer, result, cause, figures):
    figures("said", result["message"])
    check_whole(writer, figures)
    assert (result["status"], result["state"]) == (4, "running")
    assert cause in result["message"]


def test_an_unreadable_sector_in_free_space_fails_no_request_of_the_guest(writer, figures):
    guest = writer.guest
    guest.work("randread", "vdb", depth=1)
    with damaged(writer.host, bad_sectors(SPARE + 2048, 8)):
        result = writer.migrate(expect=4)
    figures("longest write in ms", guest.progress().devices["vda"].longest_ms)
    writer.write()
    check_rolled_back(writer, result, "failed on the original", figures)


@pytest.mark.release
def test_a_destination_that_fails_flushes_for_a_while_after_the_comparison(writer, figures):
    """Under pvmove's mirror, the guest's later writes reached only the original."""
    cgroup = freeze_at(writer, "commit")
    with damaged(writer.other, failing_flushes):
        time.sleep(2)
    time.sleep(5)
    result = finish(writer, cgroup)
    figures("seconds, downtime", (result["seconds"], result["downtime"]))
    check_whole(writer, figures)
    assert (result["outcome"], result["warnings"]) == ("moved", [])


@pytest.mark.release
def test_a_destination_that_fails_the_last_flush_before_the_commit(writer, figures):
    source = writer.host
    cgroup = freeze_at(writer, "commit")
    # The commit waits for the guest's requests, after one flush and before the other.
    source.run(["dmsetup", "suspend", "--nolockfs", f"{MIRROR}_mimage_0"])
    thaw(source, cgroup)
    source.wait_until("dmsetup table --inactive vm--mover-vda | grep -q linear", timeout=60)
    with damaged(writer.other, failing_flushes):
        source.run(["dmsetup", "resume", "--noudevsync", f"{MIRROR}_mimage_0"])
        await_warning(source)
    check_rolled_back(writer, finish(writer, cgroup), "cannot flush the copy", figures)


@pytest.mark.release
def test_a_source_that_fails_one_write(writer, figures):
    cgroup = freeze_at(writer, "commit")
    with damaged(writer.host, bad_sectors(VDA, SIZE)):
        await_health(writer.host, "DA")
    time.sleep(3)
    check_rolled_back(writer, finish(writer, cgroup), "failed on the original", figures)


def test_a_source_that_goes_on_failing_writes_tells_the_guest(writer, figures):
    source, guest = writer.host, writer.guest
    cgroup = freeze_at(writer, "commit")
    with damaged(source, bad_sectors(VDA, SIZE)):
        await_health(source, "DA")
        thaw(source, cgroup)
        source.wait_until(lambda: guest.progress().errors > writer.errors, "an error", 60)
    result = finish(writer, cgroup)
    writer.errors = guest.progress().errors
    check_rolled_back(writer, result, "failed on the original", figures)


def test_a_copy_that_fails_while_the_worker_is_dead_starts_again(writer, figures):
    source, destination = writer.host, writer.other
    cgroup = freeze_at(writer, "commit")
    source.run(f"echo 1 >{cgroup}/cgroup.kill")
    with damaged(destination, bad_sectors(VDA, SIZE)):
        await_health(source, "AD")
    (result,) = json.loads(cli(source, "migrate", "--resume", "--json", "mover").stdout)[
        "migrations"
    ]
    assert result["outcome"] == "moved" and {"restore", "extend"} <= set(result["steps"])
    writer.guest.host = destination
    check_whole(writer, figures)


def test_a_destination_that_fails_a_write_while_it_copies_from_a_lun(writer, shared_host, figures):
    destination = writer.other
    migration.export_lun(shared_host.take_storage_server(), writer.hosts, size=128)
    cgroup = freeze_at(writer, "verify-there", *migration.VIA)
    with damaged(destination, bad_sectors(VDA, SIZE)):
        # The destination frees the guest's writes by itself, since the source is frozen.
        destination.wait_until(f"dmsetup table {MIRROR} | grep -q linear", timeout=20)
    result = finish(writer, cgroup)
    figures("warnings", result["warnings"])
    assert result["outcome"] == "moved"
    assert "a request has failed on the new copy" in result["warnings"][0]
    check_whole(writer, figures)
