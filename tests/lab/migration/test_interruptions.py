"""Migrations that are aborted, that run out of time, or whose link pauses."""

import time

import pytest

from tests.lab.harness.migration import WritingGuest
from tests.lab.harness.observe import cli
from tests.lab.migration.crashes import EVENTS, finish, freeze_at, thaw


def test_a_guest_whose_memory_does_not_move_in_time_stays(cluster):
    writer = WritingGuest(cluster, size=8).start()
    result = writer.migrate("--bandwidth=2MB/s", "--timeout=5s", "--max-downtime=50ms", expect=4)
    assert "has not moved within 5 s" in result["message"]
    writer.check()
    writer.check_tidy()


@pytest.mark.release
def test_an_abort_while_the_memory_moves_costs_nothing(cluster):
    source = cluster[0]
    writer = WritingGuest(cluster, kinds=["two-tier", "qcow2"], size=8).start()
    cgroup = freeze_at(writer, "handover", "--bandwidth=2MB/s")
    thaw(source, cgroup)
    source.wait_until("virsh domjobinfo mover | grep -q 'Memory processed: .*MiB'", timeout=200)
    cli(source, "migrate", "--abort", "mover")
    assert finish(writer, cgroup)["outcome"] == "stayed"
    writer.check()
    writer.check_tidy()


@pytest.mark.parametrize(("timeout", "restarts"), [(120, False), (10, True)])
def test_a_copy_outlasts_a_link_that_pauses(cluster, figures, timeout, restarts):
    """If the pause is longer than --link-timeout, the copy goes on from what has arrived."""
    source, destination = cluster
    writer = WritingGuest(cluster, size=96).start()
    cgroup = freeze_at(writer, "copy", "--bandwidth=6MB/s", f"--link-timeout={timeout}")
    thaw(source, cgroup)
    source.wait_until(f"grep -Eq '\"done\": [0-9]{{8}}' {EVENTS}", timeout=120)
    with source.link_cut(destination):
        time.sleep(25)
    result = finish(writer, cgroup)
    figures("MiB sent", result["sent_bytes"] >> 20)
    assert result["outcome"] == "moved", result["message"]
    assert ("restore" in result["steps"]) == restarts
    writer.check()
    writer.check_tidy()
