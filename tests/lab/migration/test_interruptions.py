"""Migrations that are aborted, that run out of time, or whose link pauses."""

import json
import re
import statistics
import time

import pytest

from tests.lab.harness import guest_storage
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
    cgroup = freeze_at(writer, "handover", "--bandwidth=4MB/s")
    thaw(source, cgroup)
    source.wait_until("virsh domjobinfo mover | grep -q 'Memory processed: .*MiB'", timeout=200)
    cli(source, "migrate", "--abort", "mover")
    assert finish(writer, cgroup)["outcome"] == "stayed"
    writer.check()
    writer.check_tidy()


def test_a_guest_that_writes_faster_than_the_link_is_slowed_until_it_has_moved(cluster, figures):
    """The kill meets writes in flight, which crashed QEMU with synchronous writes."""
    source, destination = cluster
    writer = WritingGuest(cluster, kinds=["raw"], size=4, others=[source.disk("vdb", size=8)])
    writer.start().guest.work("randwrite", "vdb")
    source.run("virsh blkdeviotune mover vdb --live --total-iops-sec 900 --total-iops-sec-max 990")
    throttles = "virsh blkdeviotune mover vda; virsh blkdeviotune mover vdb"
    # QEMU reports a burst's length and a group even where there is no limit.
    limits = f"({throttles}) | grep -E '_sec(_max)? *:'"
    before = source.run(limits).stdout

    cgroup = freeze_at(writer, "handover", "--bandwidth=2MB/s")
    thaw(source, cgroup)
    source.wait_until(f"({throttles}) | grep -q 'write_iops_sec *: [1-9]'", timeout=120)
    source.run(f"echo 1 >{cgroup}/cgroup.kill")
    source.wait_until("! pgrep -f 'write_[t]hrottle'", timeout=60)
    assert source.run(limits).stdout == before
    cli(source, "migrate", "--abort", "mover")

    watch = "while virsh blkdeviotune mover vdb >>/run/limits; do sleep 3; done"
    source.run(["systemd-run", "--collect", "sh", "-c", f"rm -f /run/limits; {watch}"])
    figures("result", writer.migrate("--bandwidth=4MB/s"))
    # The limit must last through the comparison and the copy of the memory.
    seen = [int(n) for n in re.findall(r"write_iops_sec *: ([1-9]\d*)", source.read("/run/limits"))]
    figures("limits on its writes", seen)
    assert statistics.median(seen[-5:]) < 450
    assert destination.run(limits).stdout == before
    writer.check()
    writer.check_tidy()


def cut_during_the_copy(writer, link_timeout):
    source = writer.host
    cgroup = freeze_at(writer, "copy", "--bandwidth=6MB/s", f"--link-timeout={link_timeout}")
    thaw(source, cgroup)
    source.wait_until(f"grep -Eq '\"done\": [0-9]{{8}}' {EVENTS}", timeout=120)
    with source.link_cut(writer.other):
        time.sleep(25)
    return finish(writer, cgroup)


def test_a_copy_outlasts_a_pause_that_is_shorter_than_the_link_timeout(cluster):
    writer = WritingGuest(cluster, size=96).start()
    result = cut_during_the_copy(writer, 120)
    assert result["outcome"] == "moved" and "restore" not in result["steps"]
    writer.check()
    writer.check_tidy()


def test_after_a_longer_pause_the_copy_goes_on_from_what_has_arrived(cluster, figures):
    """The guest writes to another disk, or it would soon have changed every MiB."""
    source, destination = cluster
    data = guest_storage.create("two-tier", cluster, "mover", "vdz", 96)
    checksum = source.run(["cksum", data.source]).stdout
    writer = WritingGuest(cluster, size=4, others=[data]).start()
    assert cut_during_the_copy(writer, 5)["outcome"] == "stayed"
    writer.guest.wait_for_progress()
    resumed = cli(source, "migrate", "--resume", "--json", "mover")
    (result,) = json.loads(resumed.stdout)["migrations"]
    figures("MiB sent", sent := result["sent_bytes"] >> 20)
    assert result["outcome"] == "moved" and sent < 90
    writer.guest.host = destination
    assert destination.run(["cksum", data.source]).stdout == checksum
    writer.check()
    writer.check_tidy()


@pytest.mark.release
def test_a_guest_runs_on_when_the_link_fails_while_qemu_copies_its_disk(cluster):
    """The disk is larger than all buffers, so QEMU is waiting to write when the link times out."""
    source, destination = cluster
    data = guest_storage.create("raw", cluster, "mover", "vdz", 96)
    writer = WritingGuest(cluster, kinds=["qcow2"], size=4, others=[data]).start()
    cgroup = freeze_at(writer, "handover", "--link-timeout=5")
    thaw(source, cgroup)
    source.wait_until("virsh blockjob mover vdz --raw | grep -q 'cur=[1-9]'", timeout=120)
    with source.link_cut(destination):
        source.wait_until(f"[ ! -d {cgroup} ]", timeout=120)
        writer.guest.wait_for_progress()
    assert finish(writer, cgroup)["outcome"] == "stayed"
    cli(source, "migrate", "--abort", "mover")
    writer.check()
    writer.check_tidy()
