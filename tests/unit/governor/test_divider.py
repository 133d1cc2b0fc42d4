import pytest
from pytest import approx

from tests.unit.governor.throttle_model import Group, Stream, mean

A, B, C = map(Stream, "abc")
MIXES = [(1, 1), (55, 45), (7, 3), (9, 1), (1, 0, 1), (2, 1, 1, 1), (1, 1, 1, 1)]


@pytest.mark.parametrize("limit", [40, 1000, 500_000_000])
def test_weights_hold_within_ten_seconds(limit, seed):
    for each in Group(limit, {"a": 300, "b": 100}, seed=seed).run(90, A, B)[4:]:
        assert each == approx({"a": 0.75 * limit, "b": 0.25 * limit}, rel=0.05)


@pytest.mark.parametrize("limit", [40, 1000])
@pytest.mark.parametrize("mix", MIXES)
def test_the_limit_is_a_total_over_directions_and_devices(limit, mix, seed):
    history = Group(limit, {"a": 100}, seed=seed).run(30, Stream("a", mix=mix))[2:]
    assert mean(history) == approx(limit, rel=0.05)
    assert all(each["a"] == approx(limit, rel=0.11) for each in history)


@pytest.mark.parametrize("mixes", [((1,), (0, 1)), ((7, 3), (1, 1)), ((2, 1, 1, 1), (0, 0, 1))])
def test_weights_hold_between_different_mixes(mixes, seed):
    streams = [Stream(name, mix=mix) for name, mix in zip("ab", mixes, strict=True)]
    history = Group(1000, {"a": 300, "b": 100}, seed=seed).run(40, *streams)[4:]
    assert (mean(history, "a"), mean(history, "b")) == approx((750, 250), rel=0.05)


@pytest.mark.parametrize("writes", [50, 400, float("inf")])
def test_reads_take_what_a_members_own_writes_leave(writes, seed):
    history = Group(1000, {"a": 100}, seed=seed).run(30, A, Stream("a", writes, (0, 1)))[4:]
    assert mean(history) == approx(1000, rel=0.05)


@pytest.mark.parametrize("limit", [40, 1000])
def test_a_lone_busy_member_gets_it_all(limit, seed):
    history = Group(limit, {"a": 1, "b": 10000, "c": 100}, {"b": 30}, seed).run(30, A)
    assert min(each["a"] for each in history) >= 0.95 * limit


@pytest.mark.parametrize("mix", [(1,), (0, 1)])
@pytest.mark.parametrize("demand", [50, 300, 480, 600, 660])
def test_a_modest_member_keeps_its_demand_and_leaves_the_rest(demand, mix, seed):
    group = Group(1000, {"a": 300, "b": 100}, seed=seed)
    history = group.run(80, Stream("a", demand, mix), B)[6:]
    assert mean(history, "a") >= 0.98 * demand
    assert mean(history) == approx(1000, rel=0.05)


@pytest.mark.parametrize("weight", [10, 100, 900])
@pytest.mark.parametrize("asleep", [20, 24, 28])
def test_a_member_that_wakes_is_served_at_once_and_soon_has_its_share(weight, asleep, seed):
    group = Group(1000, {"a": weight, "b": 100, "c": 300}, seed=seed)
    others = B, Stream("c", 550)
    group.run(asleep, *others)
    history = group.run(20, A, *others)
    share = 1000 * weight / (weight + 400)
    assert min(each["a"] for each in history) >= 0.95 * min(share, 1000 / 3)
    assert mean(history[4:], "a") >= 0.95 * share


def test_what_a_member_stops_using_goes_to_the_others_in_one_cycle(seed):
    group = Group(1000, {"a": 800, "b": 100, "c": 100}, seed=seed)
    group.run(20, A, B, C)
    assert group.run(4, B, C)[1] == approx({"a": 0, "b": 500, "c": 500})


def test_a_minimum_outranks_the_weights(seed):
    history = Group(1000, {"a": 100, "b": 900}, {"a": 700}, seed).run(30, A, B)[4:]
    assert all(each == approx({"a": 700, "b": 300}, rel=0.02) for each in history)


@pytest.mark.parametrize("limit", [250, 20000])
def test_twenty_members(limit, seed):
    weights = {str(n): 100 * (1 + n % 4) for n in range(20)}
    history = Group(limit, weights, seed=seed).run(30, *map(Stream, weights))[5:]
    for name, weight in weights.items():
        assert mean(history, name) == approx(limit * weight / 5000, rel=0.05)


def test_a_cap_is_compared_as_the_kernel_has_it(seed):
    """A share of 2.4 is written as 2, and a member that uses 2 is then no modest one."""
    weights = {"a": 2300} | {str(n): 240 for n in range(7)}
    history = Group(40, weights, seed=seed).run(30, *map(Stream, weights))[5:]
    assert mean(history, "a") == approx(23, rel=0.05)
    assert mean(history) >= 37
