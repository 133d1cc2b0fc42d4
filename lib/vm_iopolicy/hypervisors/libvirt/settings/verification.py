"""Verifies that a guest or its stored definition has the values that a setting requires."""

from __future__ import annotations

from vm_iopolicy.engine.findings import (
    AT_NEXT_START,
    DRIFTED,
    ENFORCED,
    PENDING,
    Finding,
    ReasonCode,
)
from vm_iopolicy.hypervisors.libvirt.settings.render import is_live
from vm_iopolicy.hypervisors.libvirt.settings.slot_requirements import SlotRequirement
from vm_iopolicy.hypervisors.libvirt.settings.slot_text import format_slot
from vm_iopolicy.util.knob import Value


def verify(setting: SlotRequirement, found: dict[str, Value], running: bool) -> Finding:
    """Compare a requirement with the values `found` in a running guest or a stored definition."""
    key, wanted, slots = setting.key, setting.wanted, setting.slots
    if not slots:
        return setting.expectation()
    wrong = [slot for slot, value in slots.items() if found[slot] != value]
    first = next(iter(wrong or slots))
    shown = format_slot(first, found[first], key.endswith(".burst"))
    if not wrong:
        if running or setting.state != ENFORCED:
            return setting.expectation()._replace(found=shown)
        return Finding(key, wanted, PENDING, AT_NEXT_START, shown, ReasonCode.NOT_RUNNING)
    if shown == format_slot(first, slots[first], key.endswith(".burst")):
        shown += _differences(found[first], slots[first])
    if len(slots) > 1 and first not in ("iothreads", "hugepages"):
        shown = f"{first}={shown}"
    if not running:
        return Finding(key, wanted, DRIFTED, f"the definition has {shown}", shown)
    if all(map(is_live, wrong)):
        return Finding(key, wanted, DRIFTED, f"the guest has {shown}", shown)
    why = f"the guest has {shown}; {AT_NEXT_START}"
    return Finding(key, wanted, PENDING, why, shown, ReasonCode.NEEDS_RESTART)


def _differences(found: Value, wanted: Value) -> str:
    """Name the XML's fields that differ, for two values that look the same in a policy's words.

    For example, a limit and its burst share one <iotune>, and a change to either affects both.
    """
    if isinstance(found, str) or isinstance(wanted, str):
        return ""
    found, wanted = found or {}, wanted or {}
    fields = [
        f"{field} {found.get(field, 'unset')} instead of {wanted.get(field, 'unset')}"
        for field in sorted(found.keys() | wanted.keys())
        if field and found.get(field) != wanted.get(field)
    ]
    return f" with {' and '.join(fields)}" if fields else ""
