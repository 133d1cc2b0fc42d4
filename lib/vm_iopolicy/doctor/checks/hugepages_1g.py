"""The kernel's arguments that reserve 1 GiB pages, which a running host can seldom find."""

from __future__ import annotations

import re

from vm_iopolicy.doctor.checks.base import ADVICE, Hit, NotApplicable, Results, check, unseen
from vm_iopolicy.doctor.facts import LIBVIRT, Facts, Memory, Unknown, known
from vm_iopolicy.util.units import GIB

ONE_GIB = re.compile(r"1g|1024m|1048576k|1073741824", re.IGNORECASE)
# Of each node, beside guests that have no such pages. With less the host may not boot.
LEFT_TO_HOST = GIB


@check("hugepages-1g", ADVICE, "guests want 1 GiB pages that are not reserved at boot")
def hugepages_1g(facts: Facts) -> Results:
    gaps = list(unseen(facts, only=LIBVIRT))
    yield from gaps
    wanting = {guest.name: sum(d.pages for d in guest.gigantic) for guest in facts.guests}
    if not any(wanting.values()):
        if not gaps:
            raise NotApplicable("no guest wants 1 GiB pages")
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
            f"Add `{_spell(pages)}` to the end of GRUB_CMDLINE_LINUX_DEFAULT in /etc/default/grub, "
            "in place of any earlier count of 1G pages. Run `update-grub`, and reboot the host, "
            "which stops its guests. Nothing else can then use that memory. A guest's memory must "
            "be a whole number of GiB."
        )
    for name, count in wanting.items():
        if count:
            yield Hit(f"{count} GiB", remedy, name)


def arguments(facts: Facts) -> str | None:
    """None if no guest wants such pages, or the host could not give them."""
    if isinstance(facts.memory, Unknown):
        return None
    pages = _by_node(facts, facts.memory)
    return _spell(pages) if pages and not _obstacle(facts, pages, facts.memory) else None


def _by_node(facts: Facts, memory: Memory) -> dict[int | None, int]:
    """Under None where no guest is bound to a node: the kernel then spreads them."""
    demands = [demand for guest in facts.guests for demand in guest.gigantic]
    if len(memory.nodes) == 1 or not any(demand.nodes for demand in demands):
        return {None: sum(demand.pages for demand in demands)} if demands else {}
    pages: dict[int | None, int] = {}
    for demand in sorted(demands, key=lambda each: len(each.nodes or memory.nodes)):
        for _ in range(min(demand.pages, sum(memory.nodes.values()) // GIB + 1)):
            emptiest = max(
                demand.nodes or memory.nodes,
                key=lambda node: memory.nodes.get(node, 0) - pages.get(node, 0) * GIB,
            )
            pages[emptiest] = pages.get(emptiest, 0) + 1
    return pages


def _obstacle(facts: Facts, pages: dict[int | None, int], memory: Memory) -> str | None:
    if not memory.has_gigantic:
        return "This CPU or kernel has no 1 GiB pages"
    for node, count in pages.items():
        if node is not None and count * GIB + LEFT_TO_HOST > memory.nodes.get(node, 0):
            return f"Node {node} cannot spare {count} GiB"
    others = [g for g in facts.guests if not g.gigantic and (g.live or g.autostart)]
    kept = LEFT_TO_HOST * len(memory.nodes) + sum(guest.shapes[0].memory for guest in others)
    if sum(pages.values()) * GIB + kept > sum(memory.nodes.values()):
        return f"The host cannot spare {sum(pages.values())} GiB beside itself and its other guests"
    return None


def _spell(pages: dict[int | None, int]) -> str:
    counts = sorted(pages.items(), key=lambda pair: pair[0] or 0)
    spelled = ",".join(str(n) if node is None else f"{node}:{n}" for node, n in counts)
    return f"hugepagesz=1G hugepages={spelled}"


def _is_reserved(pages: dict[int | None, int], memory: Memory) -> bool:
    pairs = [word.partition("=")[::2] for word in memory.command_line.split()]
    # A count is for the size before it, and the first may be for a default that comes later.
    size = dict(pairs).get("default_hugepagesz", "")
    counts = ""
    for key, value in pairs:
        if key in ("hugepagesz", "default_hugepagesz"):
            size = value
        elif key == "hugepages" and ONE_GIB.fullmatch(size):
            counts = counts or value
    have = {int(n) if n else None: int(c) for n, c in re.findall(r"(?:(\d+):)?(\d+)", counts)}
    if None in pages:
        return sum(have.values()) >= pages[None]
    spread = have.get(None, 0) // len(memory.nodes)
    return all(have.get(node, spread) >= count for node, count in pages.items())
