"""Destinations that damage the copy, refuse the guest, or never come back."""

import json
import re
from contextlib import contextmanager

import pytest

from tests.lab.harness import migration
from tests.lab.harness.migration import WritingGuest
from tests.lab.harness.observe import cli
from tests.lab.migration import crashes

# Sectors of a volume group `bad`. The damage lies within the guest's first disk.
START, LENGTH, WHOLE = 40960, 2048, 262144
DAMAGE = {
    "fails writes and flushes": "flakey {0} {1} 0 1000 1 error_writes",
    "has bad sectors": "error",
    "alters a block": "flakey {0} {1} 0 1000 5 corrupt_bio_byte 100 w 255 0",
    "drops writes": "flakey {0} {1} 0 1000 1 drop_writes",
}


@pytest.fixture
def bad_group(cluster, damage):
    host = cluster[1]
    device = host.disk(size=WHOLE // 2048).source
    host.run(["wipefs", "--all", device])
    table = [
        f"0 {START} linear {device} 0",
        f"{START} {LENGTH} {DAMAGE[damage].format(device, START)}",
        f"{START + LENGTH} {WHOLE - START - LENGTH} linear {device} {START + LENGTH}",
    ]
    host.run(["dmsetup", "create", "bad-disk"], stdin="\n".join(table))
    host.run(["vgcreate", "--yes", "bad", "/dev/mapper/bad-disk"])
    yield "bad"
    if migration.leftovers(host):
        migration.scrub(host)
    host.run("vgremove --yes --force bad; dmsetup remove --retry bad-disk")


@pytest.mark.parametrize(
    "damage",
    [pytest.param(name, marks=[pytest.mark.release] * (name == "drops writes")) for name in DAMAGE],
)
def test_a_damaged_copy_is_refused_with_the_guest_whole(cluster, bad_group, figures):
    writer = WritingGuest(cluster).start()
    result = writer.migrate("--vg", bad_group, expect=4)
    figures("said", result["message"])
    assert "own" not in result["steps"] and result["state"] == "running"
    assert re.search("copy|cannot (read|write|flush)", result["message"].splitlines()[0])
    writer.check()
    assert migration.on_each(cluster, migration.leftovers) == [[], []]
    assert cluster[1].run(["lvs", "--noheadings", bad_group]).stdout == ""


@contextmanager
def refusing(host):
    hook = "/etc/libvirt/hooks/qemu.d/refuse"
    host.write(hook, '#!/bin/sh\n[ "$2" != migrate ] || ! echo not today >&2\n', 0o755)
    try:
        yield
    finally:
        host.run(["rm", hook])


def test_a_guest_that_libvirt_refuses_at_the_handover_stays_on_its_own_disks(cluster):
    writer = WritingGuest(cluster, kinds=["two-tier", "qcow2"]).start()
    with refusing(cluster[1]):
        result = writer.migrate(expect=4)
    assert "not today" in result["message"]
    writer.check()
    writer.check_tidy()


def test_a_guest_that_is_refused_while_on_a_lun_runs_on_and_can_come_back(cluster, storage_server):
    source, destination = cluster
    migration.export_lun(storage_server, cluster)
    writer = WritingGuest(cluster).start()
    with refusing(destination):
        result = writer.migrate(*migration.VIA, expect=5)
    assert "not today" in result["message"] and "migrate --resume mover" in result["message"]
    writer.guest.wait_for_progress()
    assert "unresolved" in cli(source, "volume", "grow", "mover", "vda", "+4M", expect=1).stderr
    assert "host1" in cli(destination, "migrate", "--abort", "mover", expect=1).stderr
    cli(source, "migrate", "--abort", "mover")
    writer.check()
    writer.check_tidy()


@pytest.mark.release
def test_a_destination_takes_the_guest_of_a_source_that_is_lost(cluster):
    source, destination = cluster
    writer = WritingGuest(cluster).start()
    crashes.freeze_at(writer, "handover")
    flushed = writer.guest.progress().devices["vda"].flushed
    source.stop()
    refusal = cli(destination, "migrate", "--abort", "--peer-lost", "mover", expect=1)
    assert "may have the only copy" in refusal.stderr
    cli(destination, "migrate", "--resume", "--peer-lost", "mover")
    found = destination.audit(writer.paths["vda"])
    assert found.bad == [] and found.highest >= flushed
    writer.guest.host = destination
    writer.start()

    # The source was lost before the commit, so its copy may have writes that the other lacks.
    source.power_on()
    result = json.loads(cli(source, "migrate", "--abort", "--json", "mover", expect=5).stdout)
    assert "Both hosts have the guest" in result["migrations"][0]["message"]
    assert source.run(["virsh", "start", "mover"], check=False).returncode != 0

    # These are the manual's steps for keeping the destination's copy.
    cli(source, "migrate", "--abort", "--peer-lost", "mover")
    found = source.audit(writer.paths["vda"])
    assert found.bad == [] and found.highest >= flushed
    source.run(["virsh", "undefine", "mover"])
    cli(source, "volume", "remove", "mover", "vda", "--yes")
    writer.check()
    writer.check_tidy()


def test_a_source_falls_back_on_its_copy_when_the_destination_is_lost(cluster):
    source, destination = cluster
    writer = WritingGuest(cluster).start()
    copied = writer.guest.progress().devices["vda"].flushed
    cgroup = crashes.freeze_at(writer, "detach")
    destination.stop()
    source.run(f"echo 0 >{cgroup}/cgroup.freeze")
    assert (
        "without what it wrote" in cli(source, "migrate", "--abort", "--peer-lost", "mover").stdout
    )
    found = source.audit(writer.paths["vda"])
    assert found.bad == [] and found.highest >= copied
    assert migration.leftovers(source) == []
    writer.start().check()
