"""Tells when a backup or a block job begins. libvirt has an event only for its end.

Listening to QEMU's own event sends QEMU no command, and does not mark the domain as tainted.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from vm_iopolicy.hypervisors.libvirt.connection import api


def register(connection: Any, on_start: Callable[[str], None]) -> int | None:
    """`on_start` gets the domain's UUID. Return None if the connection has no such events."""
    import libvirt_qemu

    def on_event(
        _: Any, domain: Any, _name: str, _s: int, _us: int, details: str, *_o: Any
    ) -> None:
        if '"created"' in (details or ""):
            on_start(domain.UUIDString())

    try:
        return int(
            libvirt_qemu.qemuMonitorEventRegister(
                connection, None, "JOB_STATUS_CHANGE", on_event, None
            )
        )
    except (api.libvirtError, RuntimeError):
        return None


def deregister(connection: Any, callback: int | None) -> None:
    import libvirt_qemu

    if callback is not None:
        libvirt_qemu.qemuMonitorEventDeregister(connection, callback)
