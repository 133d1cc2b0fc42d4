"""Checks the host for overcommitted memory and CPUs, and for CPU mitigations that slow I/O."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from vm_iopolicy.doctor.checks.base import (
    ADVICE,
    NOTE,
    WARNING,
    Case,
    Checks,
    Results,
    check_each_guest,
    unknown_guests,
)
from vm_iopolicy.doctor.facts import (
    LIBVIRT,
    XEN,
    Facts,
    GuestConfig,
    GuestFacts,
    HypervisorFacts,
    known,
)
from vm_iopolicy.util.units import round_size
from vm_iopolicy.util.wording import count

VCPUS_PER_CPU = 4
# The mitigations that cost time at every system call or exit from a guest. Enhanced IBRS does not.
COSTLY = re.compile(
    r"^Mitigation: (?:PTI|IBRS\b(?!_)|IBPB\b|Safe RET|untrained return thunk|Stuffing"
    r"|Clear CPU buffers|Clear Register File)"
    r"|(?:conditional )?cache flushes|L1D_FLUSH|\bVERW\b|DomU enabled"
)

CHECKS = Checks()


@CHECKS.add("memory-overcommit", WARNING, "guests are given more memory than the host has")
def memory_overcommit(facts: Facts) -> Results:
    remedies = {
        LIBVIRT: "When the guests use it all, the host swaps, which slows every disk, or kills "
        "a guest. Move a guest away, or lower its `<memory>` in `virsh edit` and then "
        "shut it down and start it.",
        XEN: "Xen does not overcommit, so the last guest to start will fail. Move a guest away, "
        "or lower `memory` in its config and then shut it down and create it again.",
    }

    def excess(name: str, host: HypervisorFacts, configs: list[GuestConfig]) -> str | None:
        needed = sum(config.memory for config in configs)
        in_pages = sum(each.size * each.pages for config in configs for each in config.pages)
        idle = max(0, known(facts.memory).pooled - in_pages) if name == LIBVIRT else 0
        if needed <= host.memory - idle:
            return None
        beside = f" beside {round_size(idle)} of unused hugepages" if idle else ""
        return f"{round_size(needed)}, and there is {round_size(host.memory - idle)}{beside}"

    for name, detail, is_note in _overcommitted(facts, excess):
        yield Case(detail, remedies[name], is_note=is_note)
    yield from unknown_guests(facts)


@CHECKS.add("cpu-overcommit", ADVICE, "guests have many more vCPUs than the host has CPUs")
def cpu_overcommit(facts: Facts) -> Results:
    def excess(_: str, host: HypervisorFacts, configs: list[GuestConfig]) -> str | None:
        vcpus = sum(config.vcpus for config in configs)
        return (
            f"{vcpus} vCPUs on {count(host.cpus, 'CPU')}"
            if vcpus > VCPUS_PER_CPU * host.cpus
            else None
        )

    def more_vcpus_than_cpus(guest: GuestFacts, config: GuestConfig) -> Iterator[str]:
        cpus = known(facts.hypervisors[guest.hypervisor]).cpus
        if config.vcpus > cpus:
            yield f"{config.vcpus} vCPUs on {count(cpus, 'CPU')}"

    remedy = (
        "If guests see steal time (`st` in top), move some away or give them fewer vCPUs. Give no "
        "guest more vCPUs than the host has CPUs. A guest must be shut down and started for that."
    )
    for _, detail, is_note in _overcommitted(facts, excess):
        yield Case(detail, remedy, is_note=is_note)
    yield from check_each_guest(facts, more_vcpus_than_cpus, remedy)


@CHECKS.add("mitigations", NOTE, "this CPU needs mitigations that slow guests' I/O")
def mitigations(facts: Facts) -> Results:
    remedy = (
        "Leave them on: they keep guests out of each other's memory and the host's. Newer "
        "microcode, kernels and CPUs allow cheaper ones."
    )
    for name, state in known(facts.mitigations).items():
        if COSTLY.search(state):
            yield Case(f"{name}: {state.removeprefix('Mitigation: ')}", remedy)


def _overcommitted(
    facts: Facts, excess: Callable[[str, HypervisorFacts, list[GuestConfig]], str | None]
) -> Iterator[tuple[str, str, bool]]:
    """Yield the name of each overcommitted hypervisor, the detail, and whether it is only a note.

    It is only a note if the excess needs guests that are shut off and do not start at boot.
    """
    for name, host in facts.hypervisors.items():
        if not isinstance(host, HypervisorFacts):
            continue
        expected = [guest.configs[0] for guest in host.guests if guest.live or guest.autostart]
        if found := excess(name, host, expected):
            yield name, f"the guests that run or start at boot have {found}", False
        elif found := excess(name, host, [guest.configs[0] for guest in host.guests]):
            yield name, f"if all guests were started, they would have {found}", True
