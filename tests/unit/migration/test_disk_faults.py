"""Disks that fail at any moment of a migration with the copier, on the fake hosts."""

import os
from concurrent.futures import Future

import pytest

from tests.fakes.cluster import FILES, TWO_TIER, VOLUMES
from tests.unit.migration.test_crash_matrix import (
    check_resolved,
    check_survives_a_reboot,
    events_of,
    new_cluster,
)
from vm_iopolicy.migration import PLAIN, disk_copy


def failing(host, request):
    def strike(cluster):
        for disk in getattr(cluster, host).disks():
            disk.fails = request

    return strike


def alter_the_copy(cluster):
    for disk in cluster.destination.disks():
        disk.write(1 << 23, b"altered")


def during(route, *steps, until=None):
    """Return the numbers of these steps' events, up to the first that has the name `until`."""
    events = [(n, name) for n, step, name in events_of(route) if step in steps]
    names = [name for _, name in events]
    return [n for n, _ in events[: names.index(until) if until else None]]


@pytest.mark.parametrize(
    ("route", "kind"), [(TWO_TIER, "write"), (TWO_TIER, "flush"), (VOLUMES, "flush")]
)
def test_a_failing_destination_costs_the_guest_nothing(route, kind):
    # A disk that fails writes from a later moment on is not sent any.
    until = "send the memory" if kind == "write" else "ask the destination to finish"
    for number in during(route, "copy", "activate", "handover", until=until):
        with new_cluster(route) as cluster:
            cluster.faults = {number: failing("destination", kind)}
            result = cluster.migrate()
            assert (result["outcome"], result["status"]) == ("stayed", 4), number
            assert check_resolved(cluster) is cluster.source
            assert cluster.starts == 1


def test_a_source_that_fails_flushes_can_still_roll_back():
    first = during(TWO_TIER, "copy")[0]
    with new_cluster(TWO_TIER) as cluster:
        cluster.faults = {first: failing("source", "flush"), first + 1: "abort"}
        assert cluster.migrate()["outcome"] == "stayed"


def test_an_unreadable_source_is_named_and_keeps_the_guest():
    number = during(TWO_TIER, "copy")[0]
    with new_cluster(TWO_TIER) as cluster:
        cluster.faults = {number: failing("source", "read")}
        assert "cannot read /dev/vg0/vm-db" in cluster.migrate()["message"]
        assert check_resolved(cluster) is cluster.source


def test_a_block_that_is_altered_during_the_copy_is_repaired():
    first_barrier = during(TWO_TIER, "copy", until="dmsetup load")[-1] + 1
    with new_cluster(TWO_TIER) as cluster:
        cluster.faults = {first_barrier: alter_the_copy}
        assert cluster.migrate()["outcome"] == "moved"
        assert b"altered" not in cluster.destination.disks()[0].blocks.values()
        check_survives_a_reboot(cluster, check_resolved(cluster))


@pytest.mark.parametrize("route", [TWO_TIER, VOLUMES])
def test_a_guest_whose_memory_does_not_converge_stays(route):
    with new_cluster(route) as cluster:
        cluster.memory_seconds = 61
        assert "has not moved within 60 s" in cluster.migrate(timeout=60)["message"]
        assert (check_resolved(cluster), cluster.starts) == (cluster.source, 1)


@pytest.mark.parametrize("route", [VOLUMES, FILES, PLAIN])
def test_a_guest_whose_disks_do_not_converge_stays(route):
    with new_cluster(route) as cluster:
        cluster.disk_seconds = 100
        assert "has not moved within 60 s" in cluster.migrate(timeout=60)["message"]
        assert (check_resolved(cluster), cluster.starts) == (cluster.source, 1)


def test_a_copy_that_gains_on_the_guest_may_take_longer_than_the_timeout():
    with new_cluster(FILES) as cluster:
        cluster.disk_seconds, cluster.disk_gain = 100, 1000
        cluster.migrate(timeout=60)
        assert check_resolved(cluster) == cluster.destination


def test_a_killed_copy_goes_on_without_sending_anything_again():
    number = next(n for n, step, _ in events_of(VOLUMES, is_running=False) if step == "activate")
    with new_cluster(VOLUMES, is_running=False) as cluster:
        cluster.faults = {number: "kill"}
        cluster.migrate()
        assert cluster.worker.steps._disk_copy.sent > 0
        result = cluster.recover(abort=False)
        assert (result["outcome"], result["sent_bytes"]) == ("moved", 0)


def test_a_guest_that_is_shut_off_stays_if_its_file_is_written_to_after_the_copy():
    def write(cluster):
        path = cluster.source.device("vdb")
        os.utime(path, ns=(0, os.stat(path).st_mtime_ns + 1))

    number = next(n for n, step, _ in events_of(FILES, is_running=False) if step == "activate")
    with new_cluster(FILES, is_running=False) as cluster:
        cluster.faults = {number: write}
        result = cluster.migrate()
        assert result["outcome"] == "stayed" and "has written to" in result["message"]
        assert check_resolved(cluster) is cluster.source


def test_a_last_check_that_hangs_does_not_keep_the_guest_stopped():
    with new_cluster(TWO_TIER) as cluster, pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk_copy, "in_background", lambda _: Future())
        patch.setattr(disk_copy, "LINK_TIMEOUT", 0)
        result = cluster.migrate(link_timeout=0)
        assert result["outcome"] == "stayed" and "the last check" in result["message"]
        assert (check_resolved(cluster), cluster.starts) == (cluster.source, 1)
