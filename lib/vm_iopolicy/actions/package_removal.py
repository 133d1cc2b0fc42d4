"""Undoes every setting before the package is removed, whatever the policy files say."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from vm_iopolicy.actions.reconcile import apply_policy
from vm_iopolicy.engine import ledger
from vm_iopolicy.hypervisors import detect
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.state import domain_files, pause
from vm_iopolicy.util.errors import Error, cause
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.base import Domain


def revert_everything(paths: Paths) -> Iterator[str]:
    """Yield a description of each thing that remains. A failure does not stop the other steps."""
    for step in (_revert_libvirt, _revert_xen, _release_host, _end_pause_and_overrides):
        try:
            yield from step(paths)
        except (Error, OSError) as error:
            yield f"whatever was not reached: {cause(error)}"


def _revert_libvirt(paths: Paths) -> Iterator[str]:
    def revert(domain: Domain) -> None:
        """Unlike the command `revert`, this leaves no revert mark."""
        if not domain.is_untouched(paths):
            with domain_files.lock(paths, domain.key):
                apply_policy(domain, None, {"steering": "off"}, paths)

    if detect.Hypervisor.LIBVIRT in detect.with_domains():
        from vm_iopolicy.hypervisors.libvirt.package_removal import revert_all

        yield from revert_all(revert)


def _revert_xen(paths: Paths) -> Iterator[str]:
    from vm_iopolicy.hypervisors.xen.package_removal import revert_all

    return revert_all(paths)


def _release_host(paths: Paths) -> Iterator[str]:
    """Hugepages that are in use become surplus pages, which are freed when their guest stops."""
    with ledger.locked(paths) as locked:
        for key in list(locked.claims):
            locked.release(key)
        yield from (knob.describe() for knob in locked.leftovers())


def _end_pause_and_overrides(paths: Paths) -> Iterator[str]:
    """They would otherwise come back when the package is installed again."""
    records.discard_all(paths)
    pause.end(paths)
    return iter(())
