"""Reads the limits that an administrator wrote into the XML, for overrides to build on."""

from __future__ import annotations

from vm_iopolicy.hypervisors.libvirt import guest_description
from vm_iopolicy.hypervisors.libvirt.settings.burst_length import common_seconds
from vm_iopolicy.hypervisors.libvirt.settings.devices import BITS_PER_UNIT, DIRECTIONS
from vm_iopolicy.hypervisors.libvirt.settings.iotune import bursts_in, rates_in
from vm_iopolicy.hypervisors.libvirt.settings.limits import is_in_our_group
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition, number
from vm_iopolicy.util.knob import Value
from vm_iopolicy.util.light_typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.libvirt.xml.originals import Originals


def read(definition: Definition, known: Originals) -> dict[tuple[str, str], dict[str, Any]]:
    """Return the devices' limits in the policy's words, without the changes listed in `known`."""

    def own(slot: str) -> Value:
        found = known[slot].original if slot in known else definition.get(slot)
        return {} if is_in_our_group(found) else found or {}

    found = {("disks", name): _limit(own(f"disk/{name}/iotune")) for name in definition.disks}
    for name, nic in definition.nics.items():
        found["network", guest_description.nic_names(name, nic)[0]] = {
            key: number(own(f"nic/{name}/{field}").get("average")) * BITS_PER_UNIT
            for key, field in DIRECTIONS.items()
        }
    return found


def _limit(iotune: dict[str, str]) -> dict[str, Any]:
    burst = rates_in(iotune, "_max")
    if burst:
        # A policy has one duration for all the rates of a burst.
        bursts = bursts_in(iotune).values()
        burst["for"] = common_seconds(bursts) or min(each.seconds for each in bursts)
    return {"limit": rates_in(iotune), "burst": burst}
