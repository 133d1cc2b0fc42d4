"""Computes how large each hugepage pool must be.

A pool holds the pages that are in use, plus those that are set aside for guests and not taken
yet. It never holds fewer than the administrator gave it. The calculation starts from the kernel's
own count, so no page is counted twice, whichever node a guest ends up on and however often the
guest is released.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from vm_iopolicy.engine.guest import PageRequirement
from vm_iopolicy.engine.ledger_entries import Claim, Entries, Pages, PoolHolding
from vm_iopolicy.engine.transaction import Change
from vm_iopolicy.host import hugepages, processes
from vm_iopolicy.host.hugepages import Pool
from vm_iopolicy.util import cpulist, units
from vm_iopolicy.util.errors import Refused


def plan(
    entries: Entries, owner: str = "", requirements: Sequence[PageRequirement] = ()
) -> list[Change]:
    """Return the changes to the pools, and update `entries` to the state after those changes.

    `requirements` are those of a starting guest, and `owner` is the key of that guest's claim.
    """
    claimed = entries.claimed_page_sizes() | {requirement.size for requirement in requirements}
    grown = {holding.page_size for holding in entries.pools.values()}
    changes = []
    for size in sorted(claimed | grown):
        # Count before reading the pools. A page that a guest takes in between then makes the pool
        # too large rather than too small.
        untaken, untaken_and_mapped = _untaken(entries.claims.values(), size)
        pools = {node: Pool(str(node), str(size)) for node in hugepages.nodes()}
        usage = {node: pool.usage() for node, pool in pools.items() if pool.exists()}
        sizes = {node: usage[node].size for node in usage}
        floors = {node: _floor(entries.pools.get(pools[node].key), sizes[node]) for node in usage}
        needed = Counter({node: usage[node].used + untaken[node] for node in usage})
        asked = [requirement for requirement in requirements if requirement.size == size]

        # The kernel's reservations belong to no node. Count them on the nodes that the starting
        # guest needs least, and first against pages that stay anyway. The last resort is free
        # surplus pages, which a growing pool absorbs before it allocates new ones.
        bound = {node for each in asked for node in each.nodes or each.preferred}
        others = max(0, hugepages.reserved(size) - untaken_and_mapped)
        lasting = {node: min(floors[node], sizes[node]) for node in usage}
        present = {node: usage[node].used + pools[node].free() for node in usage}
        if not asked:
            # If a guest has taken another guest's pages, its own pages now serve the other guest.
            others += (needed - Counter(present)).total()
        order = sorted(usage, key=bound.__contains__)
        for limits in (lasting, sizes, present):
            set_aside = _draw(Counter(limits) - needed, order, others)
            needed.update(set_aside)
            others -= set_aside.total()

        assigned: Counter[int] = Counter()
        if asked:
            assigned = _assign(asked, Counter({n: max(0, sizes[n] - needed[n]) for n in usage}))
            needed.update(assigned)
            claim = entries.claims[owner]
            entries.claims[owner] = claim._replace(pages={**claim.pages, size: dict(assigned)})
        for node, found in sizes.items():
            pool, floor = pools[node], floors[node]
            old = entries.pools.pop(pool.key, None) or PoolHolding(node, size, floor, floor)
            target = max(floor, needed[node]) if size in claimed else floor
            if not asked:
                target = min(target, found)
            if target != floor:
                least = floor if old.least is None else min(floor, old.least)
                entries.pools[pool.key] = old._replace(
                    original=floor, written=target, least=least, recount=False
                )
            if target != found:
                changes.append(_resize(pool, found, target, assigned[node]))
    return changes


def taken_by(process: processes.Process, sizes: list[int]) -> Pages:
    """Return a running guest's pages, on the nodes where it really took them."""
    return {size: dict(hugepages.taken_by(process.pid, size) or {}) for size in sizes}


def _floor(holding: PoolHolding | None, found: int) -> int:
    """Return the administrator's size of the pool, with the changes that they have made since.

    Writing the boot size again, as `sysctl -p` does, removes our pages and none of theirs.
    """
    if not holding:
        return found
    least = min(found, holding.original if holding.least is None else holding.least)
    return max(least, holding.original + found - holding.written)


def _resize(pool: Pool, before: int, target: int, assigned: int) -> Change:
    def shortage(found: int) -> str:
        node, size = pool.address
        return _shortage(int(size), assigned, max(0, assigned - (target - found)), [int(node)])

    return Change(pool, before, target, shortage if assigned and target > before else None)


def _shortage(size: int, needed: int, available: int, nodes: list[int]) -> str:
    where = f"node{'s' if len(nodes) > 1 else ''} {cpulist.to_text(nodes)}"
    return (
        f"too few {units.size(size)} hugepages on {where}: {needed} needed, {available} available"
    )


def _untaken(claims: Iterable[Claim], size: int) -> tuple[Counter[int], int]:
    """Return the pages that guests have not taken, by node, and how many the kernel has reserved.

    A running guest counts too: a balloon or a post-copy migration returns pages to the pool, and
    QEMU dies of SIGBUS if they are gone when it touches them again.
    """
    untaken: Counter[int] = Counter()
    mapped = 0
    for claim in claims:
        assigned = Counter(claim.pages.get(size, {}))
        if not assigned:
            continue
        process = claim.process or (claim.pid_file and processes.from_pid_file(claim.pid_file))
        taken = hugepages.taken_by(process.pid, size) if process else None
        if claim.process and taken is None:
            continue
        left = assigned - Counter(taken)
        _draw(left, list(left), (Counter(taken) - assigned).total())
        untaken += left
        mapped += 0 if claim.process or taken is None else left.total()
    return untaken, mapped


def _assign(requirements: list[PageRequirement], spare: Counter[int]) -> Counter[int]:
    """Choose how many pages the guest gets on each node. Raise Refused if there are too few."""
    size = requirements[0].size
    supply = _Supply(size, spare)
    nodes = sorted(spare)
    assigned: Counter[int] = Counter()
    for wanted in sorted(requirements, key=lambda each: len(each.nodes or nodes)):
        allowed = [node for node in nodes if wanted.nodes is None or node in wanted.nodes]
        got = supply.take([node for node in allowed if node in wanted.preferred], wanted.pages)
        for position, node in enumerate(allowed if wanted.interleaved else ()):
            got += supply.take([node], len(range(position, wanted.pages, len(allowed))))
        got += supply.take(allowed, wanted.pages - got.total())
        if got.total() < wanted.pages:
            raise Refused(
                _shortage(size, wanted.pages, got.total(), wanted.nodes or hugepages.nodes()),
                "free some memory, or reserve the pages at boot",
            )
        assigned += got
    # Any node may be chosen for the guest, so each node that is large enough gets all of the
    # pages. The pages that the guest has not taken are freed once it has started.
    undecided = sum(wanted.pages for wanted in requirements if wanted.undecided)
    for node in nodes:
        if 0 < (missing := undecided - assigned[node]) <= supply.available(node):
            assigned += supply.take([node], missing)
    return assigned


class _Supply:
    """The free pages in the pools, and the memory that could become pages."""

    def __init__(self, size: int, free: Counter[int]) -> None:
        self._free = free
        self._room = Counter({node: hugepages.spare_memory(node) // size for node in free})
        self._host_room = hugepages.spare_memory() // size

    def available(self, node: int) -> int:
        return self._free[node] + min(self._room[node], self._host_room)

    def take(self, nodes: list[int], count: int) -> Counter[int]:
        """Take up to `count` pages on these nodes, the free ones first."""
        free = _draw(self._free, sorted(nodes, key=lambda node: -self._free[node]), count)
        order = sorted(nodes, key=lambda node: -self._room[node])
        fresh = _draw(self._room, order, min(count - free.total(), self._host_room))
        self._host_room -= fresh.total()
        return free + fresh


def _draw(stock: Counter[int], order: list[int], count: int) -> Counter[int]:
    """Take up to `count` pages out of `stock`, from the nodes in this order."""
    drawn: Counter[int] = Counter()
    for node in order:
        drawn[node] = min(stock[node], count - drawn.total())
        stock[node] -= drawn[node]
    return +drawn
