"""The throttle adjusts the kernel's percentage until a simulated copy has the right rate."""

import pytest

from vm_iopolicy.storage import mirror_throttle
from vm_iopolicy.util.units import MIB

MB = 10**6


def simulate(rate, speed, seconds, region=MIB):
    """Return the bytes copied by each second, in whole regions. `speed(now)` is unthrottled."""
    throttle, copied, history = mirror_throttle.ThrottleController(rate), 0, []
    for now in range(seconds + 1):
        history.append(copied)
        throttle.update(1000 + now, int(copied // region * region))
        assert 1 <= throttle.setting <= 100
        copied += speed(now) * throttle.setting / 100
    return history


def mean(history, start, end):
    return (history[end] - history[start]) / (end - start)


def test_without_a_rate_the_kernel_is_left_alone():
    throttle = mirror_throttle.ThrottleController(None)
    throttle.update(1, 0)
    throttle.update(9, MB)
    assert throttle.setting is None


@pytest.mark.parametrize("region", [MIB, 32 * MIB], ids=["fine", "coarse"])
@pytest.mark.parametrize(("rate", "speed"), [(5, 100), (20, 100), (80, 100), (100, 2000)])
def test_the_rate_is_held(rate, speed, region):
    history = simulate(rate * MB, lambda now: speed * MB, 300, region)
    assert mean(history, 0, 300) == pytest.approx(rate * MB, rel=0.1)


def test_a_slower_disk_runs_at_its_full_speed():
    history = simulate(500 * MB, lambda now: 100 * MB, 60)
    assert mean(history, 20, 60) == pytest.approx(100 * MB)


def test_the_rate_is_found_again_when_the_disk_becomes_faster():
    history = simulate(50 * MB, lambda now: (100 if now < 60 else 400) * MB, 120)
    assert mean(history, 90, 120) == pytest.approx(50 * MB, rel=0.1)


def test_a_stall_is_not_made_up_in_a_long_burst():
    history = simulate(50 * MB, lambda now: 0 if 30 <= now < 90 else 500 * MB, 180)
    assert mean(history, 100, 180) <= 1.25 * 50 * MB


def test_the_hosts_own_setting_comes_back(root):
    setting = root / mirror_throttle.SETTING[1:]
    setting.parent.mkdir(parents=True)
    setting.write_text("80\n")
    mirror_throttle.set_percent(5)
    mirror_throttle.set_percent(9)
    assert setting.read_text() == "9"
    mirror_throttle.restore()
    assert setting.read_text() == "80"
    setting.write_text("70")
    mirror_throttle.restore()
    assert setting.read_text() == "70"
