"""On a calibrated disk, `auto` steers the stacks on which iocost does not hold weights."""

import pytest

from tests.lab.benchmarks import stacks
from tests.lab.harness.datastore_rig import Rig
from tests.lab.harness.observe import status


@pytest.fixture
def rig(host):
    made = Rig([host] * 3)
    yield made
    made.close()


def has_iocost(host):
    return "enable=1" in host.read("/sys/fs/cgroup/io.cost.qos")


@pytest.mark.parametrize("stack", [stacks.luks, stacks.thin])
def test_running_guests_move_from_iocost_to_steering(host, rig, figures, stack):
    with stack(rig) as model:
        unmanaged = rig.rates(12, settle=4)
        rig.manage(settings=stacks.host_settings("iocost", model))
        host.wait_until(lambda: has_iocost(host), "iocost", 60)
        found = stacks.measure(rig, "auto", model, unmanaged)
        figures(stack.__name__, found)
        rows = [row for each in status(host)["domains"] for row in each["settings"]]
        assert [(row["state"], row["reason"]) for row in rows] == [
            ("enforced", "throttle on vdb")
        ] * 3
        assert not has_iocost(host)
    assert found["idle"] > 3, "the emulated CPU is the bottleneck, not the disk"
    assert found["error"] <= 3 and found["kept"] >= 90
