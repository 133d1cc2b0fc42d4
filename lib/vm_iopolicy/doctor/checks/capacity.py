"""Whether the host has the memory and the CPUs for its guests, and what slows those CPUs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from vm_iopolicy.doctor.checks.base import (
    ADVICE,
    NOTE,
    WARNING,
    Hit,
    Results,
    check,
    of_guests,
    unseen,
)
from vm_iopolicy.doctor.facts import LIBVIRT, XEN, Facts, Guest, Hypervisor, Shape, known
from vm_iopolicy.util.units import round_size

VCPUS_PER_CPU = 4
# Those that cost something at every system call or exit from a guest. Not enhanced IBRS.
COSTLY = re.compile(
    r"^Mitigation: (?:PTI|IBRS\b(?!_)|IBPB\b|Safe RET|untrained return thunk|Stuffing"
    r"|Clear CPU buffers|Clear Register File)"
    r"|(?:conditional )?cache flushes|L1D_FLUSH|\bVERW\b|DomU enabled"
)


@check("memory-overcommit", WARNING, "guests are given more memory than the host has")
def memory_overcommit(facts: Facts) -> Results:
    remedies = {
        LIBVIRT: "Once they use it the host swaps, which slows every disk, or kills a guest. Move "
        "a guest away, or lower its `<memory>` in `virsh edit` and then shut it down and start it.",
        XEN: "Xen does not overcommit, so the last to start will fail. Move a guest away, or lower "
        "`memory` in its config and then shut it down and create it again.",
    }

    def excess(name: str, host: Hypervisor, shapes: list[Shape]) -> str | None:
        needed = sum(shape.memory for shape in shapes)
        in_pages = sum(each.size * each.pages for shape in shapes for each in shape.pages)
        idle = max(0, known(facts.memory).pooled - in_pages) if name == LIBVIRT else 0
        if needed <= host.memory - idle:
            return None
        beside = f" beside {round_size(idle)} of unused hugepages" if idle else ""
        return f"{round_size(needed)}, and there is {round_size(host.memory - idle)}{beside}"

    for name, detail, is_note in _overcommitted(facts, excess):
        yield Hit(detail, remedies[name], is_note=is_note)
    yield from unseen(facts)


@check("cpu-overcommit", ADVICE, "guests have many more vCPUs than the host has CPUs")
def cpu_overcommit(facts: Facts) -> Results:
    def excess(_: str, host: Hypervisor, shapes: list[Shape]) -> str | None:
        vcpus = sum(shape.vcpus for shape in shapes)
        return f"{vcpus} vCPUs, on {host.cpus}" if vcpus > VCPUS_PER_CPU * host.cpus else None

    def too_wide(guest: Guest, shape: Shape) -> Iterator[str]:
        cpus = known(facts.hypervisors[guest.hypervisor]).cpus
        if shape.vcpus > cpus:
            yield f"{shape.vcpus} vCPUs on {cpus}"

    remedy = (
        "If guests see steal time (`st` in top), move some away or give them fewer vCPUs, and none "
        "more than the host has. A guest must be shut down and started for that."
    )
    for _, detail, is_note in _overcommitted(facts, excess):
        yield Hit(detail, remedy, is_note=is_note)
    yield from of_guests(facts, too_wide, remedy)


@check("mitigations", NOTE, "this CPU needs mitigations that slow guests' I/O")
def mitigations(facts: Facts) -> Results:
    remedy = (
        "Leave them on: they keep guests out of each other's memory and the host's. Newer "
        "microcode, kernels and CPUs allow cheaper ones."
    )
    for name, state in known(facts.mitigations).items():
        if COSTLY.search(state):
            yield Hit(f"{name}: {state.removeprefix('Mitigation: ')}", remedy)


def _overcommitted(
    facts: Facts, excess: Callable[[str, Hypervisor, list[Shape]], str | None]
) -> Iterator[tuple[str, str, bool]]:
    """The hypervisor, what is too much, and whether it takes guests that nothing would start."""
    for name, host in facts.hypervisors.items():
        if not isinstance(host, Hypervisor):
            continue
        due = [guest.shapes[0] for guest in host.guests if guest.live or guest.autostart]
        if found := excess(name, host, due):
            yield name, f"those that run or start at boot have {found}", False
        elif found := excess(name, host, [guest.shapes[0] for guest in host.guests]):
            yield name, f"if all were started, they would have {found}", True
