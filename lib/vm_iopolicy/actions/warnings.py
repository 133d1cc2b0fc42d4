"""Collects the warnings about one domain that `apply`, `status` and the service all give."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.base import Inspection


def all_warnings(inspection: Inspection) -> list[str]:
    """Include the devices that the policy names and the domain lacks. `plan` lists those apart."""
    return inspection.warnings() + unmatched_devices(inspection) + dropped_rates(inspection)


def unmatched_devices(inspection: Inspection) -> list[str]:
    return inspection.policy.device_warnings(*inspection.devices()) if inspection.policy else []


def dropped_rates(inspection: Inspection) -> list[str]:
    found = inspection.policy.dropped_rates() if inspection.policy else []
    return [f"{each.path}:{each.line}: {each.cause}; {each.hint}" for each in found]
