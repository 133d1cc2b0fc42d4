"""What the policy files say of the guests."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from vm_iopolicy.doctor.facts import READ_AHEAD, SCHEDULER, Guest, Wish
from vm_iopolicy.host.block import queues
from vm_iopolicy.host.cgroup import io_weight
from vm_iopolicy.hypervisors.detect import Inventory
from vm_iopolicy.util.errors import Gone, Refused
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.settings import DiskSettings
    from vm_iopolicy.policy.store import PolicySet

SETTINGS = {queues.Scheduler.kind: SCHEDULER, queues.ReadAhead.kind: READ_AHEAD}


def of(files: PolicySet, name: str, uuid: str | None) -> Policy | None:
    """None also where the files are at fault, which `problems` tells."""
    with suppress(Refused):
        return files.resolve(name, uuid)
    return None


def of_disk(policy: Policy | None, name: str) -> DiskSettings:
    return policy.disk(name, removable=False) if policy else {}


def marked(guest: Guest, policy: Policy | None) -> Guest:
    if not policy:
        return guest
    io = policy.settings.get("io", {})
    return guest._replace(
        is_strict=policy.settings.get("strict", False),
        is_favoured=io.get("weight", 0) > io_weight.DEFAULT or bool(io.get("minimum")),
    )


def problems(files: PolicySet, guests: list[Guest]) -> list[str]:
    """The first line of each, which has the place and the cause."""
    found = [str(each) for each in files.problems]
    for guest in guests:
        try:
            files.resolve(guest.name, guest.uuid)
        except Refused as error:
            found.append(error.message)
    return list(dict.fromkeys(each.partition("\n")[0] for each in found))


def wishes(files: PolicySet, paths: Paths) -> list[Wish]:
    found = []
    for domain in Inventory.connect().domains(files.host):
        if not (policy := of(files, domain.name, domain.uuid)):
            continue
        with suppress(Gone), domain.access():
            found += [
                Wish(domain.name, knob.address[0], SETTINGS[knob.kind], str(value).split()[0])
                for knob, value in domain.inspect(policy, files.host, paths).wants()
                if knob.kind in SETTINGS
            ]
    return found
