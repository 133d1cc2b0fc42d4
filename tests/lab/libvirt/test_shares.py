"""Weights give shares, on a model that calibrate has measured."""

import json
from itertools import pairwise

import pytest

from tests.lab.harness import observe
from tests.lab.harness.observe import HOST_WITH_MODEL, cli, configure

WEIGHTS = {"gold": 400, "silver": 200, "bronze": 100}
IDEAL = [100 * weight / sum(WEIGHTS.values()) for weight in WEIGHTS.values()]
KEPT = 0.93
# Rate control must first see a guest wait, and then find the disk's capacity. The benchmark of
# shares allows the same time for that.
SECONDS_TO_FORM = 15


@pytest.mark.smoke
@pytest.mark.release
@pytest.mark.debian12
def test_two_guests_share_a_slow_disk_by_weight(host, figures):
    """The disk is so slow that it stays the bottleneck on a slow or shared machine."""
    guests = [host.guest(name) for name in ("heavy", "light")]
    model = HOST_WITH_MODEL.replace("96", "38")
    configure(host, settings=model, heavy="io: {weight: 300}", light="io: {weight: 100}")
    host.start_guests(guests)
    host.throttle(iops=40)
    for guest in guests:
        guest.work("randread")
    # A stall of the lab machine spoils one interval. Without weights, every one is near 50 / 50.
    for attempt in range(1, 5):
        found = host.measure(guests, 15, settle=8)
        figures(f"300 beside 100, interval {attempt}", found)
        if is_right := found.shares == pytest.approx([75, 25], abs=5) and found.iops > 30:
            break
    assert is_right, found


@pytest.mark.release
def test_three_guests_get_their_shares(host, figures):
    cli(host, "calibrate", "lab", "--no-trial", "--seconds", "4")
    guests = [host.guest(name) for name in WEIGHTS]
    host.start_guests(guests)

    def measure(label, workload=None, seconds=15, settle=8):
        for guest in guests if workload else ():
            guest.work(workload)
        found = host.measure(guests, seconds, settle)
        figures(label, found)
        assert found.idle > 3, "the emulated CPU is the bottleneck, not the disk"
        if workload in ("read", "write"):
            assert found.bps / found.iops > 0.99 * 2**20, "a guest has split its large requests"
        return found

    unmanaged = {
        workload: measure(f"unmanaged {workload}", workload, 8, 2)
        for workload in ("write", "read", "randwrite", "randread")
    }
    for guest in guests:
        guest.virsh("blkiotune", "--weight", WEIGHTS[guest.name], "--live")
    measure("virsh blkiotune alone", seconds=8, settle=2)
    for guest in guests:
        guest.virsh("blkiotune", "--weight", 100, "--live")

    configure(host, **{name: f"io: {{weight: {weight}}}" for name, weight in WEIGHTS.items()})
    found = measure("policy randread", seconds=20, settle=SECONDS_TO_FORM)
    assert found.shares == pytest.approx(IDEAL, abs=1)
    assert found.iops >= KEPT * unmanaged["randread"].iops
    host.run(["systemctl", "daemon-reload"])
    found = measure("after daemon-reload")
    assert found.shares == pytest.approx(IDEAL, abs=1)
    assert found.iops >= KEPT * unmanaged["randread"].iops
    for workload in ("randwrite", "read", "write"):
        found = measure(f"policy {workload}", workload, 20, SECONDS_TO_FORM)
        figures(f"{workload} kept, %", 100 * found.bps / unmanaged[workload].bps)
        assert found.bps >= KEPT * unmanaged[workload].bps


def test_a_group_shares_as_one_and_a_starved_guest_still_answers(host, figures, release):
    if not host.run("ls /var/lib/vm-iopolicy/models").stdout:
        cli(host, "calibrate", "lab", "--no-trial", "--seconds", "4")
    guests = [host.guest(name, "randread") for name in ("large", "small", "alone")]
    configure(
        host,
        group_acme="io: {weight: 200}",
        large="group: acme\nio: {weight: 300}",
        small="group: acme\nio: {weight: 100}",
        alone="io: {weight: 200}\ndisks: {vda: {aio: native}}",
    )
    host.start_guests(guests)
    found = host.measure(guests, 20, settle=SECONDS_TO_FORM)
    figures("300 and 100 in a group of 200, beside 200", found)
    assert found.idle > 3
    assert found.shares == pytest.approx([37.5, 12.5, 50], abs=1)
    # A disk that stumbles takes the whole queue in, and the shares must come back by themselves.
    with host.throttled(40):
        host.run(["sleep", "3"])
    found = host.measure(guests, 15, settle=30)
    figures("after the disk has been slow", found)
    assert found.shares == pytest.approx([37.5, 12.5, 50], abs=1)
    planned = json.loads(cli(host, "plan", "--json").stdout)["shares"][0]["guests"]
    assert {each["domain"]: each["percent"] for each in planned}["small"] == 12.5

    starved = guests[2]
    assert observe.argument(starved, driver="virtio-blk-pci")["iothread"] == "iothread1"
    configure(host, alone="io: {weight: 1}\ndisks: {vda: {aio: native}}")
    if release == 12:
        # Its QEMU would freeze, so the weight waits for a start without native AIO.
        assert observe.weight(host, starved.cgroup()) == {"default": 20}
        figures("slowest domblkstat while held at 20, s", slowest_answer(starved))
        starved.destroy()
        starved.start()
    aio = observe.argument(starved, filename=starved.disks[0].source).get("aio", "threads")
    assert aio == ("threads" if release == 12 else "native")
    assert observe.weight(host, starved.cgroup()) == {"default": 1}
    found = host.measure(guests, 5, settle=5)
    figures("weight 1", found)
    assert found.shares[2] < 3
    figures("slowest domblkstat, s", slowest_answer(starved))


def slowest_answer(guest):
    ask = f"timeout 60 virsh domblkstat {guest.name} vda >&2"
    answers = guest.host.run(f"for n in 1 2 3; do date +%s.%N; {ask}; done; date +%s.%N")
    assert answers.stderr.count("vda rd_req") == 3
    return max(b - a for a, b in pairwise(map(float, answers.stdout.split())))
