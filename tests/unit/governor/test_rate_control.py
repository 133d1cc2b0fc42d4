"""Rate control on simulated disks. The seeds are fixed, so no result depends on the machine."""

from statistics import median

import pytest

from tests.devices.models import MODELS, Cloud, Device
from tests.simulator import day
from tests.simulator.requests import Host
from vm_iopolicy.governor.counter_rates import Use
from vm_iopolicy.governor.rate.competition import CompetitionMeter

WEIGHTS = (400, 200, 100)


def started(device, workload="random", depths=16, **options):
    host = Host(device, WEIGHTS, **options)
    host.work(workload, depths)
    # The cloud volume spends its burst credit.
    host.run(35 if device == "cloud" else 20)
    return host


def unmanaged(device, workload="random", depths=16):
    return started(device, workload, depths, managed=False).run(20)


def assert_shared(host, device, baseline):
    error, kept = (3, 0.85) if device == "spindle" else (2, 0.9)
    results = [host.run(15) for _ in range(3)]
    assert median(each.error(WEIGHTS) for each in results) <= error
    assert median(each.total for each in results) >= kept * baseline.total


class Distant(Device):
    """Every request takes 30 ms, however many there are."""

    def submit(self, request):
        self._after(0.03, request.done)


class TokenBucket(Cloud):
    """QEMU's throttle, as on the lab's ordinary disk. Its bucket holds a tenth of a second."""

    BASELINE, BURST, MOST_CREDIT = 100, 10_000, 10


def on_token_bucket(weights, depths, seed, **options):
    host = Host("cloud", weights, model_error=96 / 115, seed=seed, **options)
    host.device = TokenBucket(host.clock)
    host.work("mixed", depths)
    host.run(15)
    return host


@pytest.mark.parametrize("depths", [(12, 12, 12), (12, 0, 12)])
def test_shares_on_a_token_bucket_are_exact(depths, seed):
    found = on_token_bucket(WEIGHTS, depths, seed).run(20)
    assert found.error([w if depth else 0 for w, depth in zip(WEIGHTS, depths, strict=True)]) <= 1
    assert found.total >= 95


def test_probes_do_not_spoil_a_latency_target(seed):
    found = on_token_bucket((100, 100, 100), (1, 32, 32), seed, target=0.04).run(30)
    assert found.p99[0] <= 0.13
    assert found.total >= 90


def test_a_token_bucket_is_followed_down_and_up(seed):
    host = on_token_bucket(WEIGHTS, 12, seed)
    host.device.slowdown = 2
    host.run(30)
    changes = host.kernel.changes
    assert host.run(45).error(WEIGHTS) <= 1.5
    # Under a real kernel, each change of the limit lets the guests' waiting requests through.
    assert host.kernel.changes - changes <= 6
    host.device.slowdown = 1
    host.run(30)
    found = host.run(15)
    assert (found.total >= 95, found.error(WEIGHTS) <= 1) == (True, True)


@pytest.mark.parametrize(
    ("device", "workload", "in_lab"),
    [
        *(("spindle", "random", 154), ("ssd", "random", 356), ("raid", "random", 250)),
        *(("spindle", "stream", 33_200), ("ssd", "stream", 14_400), ("raid", "stream", 57_200)),
        *(("ssd", "mixed", 260), ("cloud", "stream", 7680)),
    ],
)
def test_the_simulated_disks_are_as_fast_as_under_a_real_kernel(device, workload, in_lab):
    assert unmanaged(device, workload).total == pytest.approx(in_lab, rel=0.12)


@pytest.mark.parametrize("workload", ["random", "mixed", "stream"])
@pytest.mark.parametrize("device", MODELS)
def test_weights_give_shares(device, workload, seed):
    assert_shared(started(device, workload, seed=seed), device, unmanaged(device, workload))


@pytest.mark.parametrize("vrate", [0.25, 1, 4])
@pytest.mark.parametrize("model_error", [0.01, 100])
def test_shares_do_not_depend_on_the_model_or_on_vrate(model_error, vrate):
    host = started("spindle", model_error=model_error, vrate=vrate)
    assert_shared(host, "spindle", unmanaged("spindle"))


@pytest.mark.parametrize("seconds", [10, 60])
@pytest.mark.parametrize("device", MODELS)
def test_speed_and_shares_come_back_after_a_slow_period(device, seconds, seed):
    host = started(device, seed=seed)
    host.device.slowdown = 4
    host.run(seconds)
    host.device.slowdown = 1
    host.run(30)
    assert_shared(host, device, unmanaged(device))


@pytest.mark.parametrize("device", ["spindle", "ssd", "raid"])
def test_a_limit_ends_soon_after_the_queue_has_gone(device, seed):
    host = started(device, seed=seed)
    host.device.slowdown = 4
    host.run(20)
    host.device.slowdown = 1
    host.run(12)
    assert host.run(3).total >= 0.75 * unmanaged(device).total


@pytest.mark.parametrize("storm", ["discard", "flush"])
def test_speed_and_shares_come_back_after_a_storm(storm):
    host = started("ssd")
    host.work(("random", "random", storm), 16)
    host.run(8)
    host.work("random", 16)
    host.run(30)
    assert_shared(host, "ssd", unmanaged("ssd"))


@pytest.mark.parametrize(("busy", "idle"), [(10, 10), (4, 4), (16, 26), (30, 10)])
def test_a_lone_job_is_never_limited_after_a_slow_period(busy, idle):
    host = started("ssd")
    host.device.slowdown = 4
    host.run(8)
    host.work("random", (16, 0, 0))
    host.run(5)
    host.device.slowdown = 1
    changes = host.kernel.changes
    for _ in range(3):
        host.work("random", (16, 0, 0))
        host.run(busy)
        host.work("random", 0)
        host.run(idle)
    assert (host.kernel.limit, host.kernel.changes) == (None, changes)


@pytest.mark.parametrize("device", ["spindle", "ssd"])
def test_a_quiet_job_waits_less(device, seed):
    depths = (1, 16, 16)
    host = started(device, depths=depths, seed=seed)
    host.run(10)
    p99 = max(host.run(30).p99[0] for _ in range(3))
    assert 3 * p99 <= unmanaged(device, depths=depths).p99[0]


@pytest.mark.parametrize("device", ["spindle", "ssd"])
def test_speed_comes_back_after_a_slow_period_beside_a_quiet_job(device, seed):
    host = started(device, depths=(1, 16, 16), seed=seed)
    before = host.run(20).total
    host.device.slowdown = 4
    host.run(30)
    host.device.slowdown = 1
    host.run(30)
    assert host.run(10).total >= 0.9 * before


def test_a_deep_cut_ends_when_the_quiet_job_becomes_a_busy_one():
    host = started("spindle", depths=(1, 16, 16))
    host.run(20)
    host.work("random", 16)
    host.run(30)
    assert_shared(host, "spindle", unmanaged("spindle"))


@pytest.mark.parametrize("moment", range(2, 8))
def test_a_pause_in_the_load_is_not_taken_for_a_slow_disk(moment):
    host = Host("ssd", WEIGHTS)
    host.work("random", 16)
    host.run(moment + 0.05)
    host.work("random", 0)
    host.run(2)
    host.work("random", 16)
    assert host.run(10).total >= 0.85 * unmanaged("ssd").total


def test_a_heavy_guest_that_hardly_uses_the_disk_does_not_hide_the_others_shares():
    weights = {"big": 400, "small": 100, "resting": 10_000}
    meter = CompetitionMeter(lambda cgroup: weights.get(cgroup.rpartition("/")[2], 100))
    uses = {"/machine.slice/big": Use(5000, 1), "/machine.slice/small": Use(5000, 1)}
    uses |= {"/machine.slice/resting": Use(1, 0.0002), "/system.slice": Use(1, 0.0002)}
    found = [meter.measure(uses) for _ in range(3)][-1]
    assert found.cgroups_behind == {"/machine.slice/big", "/machine.slice/resting"}


def test_a_disk_that_is_slow_by_nature_is_hardly_limited():
    def delivered(managed):
        host = Host("ssd", WEIGHTS, managed=managed)
        host.device = Distant(host.clock)
        host.work("random", (2, 6, 6))
        return host.run(300).total

    assert delivered(True) >= 0.97 * delivered(False)


@pytest.mark.parametrize("hour", [1.2, 12])
def test_bursty_guests_on_nvme_lose_little_in_any_minute(hour, seed):
    host = day.Day(seed, start=int(hour * day.HOUR))
    assert min(host.minute().kept for _ in range(20)) >= 95


def test_steady_guests_on_nvme_get_their_shares():
    host = day.Day(0)
    host.hold_steady(dict(enumerate(WEIGHTS)), depth=128)
    host.minute()
    minute = host.minute()
    assert minute.kept >= 95
    assert minute.limited == 1
    assert host.shares() == pytest.approx([4 / 7, 2 / 7, 1 / 7], abs=0.02)
