"""The warnings about one domain that `apply`, `status` and the service's log all give."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.base import Inspection


def all_warnings(inspection: Inspection) -> list[str]:
    """With the devices that the policy names and the domain lacks, which a plan lists apart."""
    unmatched = (
        inspection.policy.device_warnings(*inspection.devices()) if inspection.policy else []
    )
    return inspection.warnings() + unmatched
