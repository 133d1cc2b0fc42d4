"""Disks that fail in the middle of a migration. The guest must end up whole on one host.

The guest's disk is so small that it rewrites every MiB five times a second.
"""

import json
import time
from contextlib import contextmanager

import pytest

from tests.lab.harness import migration
from tests.lab.harness.guest_storage import THIN_POOL
from tests.lab.harness.observe import cli
from tests.lab.migration.crashes import finish, freeze_at

SIZE = 4  # MiB.
MIRROR = "vm--mover-pvmove0"
FAILING = "bad-flushes"
# For each kind of storage, the host's LV, and the sector at which the guest's disk begins in it.
VOLUMES = {"two-tier": ("lab-vm--mover", 8192), "lv": ("lab-mover--vda", 0)}
# The early fault begins before anything is copied. The late one begins just before the handover:
# by then a two-tier volume has been compared, and QEMU is about to copy a plain LV.
STEPS = {"early": "copy", "late": "handover"}


def replacing(target):
    """Return a fault that puts the first MiB of the guest's disk behind this target."""

    def table(length, device, offset, start):
        end = start + 2048
        return [
            *([f"0 {start} linear {device} {offset}"] if start else []),
            f"{start} 2048 {target.format(f'{device} {offset + start}')}",
            f"{end} {length - end} linear {device} {offset + end}",
        ]

    return table


def failing_flushes(length, device, offset, _):
    """dm-delay takes one device for reads, one for writes and one for flushes."""
    return [f"0 {length} delay {device} {offset} 0 {device} {offset} 0 /dev/mapper/{FAILING} 0 0"]


FAULTS = {
    "writes": replacing("flakey {} 0 1000 1 error_writes"),
    "flushes": failing_flushes,
    "sectors": replacing("error"),
}


@pytest.fixture(scope="module")
def kept():
    return {}


@pytest.fixture
def writer(shared_host, kept, request, kind):
    """One guest goes from test to test, and is replaced after a failure or for another kind."""
    failures, found = request.session.testsfailed, kept.pop(kind, None)
    kept.clear()
    if found:
        found.write()
    else:
        found = migration.WritingGuest(shared_host.take_cluster(), kinds=[kind], size=SIZE).start()
    yield found
    if request.session.testsfailed == failures:
        kept[kind] = found


@contextmanager
def damaged(host, fault, kind):
    """Replace the table of the host's LV for the time of the block, unless the LV is deleted."""
    name, start = VOLUMES[kind]
    script = f"dmsetup load {name}; dmsetup resume --nolockfs --noudevsync {name}"
    original = host.run(["dmsetup", "table", name]).stdout
    _, length, _, device, offset = original.split()
    failing = f"0 {length} flakey {device} {offset} 0 1000 1 error_writes"
    host.run(["dmsetup", "create", FAILING], stdin=failing)
    host.run(script, stdin="\n".join(fault(int(length), device, int(offset), start)))
    try:
        yield
    finally:
        host.run(f"dmsetup info {name} >/dev/null || exit 0; {script}", stdin=original)
        host.run(["dmsetup", "remove", "--retry", FAILING])


def check_whole(writer, result, figures, may_see_errors=False):
    """A guest gets the errors of its own disk, as it would without a migration."""
    figures(result["outcome"], result["message"])
    assert (result["outcome"], result["state"]) in (("moved", "running"), ("stayed", "running"))
    if may_see_errors:
        writer.errors = writer.guest.wait_for_progress().errors
    figures("acknowledged writes", writer.check().devices["vda"].requests)
    writer.check_tidy()


def cases(faults):
    in_release = {("two-tier", "source", "writes"), ("two-tier", "destination", "flushes")}
    return [
        pytest.param(
            *(kind, side, fault, when),
            marks=[pytest.mark.release] * ((kind, side, fault) in in_release and when == "late"),
        )
        for kind in VOLUMES
        for side in ("source", "destination")
        for fault in faults
        for when in STEPS
    ]


@pytest.mark.parametrize(("kind", "side", "fault", "when"), cases(FAULTS))
def test_a_disk_that_fails_requests(writer, figures, kind, side, fault, when):
    cgroup = freeze_at(writer, STEPS[when])
    with damaged(writer.host if side == "source" else writer.other, FAULTS[fault], kind):
        time.sleep(2)
        result = finish(writer, cgroup)
    if side == "destination":
        assert result["outcome"] == "stayed"
    check_whole(writer, result, figures, may_see_errors=side == "source")


@pytest.mark.parametrize("kind", ["two-tier"])
@pytest.mark.parametrize("side", ["source", "destination"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_has_passed_before_the_worker_sees_it(writer, figures, kind, side, fault):
    """The kernel forgets a failed flush, and 0.4.0 then lost the guest's later writes."""
    cgroup = freeze_at(writer, "handover")
    with damaged(writer.host if side == "source" else writer.other, FAULTS[fault], kind):
        time.sleep(3)
    time.sleep(5)
    check_whole(writer, finish(writer, cgroup), figures, may_see_errors=side == "source")


@pytest.mark.parametrize("kind", VOLUMES)
@pytest.mark.parametrize("when", STEPS)
def test_a_destination_that_alters_what_is_written(writer, figures, kind, when):
    altering = replacing("flakey {} 0 1000 5 corrupt_bio_byte 100 w 255 0")
    cgroup = freeze_at(writer, STEPS[when])
    with damaged(writer.other, altering, kind):
        result = finish(writer, cgroup)
    check_whole(writer, result, figures)


@pytest.mark.parametrize("kind", VOLUMES)
@pytest.mark.parametrize("when", STEPS)
def test_a_source_that_alters_some_of_what_is_read(writer, release, figures, kind, when):
    if release == 12:
        pytest.skip("this kernel's dm-flakey cannot alter requests at random")
    cgroup = freeze_at(writer, STEPS[when])
    # The probability is in billionths.
    altering = replacing("flakey {} 0 1000 2 random_read_corrupt 300000000")
    with damaged(writer.host, altering, kind):
        result = finish(writer, cgroup)
    check_whole(writer, result, figures)


@contextmanager
def full_pool(host, kind):
    """As by default, writes wait for a minute before they fail. Each needs a new block."""
    host.run(f"""
        lvchange --errorwhenfull y {THIN_POOL} || true
        lvcreate --yes --virtualsize=1g --name=filler {THIN_POOL}
        dd if=/dev/zero of=/dev/lab/filler bs=1M oflag=direct || true
        lvchange --errorwhenfull n {THIN_POOL}
        lvcreate --snapshot --name=held lab/{"mover-vda" if kind == "thin" else "vm-mover"}
    """)
    try:
        yield
    finally:
        host.run(["lvremove", "--yes", "lab/filler", "lab/held"])


@pytest.mark.parametrize("kind", ["two-tier-thin", "thin"])
@pytest.mark.parametrize("when", STEPS)
def test_a_thin_pool_that_fills_on_the_destination(writer, figures, kind, when):
    cgroup = freeze_at(writer, STEPS[when])
    with full_pool(writer.other, kind):
        result = finish(writer, cgroup)
    figures("the longest write in ms", longest := writer.guest.progress().devices["vda"].longest_ms)
    assert result["outcome"] == "stayed"
    check_whole(writer, result, figures)
    # The link timeout has freed the guest's writes, and not the pool's own.
    assert longest < 50_000


@pytest.mark.parametrize("kind", ["two-tier-thin", "thin"])
@pytest.mark.parametrize("when", STEPS)
def test_a_thin_pool_that_fills_on_the_source(writer, figures, kind, when):
    """QEMU pauses a guest whose disk is full, as it would without a migration."""
    cgroup = freeze_at(writer, STEPS[when])
    with full_pool(writer.host, kind):
        result = finish(writer, cgroup)
        writer.host.wait_until(lambda: writer.guest.state() == "paused", "the pause", 120)
    writer.guest.virsh("resume")
    assert result["outcome"] == "stayed"
    check_whole(writer, result | {"state": writer.guest.state()}, figures)


@pytest.mark.parametrize("kind", ["two-tier"])
def test_a_copy_that_fails_while_the_worker_is_dead_goes_on(writer, figures, kind):
    source, destination = writer.host, writer.other
    cgroup = freeze_at(writer, "activate")
    source.run(f"echo 1 >{cgroup}/cgroup.kill")
    with damaged(destination, FAULTS["sectors"], kind):
        source.wait_until(f"dmsetup status --noflush {MIRROR} | grep -q ' 1 AD '", timeout=20)
    resumed = cli(source, "migrate", "--resume", "--json", "mover")
    (result,) = json.loads(resumed.stdout)["migrations"]
    assert result["outcome"] == "moved" and {"restore", "mirror"} <= set(result["steps"])
    writer.guest.host = destination
    check_whole(writer, result, figures)


@pytest.mark.parametrize("kind", ["two-tier"])
def test_a_destination_that_fails_while_it_copies_from_a_lun(writer, shared_host, figures, kind):
    destination = writer.other
    migration.export_lun(shared_host.take_storage_server(), writer.hosts, size=128)
    cgroup = freeze_at(writer, "verify-there", *migration.VIA)
    with damaged(destination, FAULTS["sectors"], kind):
        # The destination frees the guest's writes by itself, since the source is frozen.
        destination.wait_until(f"dmsetup table {MIRROR} | grep -q linear", timeout=20)
    result = finish(writer, cgroup)
    assert result["outcome"] == "moved"
    assert "a request has failed on the new copy" in result["warnings"][-1]
    check_whole(writer, result, figures)
