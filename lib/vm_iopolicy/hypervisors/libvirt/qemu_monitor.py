"""Sends a command to a guest's QEMU, for the few changes that libvirt refuses during a job.

libvirt then marks the domain as tainted by "custom-monitor", until the guest stops.
"""

from __future__ import annotations

import json
from typing import Any

from vm_iopolicy.util.errors import Error


def ask(handle: Any, command: str, arguments: dict[str, Any] | None = None) -> Any:
    """Return QEMU's answer. Raise Error if QEMU refuses, and libvirt's error if libvirt does."""
    import libvirt_qemu

    request = json.dumps({"execute": command, "arguments": arguments or {}})
    answer = json.loads(libvirt_qemu.qemuMonitorCommand(handle, request, 0))
    if "error" in answer:
        raise Error(f"QEMU: {answer['error']['desc']}")
    return answer["return"]
