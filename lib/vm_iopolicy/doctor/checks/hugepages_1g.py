"""Checks that guests' 1 GiB pages are reserved at boot, and works out the kernel arguments for it.

A host that has been running for a while can seldom find enough contiguous memory for them.
"""

from __future__ import annotations

import re

from vm_iopolicy.doctor.checks.base import (
    ADVICE,
    Case,
    Checks,
    NothingToCheck,
    Results,
    unknown_guests,
)
from vm_iopolicy.doctor.facts import LIBVIRT, Facts, MemoryFacts, Unknown, known
from vm_iopolicy.util.units import GIB

ONE_GIB = re.compile(r"1g|1024m|1048576k|1073741824", re.IGNORECASE)
# What the host keeps on each node, apart from its other guests' memory. With less it may not boot.
LEFT_TO_HOST = GIB

CHECKS = Checks()


@CHECKS.add("hugepages-1g", ADVICE, "guests want 1 GiB pages that are not reserved at boot")
def hugepages_1g(facts: Facts) -> Results:
    unchecked = list(unknown_guests(facts, only=LIBVIRT))
    yield from unchecked
    needed = {guest.name: sum(d.pages for d in guest.pages_1g) for guest in facts.guests}
    if not any(needed.values()):
        if not unchecked:
            raise NothingToCheck("no guest wants 1 GiB pages")
        return
    memory = known(facts.memory)
    pages = _by_node(facts, memory)
    if _is_reserved(pages, memory):
        return
    if obstacle := _obstacle(facts, pages, memory):
        remedy = f"{obstacle}. Use `hugepages: 2M`, which needs no reservation. "
        remedy += "A guest must be shut down and started for that."
    else:
        remedy = (
            f"Add `{_format_arguments(pages)}` to the end of GRUB_CMDLINE_LINUX_DEFAULT in "
            "/etc/default/grub, in place of any earlier count of 1G pages. Run `update-grub`, and "
            "reboot the host, which stops its guests. Nothing else can then use that memory. A "
            "guest's memory must be a whole number of GiB."
        )
    for name, count in needed.items():
        if count:
            yield Case(f"{count} GiB", remedy, name)


def arguments(facts: Facts) -> str | None:
    """Return the kernel arguments, or None if no guest needs 1 GiB pages or the host lacks room."""
    if isinstance(facts.memory, Unknown):
        return None
    pages = _by_node(facts, facts.memory)
    return _format_arguments(pages) if pages and not _obstacle(facts, pages, facts.memory) else None


def _by_node(facts: Facts, memory: MemoryFacts) -> dict[int | None, int]:
    """Return the number of pages for each NUMA node.

    If no guest is bound to a node, the only key is None, and the kernel spreads the pages.
    """
    requirements = [requirement for guest in facts.guests for requirement in guest.pages_1g]
    if len(memory.nodes) == 1 or not any(requirement.nodes for requirement in requirements):
        return (
            {None: sum(requirement.pages for requirement in requirements)} if requirements else {}
        )
    pages: dict[int | None, int] = {}
    for requirement in sorted(requirements, key=lambda each: len(each.nodes or memory.nodes)):
        for _ in range(min(requirement.pages, sum(memory.nodes.values()) // GIB + 1)):
            emptiest = max(
                requirement.nodes or memory.nodes,
                key=lambda node: memory.nodes.get(node, 0) - pages.get(node, 0) * GIB,
            )
            pages[emptiest] = pages.get(emptiest, 0) + 1
    return pages


def _obstacle(facts: Facts, pages: dict[int | None, int], memory: MemoryFacts) -> str | None:
    if not memory.has_1g_pages:
        return "This CPU or kernel has no 1 GiB pages"
    for node, count in pages.items():
        if node is not None and count * GIB + LEFT_TO_HOST > memory.nodes.get(node, 0):
            return f"Node {node} cannot spare {count} GiB"
    others = [g for g in facts.guests if not g.pages_1g and (g.live or g.autostart)]
    kept = LEFT_TO_HOST * len(memory.nodes) + sum(guest.configs[0].memory for guest in others)
    if sum(pages.values()) * GIB + kept > sum(memory.nodes.values()):
        return f"The host cannot spare {sum(pages.values())} GiB beside itself and its other guests"
    return None


def _format_arguments(pages: dict[int | None, int]) -> str:
    counts = sorted(pages.items(), key=lambda pair: pair[0] or 0)
    listed = ",".join(str(n) if node is None else f"{node}:{n}" for node, n in counts)
    return f"hugepagesz=1G hugepages={listed}"


def _is_reserved(pages: dict[int | None, int], memory: MemoryFacts) -> bool:
    pairs = [word.partition("=")[::2] for word in memory.command_line.split()]
    # hugepages= applies to the size before it. The first may be for a later default_hugepagesz=.
    size = dict(pairs).get("default_hugepagesz", "")
    counts = ""
    for key, value in pairs:
        if key in ("hugepagesz", "default_hugepagesz"):
            size = value
        elif key == "hugepages" and ONE_GIB.fullmatch(size):
            counts = counts or value
    reserved = {int(n) if n else None: int(c) for n, c in re.findall(r"(?:(\d+):)?(\d+)", counts)}
    if None in pages:
        return sum(reserved.values()) >= pages[None]
    spread = reserved.get(None, 0) // len(memory.nodes)
    return all(reserved.get(node, spread) >= count for node, count in pages.items())
