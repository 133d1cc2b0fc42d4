"""Reads from libvirt's files how a virtual network affects the rates of its interfaces.

Nothing here calls libvirt, so hooks can use it.
"""

from __future__ import annotations

from xml.etree.ElementTree import Element

from vm_iopolicy.host import kernel_files
from vm_iopolicy.hypervisors.libvirt.xml import tree
from vm_iopolicy.hypervisors.libvirt.xml.tree import attribute, child, children
from vm_iopolicy.util.errors import Refused

# The definitions of running networks, and the stored definitions for their next start.
FOLDERS = ("/run/libvirt/network", "/etc/libvirt/qemu/networks")
SHAPED_TYPES = ("network", "bridge", "direct", "ethernet")


def shaping_obstacle(nic: Element) -> str | None:
    """Return why this interface must not be given a <bandwidth>, or None if it may."""
    if nic.get("type") not in SHAPED_TYPES:
        return f"libvirt cannot shape an interface of type {nic.get('type')}"
    if any(
        attribute(network, "forward", "mode") == "hostdev" for network in _network_definitions(nic)
    ):
        name = attribute(nic, "source", "network")
        return f"the network {name} passes a PCI device through, which libvirt cannot shape"
    return None


def is_on_open_vswitch(nic: Element) -> bool:
    places = [nic, *_network_definitions(nic)]
    return any(attribute(each, "virtualport", "type") == "openvswitch" for each in places)


def inherited_rates(nic: Element) -> dict[str, dict[str, str]]:
    """Return the rates that the interface inherits from its port group, by direction.

    libvirt ignores both directions as soon as the interface has any <bandwidth> of its own.
    """
    if child(nic, "bandwidth") is not None:
        return {}
    name = attribute(nic, "source", "portgroup")
    for group in children(next(iter(_network_definitions(nic)), None), "portgroup"):
        if group.get("name") == name if name else group.get("default") == "yes":
            rates = children(child(group, "bandwidth"))
            return {rate.tag: dict(rate.attrib) for rate in rates if rate.attrib}
    return {}


def _network_definitions(nic: Element) -> list[Element]:
    name = attribute(nic, "source", "network")
    if not name or "/" in name:
        return []
    found: list[Element] = []
    for path in (f"{folder}/{name}.xml" for folder in FOLDERS):
        try:
            found += tree.parse(kernel_files.read(path), path).iter("network")
        except (OSError, Refused):
            continue
    return found
