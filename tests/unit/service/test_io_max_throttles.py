"""Low caps in io.max are rounded to the kernel's steps, and are right on average."""

import pytest

from vm_iopolicy.governor.steering.controller_types import Rate
from vm_iopolicy.host.cgroup import io_max
from vm_iopolicy.service.steering.io_max_throttles import IoMaxThrottles

PLACE = ("/machine.slice/guest", "253:1")


@pytest.mark.parametrize("cap", [4.2, 8.2, 16.5, 143])
def test_a_guest_that_reads_and_writes_in_turn_gets_its_cap_in_each_direction(monkeypatch, cap):
    monkeypatch.setattr(io_max, "iops_step", lambda device: 10)
    throttles, rate, got = IoMaxThrottles(), 200, []
    for _ in range(60):
        flows = throttles.flows({PLACE: {"reads": rate, "writes": rate}})
        throttles.set_caps(dict.fromkeys(flows, Rate(cap, 1e6)))
        in_force = throttles.cap_in_force(PLACE)
        # The direction with the lower cap fills the guest's queue, and holds up the other.
        rate = min(in_force["read_iops"], in_force["write_iops"])
        got.append(rate)
    assert sum(got) / len(got) == pytest.approx(cap, rel=0.02)
