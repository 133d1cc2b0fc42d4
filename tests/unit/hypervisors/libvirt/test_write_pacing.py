"""When a migrating guest's writes are limited, and what QEMU is told."""

import json
import subprocess

import pytest

from vm_iopolicy.hypervisors.libvirt.migrate import write_throttle
from vm_iopolicy.hypervisors.libvirt.migrate.write_pacing import INTERVAL, Pacing, Progress

CHUNK = 64 << 10  # What QEMU copies for each small write.


def mirror(chunks, link, wanted, gap_below, steps):
    """Return each step's limit and backlog, and the step at which the mirror became ready.

    `link` and `wanted` are chunks a second. QEMU sees a gap at fewer than `gap_below` writes.
    """
    done, total, writes, ready_at, seen = 0, chunks, 0, None, []
    pacing = Pacing(lambda: ready_at is not None)
    for step in range(steps):
        pacing.observe(Progress(step * INTERVAL, done * CHUNK, total * CHUNK, {"vda": writes}))
        rate = min(wanted, pacing.limit or wanted)
        writes += rate * INTERVAL
        copied = min(link * INTERVAL, total - done + rate * INTERVAL - (rate >= gap_below))
        done += copied
        total = min(total + rate * INTERVAL, done + chunks)
        if done == total and ready_at is None:
            ready_at = step
        seen.append((pacing.limit, total - done))
    return seen, ready_at


def test_a_guest_that_leaves_gaps_is_never_limited():
    seen, ready_at = mirror(100_000, link=1000, wanted=200, gap_below=500, steps=200)
    assert ready_at and {limit for limit, _ in seen} == {None}


def test_a_steady_writer_is_limited_only_until_the_mirror_is_ready():
    seen, ready_at = mirror(100_000, link=1000, wanted=400, gap_below=20, steps=200)
    slowed = [step for step, (limit, _) in enumerate(seen) if limit and limit < 400]
    assert slowed[0] > 100_000 / 1000 / INTERVAL and slowed[0] <= ready_at
    assert len(slowed) <= 10


def test_a_guest_that_is_faster_than_the_link_never_gets_far_ahead_again():
    seen, ready_at = mirror(10_000, link=100, wanted=50_000, gap_below=20, steps=600)
    assert max(backlog for _, backlog in seen[ready_at:]) <= 5 * 100
    assert min(limit for limit, _ in seen[ready_at + 10 :]) >= 10


def test_a_stalled_link_limits_nobody():
    pacing = Pacing(lambda: False)
    for step in range(20):
        pacing.observe(Progress(step, 100 * min(step, 2), 100 + 50 * step, {"vda": 99 * step}))
    assert pacing.limit is None


def test_one_burst_limits_nobody():
    pacing, done = Pacing(lambda: True), 100
    for step, left in enumerate([0, 0, 0, 0, 0, 5000, 0, 0]):
        done += 5000 if step == 6 else 100
        pacing.observe(Progress(step, done, done + left, {"vda": step}))
        assert pacing.limit is None


def test_the_first_pass_ends_with_the_data_that_the_disks_had():
    pacing, seen = Pacing(lambda: False), []
    for step, (done, total) in enumerate([(0, 0), (10, 100), (90, 150), (120, 200)]):
        pacing.observe(Progress(step, done, total, {"vda": step}))
        seen.append(pacing.is_first_pass)
    assert seen == [True, True, True, False]


def test_a_backlog_from_discards_leaves_the_guest_enough_writes():
    pacing, limits = Pacing(lambda: False), []
    for step in range(20):
        total = 100 if step < 6 else 50_000 if step == 6 else 100_000
        pacing.observe(Progress(step, min(100 * step, total), total, {"vda": 0}))
        limits.append(pacing.limit)
    assert min(filter(None, limits)) == 16 and limits[-1] > 10_000


def inserted_after(own, *throttles):
    """Ask a real QEMU about a virtio and a SCSI disk, after giving the first these throttles."""
    commands = [("qmp_capabilities", {})]
    commands += [("block_set_io_throttle", each) for each in (own, *throttles)]
    commands += [("query-block", {}), ("quit", {})]
    argv = "qemu-system-x86_64 -S -nodefaults -display none -qmp stdio -device virtio-scsi"
    argv += " -blockdev null-co,node-name=a -device virtio-blk,drive=a,id=ua-a"
    argv += " -blockdev null-co,node-name=b -device scsi-hd,drive=b,id=ua-ab"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    answers = []
    with subprocess.Popen(argv.split(), **pipes) as qemu:
        replies = (r for r in map(json.loads, qemu.stdout) if {"return", "error"} & r.keys())
        for name, arguments in commands:
            print(json.dumps({"execute": name, "arguments": arguments}), file=qemu.stdin)
            answers.append(next(replies, {}))
    assert not [answer for answer in answers if "error" in answer]
    return answers[-2]["return"]


@pytest.mark.parametrize(
    ("limits", "reads", "writes"),
    [
        ({}, 0, 50),
        ({"iops": 900, "iops_max": 990, "iops_max_length": 5, "bps": 1 << 20}, 900, 50),
        ({"iops_rd": 70, "iops_wr": 30, "iops_wr_max": 90, "iops_size": 4096}, 70, 30),
    ],
)
def test_qemu_takes_the_limit_and_then_the_guests_own_again(limits, reads, writes):
    given = dict.fromkeys(["bps", "bps_rd", "bps_wr", "iops", "iops_rd", "iops_wr"], 0) | limits
    given |= {"id": "/machine/peripheral/ua-a/virtio-backend", "group": "mine"}
    before = inserted_after(given)
    assert [each["id"] for each in write_throttle.throttles_of(before, {"ua-ab"})] == ["ua-ab"]
    [own] = write_throttle.throttles_of(before, {"ua-a"})
    limited = write_throttle.with_write_limit(own, 50)
    [found] = write_throttle.throttles_of(inserted_after(given, limited), {"ua-a"})
    assert (found["iops_rd"], found["iops_wr"], found["bps"]) == (reads, writes, given["bps"])
    assert inserted_after(given, limited, own) == before
