"""Against a kernel that holds requests to multiples of ten, under a limit around all members."""

import math

import pytest

from vm_iopolicy.governor.dither import Rationer
from vm_iopolicy.governor.divider import Member

READS, WRITES = ("8:0", "riops"), ("8:0", "wiops")


def held(cap):
    return cap - cap % 10 if cap >= 10 else 10 / math.ceil(10 / cap)


def means(limit, weights, flows, rounds=60):
    rationer, outer = Rationer(limit, True), 10 * math.ceil(limit / 10)
    caps, history = dict.fromkeys(weights, outer), []
    for _ in range(rounds):
        left, rates = outer, {}
        for served, name in enumerate(sorted(caps, key=caps.get)):
            rates[name] = min(held(caps[name]), left / (len(caps) - served))
            left -= rates[name]
        history.append({name: rate * len(flows) for name, rate in rates.items()})
        idle = {READS: 0, WRITES: 0}
        used = {name: idle | dict.fromkeys(flows, rate) for name, rate in rates.items()}
        laid = rationer.divide({name: Member(weights[name], 0, used[name]) for name in weights})
        caps = {name: laid[name][READS] for name in weights}
    return [sum(each[name] for each in history[10:]) / (rounds - 10) for name in weights]


@pytest.mark.parametrize("flows", [[READS], [READS, WRITES]])
@pytest.mark.parametrize("limit", [25, 30, 40, 74, 155, 2345])
def test_a_lone_member_gets_the_limit(limit, flows):
    assert means(limit, {"a": 100}, flows) == [pytest.approx(limit, rel=0.05)]


@pytest.mark.parametrize("flows", [[READS], [READS, WRITES]])
@pytest.mark.parametrize("limit", [40, 60, 100, 155, 2345])
def test_members_get_their_parts(limit, flows):
    found = means(limit, {"a": 300, "b": 100}, flows)
    assert sum(found) == pytest.approx(limit, rel=0.05)
    assert found == pytest.approx([0.75 * limit, 0.25 * limit], abs=0.05 * limit)
