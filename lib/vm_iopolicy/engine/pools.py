"""How large each hugepage pool must be.

A pool holds what is in use, plus what starting guests have been promised and have not yet taken,
and never less than the administrator gave it. Working from the kernel's own count means that no
page is counted twice, whichever node a guest ends up on and however often it is released.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from vm_iopolicy import cpulist
from vm_iopolicy.engine.guest import PageDemand
from vm_iopolicy.engine.transaction import Change
from vm_iopolicy.errors import Refused
from vm_iopolicy.host import hugepages, processes
from vm_iopolicy.host.hugepages import Pool

Records = dict[str, dict[str, Any]]


def plan(claims: Records, holdings: Records, owner: str, demands: list[PageDemand]) -> list[Change]:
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
        needed = Counter({node: usage[node].used + owed[node] for node in usage})
        promise: Counter[int] = Counter()
        if asked := [demand for demand in demands if demand.size == size]:
            spare = Counter({node: max(0, usage[node].size - needed[node]) for node in usage})
            others = max(0, hugepages.reserved(size) - owed_and_mapped)
            promise, set_aside = _place(asked, spare, others)
            needed.update(promise + set_aside)
            claims[owner]["pages"][str(size)] = {str(node): n for node, n in promise.items()}
        for node, (found, _) in usage.items():
            pool = pools[node]
            holding = holdings.pop(pool.key, None)
            # What someone else has added or taken away since is theirs.
            floor = max(0, holding["original"] + found - holding["written"]) if holding else found
            target = max(floor, needed[node]) if size in claimed else floor
            if not asked:
                target = min(target, found)
            if target != floor:
                knob = [pool.kind, *pool.address]
                holdings[pool.key] = {"knob": knob, "original": floor, "written": target}
            if target != found:
                changes.append(_resize(pool, found, target, promise[node]))
    return changes


def _resize(pool: Pool, before: int, target: int, promised: int) -> Change:
    def complaint(found: int) -> str:
        node, size = pool.address
        return _shortage(int(size), promised, max(0, promised - (target - found)), [int(node)])

    return Change(pool, before, target, complaint if promised and target > before else None)


def _shortage(size: int, needed: int, available: int, nodes: list[int]) -> str:
    where = f"node{'s' if len(nodes) > 1 else ''} {cpulist.spell(nodes)}"
    return (
        f"too few {hugepages.spell_size(size)} hugepages on {where}: "
        f"{needed} needed, {available} available"
    )


def _outstanding(claims: Records, size: int) -> tuple[Counter[int], int]:
    """Pages promised and not yet taken, by node; and how many of them the kernel has reserved."""
    owed: Counter[int] = Counter()
    mapped = 0
    for claim in claims.values():
        promise = Counter({int(node): n for node, n in claim["pages"].get(str(size), {}).items()})
        if not promise:
            continue
        process = claim["pid_file"] and processes.from_pid_file(claim["pid_file"])
        taken = hugepages.taken_by(process.pid, size) if process else None
        left = promise - Counter(taken)
        _draw(left, list(left), (Counter(taken) - promise).total())
        owed += left
        mapped += 0 if taken is None else left.total()
    return owed, mapped


def _place(
    demands: list[PageDemand], spare: Counter[int], reserved_by_others: int
) -> tuple[Counter[int], Counter[int]]:
    """Pages by node for the guest, and for what other processes have reserved. Free ones first."""
    size = demands[0].size
    nodes = sorted(spare)
    room = Counter({node: hugepages.spare_memory(node) // size for node in nodes})
    host_room = hugepages.spare_memory() // size
    # The kernel's reservations belong to no node, so they go where the guest has least need.
    bound = {node for demand in demands for node in demand.nodes or ()}
    set_aside = _draw(spare, sorted(nodes, key=bound.__contains__), reserved_by_others)
    promise: Counter[int] = Counter()
    for demand in sorted(demands, key=lambda each: len(each.nodes or nodes)):
        allowed = [node for node in nodes if demand.nodes is None or node in demand.nodes]
        free = _draw(spare, sorted(allowed, key=lambda node: -spare[node]), demand.pages)
        order = sorted(allowed, key=lambda node: -room[node])
        fresh = _draw(room, order, min(demand.pages - free.total(), host_room))
        host_room -= fresh.total()
        if (available := free.total() + fresh.total()) < demand.pages:
            raise Refused(
                _shortage(size, demand.pages, available, demand.nodes or hugepages.nodes()),
                "free some memory, or reserve the pages at boot",
            )
        promise += free + fresh
    return promise, set_aside


def _draw(stock: Counter[int], order: list[int], count: int) -> Counter[int]:
    """Takes up to `count` out of `stock`."""
    drawn: Counter[int] = Counter()
    for node in order:
        drawn[node] = min(stock[node], count - drawn.total())
        stock[node] -= drawn[node]
    return +drawn
