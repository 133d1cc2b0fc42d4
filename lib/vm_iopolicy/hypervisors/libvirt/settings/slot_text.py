"""Formats the value of a slot in a policy's words, for plans, findings and the log."""

from __future__ import annotations

from vm_iopolicy.hypervisors.libvirt.settings.devices import BITS_PER_UNIT
from vm_iopolicy.hypervisors.libvirt.settings.hugepages import format_hugepages
from vm_iopolicy.hypervisors.libvirt.settings.limits import format_limit
from vm_iopolicy.hypervisors.libvirt.xml.definition import number, split
from vm_iopolicy.policy import spelling
from vm_iopolicy.util.knob import Value


def format_slot(slot: str, value: Value, burst: bool = False) -> str:
    """Format a slot's value in a policy's words. Of an <iotune>, show the limit or the burst."""
    kind, _, field = split(slot)
    if field == "iotune":
        return format_limit(value, burst)
    if kind == "hugepages":
        return format_hugepages(value)
    if kind == "nic":
        average = number((value or {}).get("average"))
        size = number((value or {}).get("burst")) << 10
        with_burst = f" with a burst of {spelling.size(size)}" if size else ""
        return spelling.rate(average * BITS_PER_UNIT) + with_burst if average else "no limit"
    if field == "cache" and value is None:
        return "the default"
    return "unset" if value is None else str(value)


def format_whole_slot(slot: str, value: Value) -> str:
    """Format a slot's value. Of an <iotune>, show both the limit and the burst."""
    burst = format_slot(slot, value, burst=True) if split(slot)[2] == "iotune" else "none"
    return format_slot(slot, value) + ("" if burst == "none" else f", burst {burst}")
