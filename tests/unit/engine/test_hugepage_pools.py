import random

import pytest

from tests.fakes.host import PAGE
from vm_iopolicy.host import hugepages
from vm_iopolicy.util.errors import Refused, RolledBack

POOL = hugepages.Pool("0", str(PAGE))


def test_the_boot_pool_is_used_first_and_never_shrunk(engine, host):
    host.boot_with(8)
    first = engine.start("a", 6)
    assert host.sizes() == [8]
    second = engine.start("b", 6)
    assert host.sizes() == [12]
    engine.release("a", first)
    assert host.sizes() == [8]
    engine.release("b", second)
    assert host.sizes() == [8]
    assert engine.is_empty()


def test_a_repeated_release_takes_no_other_guests_pages(engine, host):
    engine.apply("a", pages=4)
    engine.apply("b", pages=5)
    engine.release("a")
    engine.release("a")
    assert host.sizes() == [5]


def test_a_repeated_prepare_replaces_the_pages_that_were_set_aside(engine, host):
    engine.apply("a", pages=9)
    engine.apply("a", pages=4)
    assert host.sizes() == [4]
    engine.apply("a")
    assert host.sizes() == [0]


def test_a_guest_half_way_through_its_pages_keeps_the_rest_set_aside(engine, host):
    engine.apply("a", pages=10)
    process = host.spawn("a")
    host.map_pages(process, 10)
    host.touch(process, 4)
    engine.apply("b", pages=3)
    assert host.sizes() == [13]


def test_a_partial_grant_is_retried_rolled_back_and_reported(engine, host):
    host.boot_with(0, 2)
    host.numa[1].most = 7
    writes = []
    host.after_write = lambda _, text: writes.append(text)
    with pytest.raises(RolledBack, match="too few 2M hugepages on node 1: 10 needed, 7 available"):
        engine.apply("a", pages=10, nodes=[1])
    assert writes == ["10"] * hugepages.TRIES + ["2"]
    assert host.sizes() == [0, 2]
    assert engine.is_empty()


@pytest.mark.parametrize(
    ("nodes", "where"), [([1], "node 1: 50 needed, 12"), (None, "nodes 0-1: 50 needed, 22")]
)
def test_a_plain_shortage_is_refused_before_any_change(engine, host, nodes, where):
    host.boot_with(0, 2, spare_pages=10)
    host.before_write = lambda name, _: pytest.fail(f"wrote {name}")
    with pytest.raises(Refused, match=f"too few 2M hugepages on {where} available"):
        engine.apply("a", pages=50, nodes=nodes)
    assert engine.is_empty()


def test_an_unbound_guest_spreads_over_nodes(engine, host):
    host.boot_with(0, 0, spare_pages=10)
    engine.apply("a", pages=15)
    assert host.sizes() == [10, 5]


def test_another_programs_reservation_is_not_ours_to_count(engine, host):
    host.boot_with(10)
    host.reserve(10)
    engine.apply("a", pages=4)
    engine.apply("b", pages=3)
    engine.release("b")
    assert host.sizes() == [14]
    host.take(host.spawn("a"), 4)


def test_another_programs_reservation_of_surplus_pages_is_not_counted(engine, host):
    host.numa[0].total = host.numa[0].surplus = 6
    host.reserve(6)
    process = engine.start("a", 4)
    engine.release("a", process)
    assert (host.numa[0].size, host.numa[0].surplus) == (0, 6)


def test_a_guest_that_lands_on_another_node_leaves_its_own_pages_in_exchange(engine, host):
    host.boot_with(0, 0, spare_pages=10)
    engine.apply("a", pages=5, nodes=[1])
    engine.apply("b", pages=5)
    process = host.spawn("b")
    host.take(process, 5, [1])
    engine.apply("b", process=process)
    assert [node.free for node in host.numa] == [5, 0]


def test_a_running_guest_keeps_the_pages_that_its_balloon_hands_back(engine, host):
    process = engine.start("a", 10)
    host.hand_back(process, {0: 6})
    engine.apply("a", process=process)
    engine.release("b", engine.start("b", 3))
    assert host.sizes() == [10]
    host.take(process, 6)


def test_a_running_guest_keeps_its_pages_when_the_pool_is_given_back(engine, host):
    process = engine.start("a", 5)
    engine.release("a")
    assert (host.numa[0].size, host.numa[0].used) == (0, 5)
    host.end(process)
    assert host.numa[0].total == 0


@pytest.mark.parametrize(("written", "at_last"), [(50, 38), (8, 8), (3, 3)])
def test_what_the_administrator_does_to_the_pool_meanwhile_stays(engine, host, written, at_last):
    host.boot_with(8)
    process = engine.start("a", 20)
    POOL.write(written)
    engine.release("a", process)
    assert host.sizes() == [at_last]


def test_pages_that_another_tool_adds_and_takes_away_leave_nothing(engine, host):
    host.boot_with(8)
    process = engine.start("a", 20)
    POOL.write(50)
    engine.release("b", engine.start("b", 40))
    POOL.write(POOL.read() - 30)
    engine.release("a", process)
    assert host.sizes() == [8]


def life(engine, name, chance, bound, untaken):
    """One run of a guest, which yields wherever another can get in. It may end at any point."""
    host = engine.host
    pages, node = chance.randint(1, 12), chance.randrange(2) if bound else None
    nodes = None if node is None else [node]
    process = None
    try:
        engine.apply(name, pages=pages, nodes=nodes)
    except RolledBack:
        engine.release(name)
        return
    untaken[name] = node, pages
    yield
    if chance.random() < 0.9:
        process = host.spawn(name)
        yield
        host.map_pages(process, pages)
        first = chance.randint(0, pages)
        for count in (first, pages - first):
            yield
            host.touch(process, count, nodes or chance.sample([0, 1], 2))
            untaken[name] = node, untaken[name][1] - count
        yield
        if chance.random() < 0.9:
            engine.apply(name, process=process)
            yield
            if chance.random() < 0.3:
                # A crash while libvirtd is down: no hook follows.
                host.end(process)
                del untaken[name]
                return
        host.end(process)
    del untaken[name]
    yield
    for _ in range(chance.randint(1, 2)):
        engine.release(name)
        yield


@pytest.mark.parametrize("seed", range(16))
def test_interleaved_guests_all_get_their_pages_and_leave_the_pool_as_it_was(engine, host, seed):
    chance = random.Random(seed)
    boot = [chance.choice([0, 5, 20]) for _ in range(2)]
    host.boot_with(*boot)
    host.numa[1].most = 30
    # Where bound and unbound guests start together, the kernel lets one take the other's pages.
    bound = seed % 2
    untaken, lives = {}, {}
    for turn in range(400):
        name = f"guest{chance.randrange(8)}"
        if name not in lives and turn < 120:
            lives[name] = life(engine, name, chance, bound, untaken)
        if name in lives and next(lives[name], "over") == "over":
            del lives[name]
        assert sum(node.free for node in host.numa) >= sum(n for _, n in untaken.values())
        for index, node in enumerate(host.numa):
            assert node.free >= sum(n for where, n in untaken.values() if where == index)
            assert node.size >= boot[index]
    assert not lives
    engine.next_run()
    assert [node.total for node in host.numa] == host.sizes() == boot
    assert engine.is_empty()
