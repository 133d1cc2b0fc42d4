"""The warnings about one domain that `apply`, `status` and the service's log all give."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.base import Survey


def all_warnings(survey: Survey) -> list[str]:
    """With the devices that the policy names and the domain lacks, which a plan lists apart."""
    unmatched = survey.policy.device_warnings(*survey.devices()) if survey.policy else []
    return survey.warnings() + unmatched
