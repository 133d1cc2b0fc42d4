"""How large each hugepage pool must be.

A pool holds what is in use, plus what guests have been promised and do not have in hand, and
never less than the administrator gave it. Working from the kernel's own count means that no page
is counted twice, whichever node a guest ends up on and however often it is released.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from vm_iopolicy.engine.guest import PageRequirement
from vm_iopolicy.engine.transaction import Change
from vm_iopolicy.host import hugepages, processes
from vm_iopolicy.host.hugepages import Pool
from vm_iopolicy.util import cpulist, units
from vm_iopolicy.util.errors import Refused

Records = dict[str, dict[str, Any]]


def plan(
    claims: Records, holdings: Records, owner: str, demands: list[PageRequirement]
) -> list[Change]:
    """The changes to the pools. Updates both tables to how they stand after those changes."""
    claimed = {int(size) for claim in claims.values() for size in claim["pages"]}
    claimed |= {demand.size for demand in demands}
    grown = {int(each["knob"][2]) for each in holdings.values() if each["knob"][0] == Pool.kind}
    changes = []
    for size in sorted(claimed | grown):
        # Before the pools are read: a page taken in between then counts for too much, not too few.
        owed, owed_and_mapped = _outstanding(claims, size)
        pools = {node: Pool(str(node), str(size)) for node in hugepages.nodes()}
        usage = {node: pool.usage() for node, pool in pools.items() if pool.exists()}
        floors = {node: _floor(holdings.get(pools[node].key), usage[node].size) for node in usage}
        needed = Counter({node: usage[node].used + owed[node] for node in usage})
        asked = [demand for demand in demands if demand.size == size]

        # The kernel's reservations belong to no node. They go where the guest has least need,
        # and first on pages that stay anyway. The last resort is free surplus pages, which a
        # growing pool takes in before it asks for new ones.
        bound = {node for demand in asked for node in demand.nodes or demand.preferred}
        others = max(0, hugepages.reserved(size) - owed_and_mapped)
        sizes = {node: usage[node].size for node in usage}
        lasting = {node: min(floors[node], sizes[node]) for node in usage}
        present = {node: usage[node].used + pools[node].free() for node in usage}
        if not asked:
            # A guest that took the pages promised to another has left its own in their place.
            others += (needed - Counter(present)).total()
        order = sorted(usage, key=bound.__contains__)
        for limits in (lasting, sizes, present):
            set_aside = _draw(Counter(limits) - needed, order, others)
            needed.update(set_aside)
            others -= set_aside.total()

        promise: Counter[int] = Counter()
        if asked:
            promise = _place(asked, Counter({n: max(0, sizes[n] - needed[n]) for n in usage}))
            needed.update(promise)
            claims[owner]["pages"][str(size)] = {str(node): n for node, n in promise.items()}
        for node, found in sizes.items():
            pool, floor = pools[node], floors[node]
            holding = holdings.pop(pool.key, {})
            target = max(floor, needed[node]) if size in claimed else floor
            if not asked:
                target = min(target, found)
            if target != floor:
                holdings[pool.key] = {
                    "knob": pool.as_record(),
                    "original": floor,
                    "written": target,
                    "least": min(floor, holding.get("least", floor)),
                }
            if target != found:
                changes.append(_resize(pool, found, target, promise[node]))
    return changes


def in_hand(process: processes.Process, sizes: list[str]) -> Records:
    """A running guest's pages, on the nodes where it really took them."""
    taken = {size: hugepages.taken_by(process.pid, int(size)) or {} for size in sizes}
    return {size: {str(node): n for node, n in taken[size].items()} for size in sizes}


def _floor(holding: dict[str, Any] | None, found: int) -> int:
    """What someone else has added or taken away since is theirs.

    Writing the boot size again, as `sysctl -p` does, takes away our pages and none of theirs.
    """
    if not holding:
        return found
    least = min(found, holding.get("least", holding["original"]))
    return int(max(least, holding["original"] + found - holding["written"]))


def _resize(pool: Pool, before: int, target: int, promised: int) -> Change:
    def complaint(found: int) -> str:
        node, size = pool.address
        return _shortage(int(size), promised, max(0, promised - (target - found)), [int(node)])

    return Change(pool, before, target, complaint if promised and target > before else None)


def _shortage(size: int, needed: int, available: int, nodes: list[int]) -> str:
    where = f"node{'s' if len(nodes) > 1 else ''} {cpulist.to_text(nodes)}"
    return (
        f"too few {units.size(size)} hugepages on {where}: {needed} needed, {available} available"
    )


def _outstanding(claims: Records, size: int) -> tuple[Counter[int], int]:
    """Pages promised and not in hand, by node; and how many of them the kernel has reserved.

    A running guest counts too: a balloon or a post-copy migration hands pages to the pool, and
    QEMU dies of SIGBUS if they are gone when it touches them again.
    """
    owed: Counter[int] = Counter()
    mapped = 0
    for claim in claims.values():
        promise = Counter({int(node): n for node, n in claim["pages"].get(str(size), {}).items()})
        if not promise:
            continue
        running = claim["process"] and processes.Process(*claim["process"])
        process = running or (claim["pid_file"] and processes.from_pid_file(claim["pid_file"]))
        taken = hugepages.taken_by(process.pid, size) if process else None
        if running and taken is None:
            continue
        left = promise - Counter(taken)
        _draw(left, list(left), (Counter(taken) - promise).total())
        owed += left
        mapped += 0 if running or taken is None else left.total()
    return owed, mapped


def _place(demands: list[PageRequirement], spare: Counter[int]) -> Counter[int]:
    """Pages by node for the guest."""
    size = demands[0].size
    supply = _Supply(size, spare)
    nodes = sorted(spare)
    promise: Counter[int] = Counter()
    for demand in sorted(demands, key=lambda each: len(each.nodes or nodes)):
        allowed = [node for node in nodes if demand.nodes is None or node in demand.nodes]
        got = supply.take([node for node in allowed if node in demand.preferred], demand.pages)
        for position, node in enumerate(allowed if demand.interleaved else ()):
            got += supply.take([node], len(range(position, demand.pages, len(allowed))))
        got += supply.take(allowed, demand.pages - got.total())
        if got.total() < demand.pages:
            raise Refused(
                _shortage(size, demand.pages, got.total(), demand.nodes or hugepages.nodes()),
                "free some memory, or reserve the pages at boot",
            )
        promise += got
    # Any node may be chosen, so each that can hold the guest gets all of its pages. Those that
    # the guest has not taken go back once it has started.
    undecided = sum(demand.pages for demand in demands if demand.undecided)
    for node in nodes:
        if 0 < (missing := undecided - promise[node]) <= supply.available(node):
            promise += supply.take([node], missing)
    return promise


class _Supply:
    """The free pages in the pools, and the memory that could become pages."""

    def __init__(self, size: int, free: Counter[int]) -> None:
        self._free = free
        self._room = Counter({node: hugepages.spare_memory(node) // size for node in free})
        self._host_room = hugepages.spare_memory() // size

    def available(self, node: int) -> int:
        return self._free[node] + min(self._room[node], self._host_room)

    def take(self, nodes: list[int], count: int) -> Counter[int]:
        """Up to `count` pages on these nodes, the free ones first."""
        free = _draw(self._free, sorted(nodes, key=lambda node: -self._free[node]), count)
        order = sorted(nodes, key=lambda node: -self._room[node])
        fresh = _draw(self._room, order, min(count - free.total(), self._host_room))
        self._host_room -= fresh.total()
        return free + fresh


def _draw(stock: Counter[int], order: list[int], count: int) -> Counter[int]:
    """Takes up to `count` out of `stock`."""
    drawn: Counter[int] = Counter()
    for node in order:
        drawn[node] = min(stock[node], count - drawn.total())
        stock[node] -= drawn[node]
    return +drawn
