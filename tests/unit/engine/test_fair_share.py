import math
import random
from itertools import pairwise

import pytest

from vm_iopolicy.engine.qos import minimum_weights
from vm_iopolicy.engine.qos.fair_share import Party, level
from vm_iopolicy.engine.qos.minimum_weights import Node

WEIGHTS = (1, 2, 3, 10, 50, 100, 100, 100, 500, 10000)


def test_a_level_uses_up_the_total_and_keeps_floors():
    chance = random.Random(1)
    for _ in range(150):
        total, count = 10 ** chance.uniform(1, 10), chance.randint(1, 8)
        claims = [
            Party(
                chance.choice(WEIGHTS),
                chance.choice([math.inf, 0, chance.uniform(0, total)]),
                chance.choice([0, chance.uniform(0, total / count)]),
            )
            for _ in range(count)
        ]
        common = level(total, claims)
        given = [min(claim.demand, claim.allowed(common)) for claim in claims]
        assert sum(given) == pytest.approx(min(total, sum(claim.demand for claim in claims)))
        assert all(got >= min(c.floor, c.demand) for got, c in zip(given, claims, strict=True))


@pytest.mark.parametrize(
    ("claims", "expected"),
    [
        ([], math.inf),
        ([Party(demand=40), Party(demand=60)], math.inf),
        ([Party(3), Party(1)], 25),
        ([Party(3, demand=10), Party(1)], 90),
        ([Party(3), Party(1, floor=70)], 10),
        ([Party(3), Party(1, demand=0, floor=70)], 100 / 3),
    ],
)
def test_levels(claims, expected):
    assert level(100, claims) == pytest.approx(expected)


def walk(node):
    yield node
    for child in node.children:
        yield from walk(child)


def obtained(node, weights, share=1):
    """What iocost gives each when all are busy."""
    own = [weights.get(child.cgroup, child.weight) for child in node.children]
    found = {node.cgroup: share}
    for child, weight in zip(node.children, own, strict=True):
        found |= obtained(child, weights, share * weight / sum(own))
    return found


def random_tree(chance, reserved):
    parts = [chance.choice([0, chance.uniform(0.05, 1)]) for _ in range(chance.randint(1, 8))]
    homes = [[], [], []]
    for n, part in enumerate(parts):
        guest = Node(f"guest{n}", chance.choice(WEIGHTS), part and reserved * part / sum(parts))
        chance.choice(homes).append(guest)
    groups = [Node(f"group{n}", chance.choice(WEIGHTS), 0, (*homes[n],)) for n in (1, 2)]
    machines = Node("machines", 100, 0, (*homes[0], *(each for each in groups if each.children)))
    return Node("", 100, 0, (machines, Node("system", 100))[: chance.randint(1, 2)])


@pytest.fixture(scope="module")
def plans():
    chance = random.Random(2)
    reserved = [chance.choice([0.1, 0.5, 0.8, 0.9, 2]) for _ in range(200)]
    trees = [random_tree(chance, each) for each in reserved]
    return [
        (each, tree, minimum_weights.plan(tree)) for each, tree in zip(reserved, trees, strict=True)
    ]


def test_shares_add_up_and_weights_are_the_kernels(plans):
    for _, tree, planned in plans:
        assert all(type(w) is int and 1 <= w <= 10000 for w in planned.weights.values())
        for node in walk(tree):
            assert planned.weights.get(node.cgroup) != node.weight
            if node.children:
                below = sum(planned.shares[child.cgroup] for child in node.children)
                assert below == pytest.approx(planned.shares[node.cgroup])


def test_the_weights_give_every_minimum_that_can_be_reserved(plans):
    for reserved, tree, planned in plans:
        shares = obtained(tree, planned.weights)
        for node in walk(tree):
            assert shares[node.cgroup] == pytest.approx(planned.shares[node.cgroup], abs=0.01)
            assert reserved > 0.9 or shares[node.cgroup] >= node.reserved


def test_others_keep_their_proportions(plans):
    for _, tree, planned in plans:
        for node in walk(tree):
            others = [child for child in node.children if not child.need]
            for one, other in pairwise(others):
                now = [planned.weights.get(each.cgroup, each.weight) for each in (one, other)]
                ratio = one.weight / other.weight
                assert abs(now[0] - ratio * now[1]) <= max(1, ratio)


def test_a_minimum_that_the_weight_gives_changes_nothing():
    assert minimum_weights.plan(Node("", 100, 0, (Node("a", 3, 0.5), Node("b", 1)))).weights == {}


def test_only_the_guest_and_those_above_it_are_raised():
    group = Node("group", 100, 0, (Node("a", 100, 0.6),))
    planned = minimum_weights.plan(Node("", 100, 0, (group, Node("b", 100))))
    assert planned.weights == {"group": 158}


def test_minimums_shrink_in_proportion_and_leave_others_a_share():
    tree = Node("", 100, 0, (Node("a", 100, 1.2), Node("b", 100, 0.6), Node("c", 100)))
    shares = obtained(tree, minimum_weights.plan(tree).weights)
    assert [shares[name] for name in "abc"] == pytest.approx([0.65, 0.325, 0.025], abs=0.002)
