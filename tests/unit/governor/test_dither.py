"""Against a kernel that holds requests to multiples of a step, under a limit around all members."""

import math

import pytest

from vm_iopolicy.governor.dither import DitheredDivider
from vm_iopolicy.governor.divider import Member

READS, WRITES = ("8:0", "riops"), ("8:0", "wiops")


def held(cap, step):
    return cap - cap % step if cap >= step else step / math.ceil(step / cap)


def means(limit, weights, flows, step, cycles=60):
    divider, outer = DitheredDivider(limit, True, lambda _: step), step * math.ceil(limit / step)
    caps, history = dict.fromkeys(weights, outer), []
    for _ in range(cycles):
        left, rates = outer, {}
        for served, name in enumerate(sorted(caps, key=caps.get)):
            rates[name] = min(held(caps[name], step), left / (len(caps) - served))
            left -= rates[name]
        history.append({name: rate * len(flows) for name, rate in rates.items()})
        idle = {READS: 0, WRITES: 0}
        used = {name: idle | dict.fromkeys(flows, rate) for name, rate in rates.items()}
        divided = divider.divide({name: Member(weights[name], 0, used[name]) for name in weights})
        caps = {name: divided[name][READS] for name in weights}
    return [sum(each[name] for each in history[10:]) / (cycles - 10) for name in weights]


@pytest.mark.parametrize("flows", [[READS], [READS, WRITES]])
@pytest.mark.parametrize("limit", [25, 30, 40, 74, 155, 2345])
@pytest.mark.parametrize("step", [10, 50])
def test_a_lone_member_gets_the_limit(limit, flows, step):
    assert means(limit, {"a": 100}, flows, step) == [pytest.approx(limit, rel=0.05)]


@pytest.mark.parametrize("flows", [[READS], [READS, WRITES]])
@pytest.mark.parametrize("limit", [40, 60, 100, 155, 2345])
@pytest.mark.parametrize("step", [10, 50])
def test_members_get_their_parts(limit, flows, step):
    found = means(limit, {"a": 300, "b": 100}, flows, step)
    # A cap of 25 takes no turns, so the limit around both cuts the other member's turn at 100.
    loss = 0.13 if (step, limit) == (50, 100) else 0.05
    assert sum(found) == pytest.approx(limit, rel=loss)
    assert found == pytest.approx([0.75 * limit, 0.25 * limit], abs=loss * limit)


def test_the_requests_that_each_write_of_a_cap_costs_are_made_up():
    """One disk is busy. QEMU holds the other at 10 IOPS, so its use does not follow the cap."""
    divider, cap, totals = DitheredDivider(40, True, lambda _: 10), 40, []
    other_disk = {("8:16", "riops"): 5, ("8:16", "wiops"): 5}
    for _ in range(60):
        used = dict.fromkeys((READS, WRITES), held(cap, 10) - 0.6) | other_disk
        totals.append(sum(used.values()))
        cap = divider.divide({"a": Member(100, 0, used)})["a"][READS]
    assert sum(totals[10:]) / 50 == pytest.approx(40, rel=0.01)
