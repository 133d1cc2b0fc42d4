"""Removes the adjustments, caps and reports that the service has left when it stops."""

from __future__ import annotations

from vm_iopolicy.engine.qos import governor_status, steered_datastores
from vm_iopolicy.host import kernel_files
from vm_iopolicy.service.adjustment_writer import AdjustmentWriter
from vm_iopolicy.service.own_events import OwnEvents
from vm_iopolicy.state import capped_domains
from vm_iopolicy.util import files
from vm_iopolicy.util.paths import Paths
from vm_iopolicy.util.threads import in_background


def remove_adjustments(paths: Paths) -> None:
    files.remove(kernel_files.path(governor_status.REPORT))
    files.remove(kernel_files.path(steered_datastores.REPORT))
    # Either removal can take long or fail, which must not keep the other from being done.
    in_qemu = in_background(_remove_caps_in_qemu, paths)
    try:
        AdjustmentWriter(paths).remove_all()
    finally:
        in_qemu.result()


def _remove_caps_in_qemu(paths: Paths) -> None:
    if capped_domains.uuids():
        from vm_iopolicy.service.steering.steering import Steering

        Steering(paths, OwnEvents()).remove_caps_in_qemu()
