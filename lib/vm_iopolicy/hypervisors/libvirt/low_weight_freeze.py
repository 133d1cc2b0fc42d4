"""Decides whether a low weight could freeze a guest's QEMU.

iocost puts the thread that submits a request to sleep, and the lower the weight, the longer the
sleep. With native or io_uring AIO, that thread is QEMU's main loop or an iothread. Before QEMU 9, a
sleeping iothread holds a lock that the main loop waits for. While the main loop is blocked, the
monitor and the vCPUs stop.
"""

from __future__ import annotations

from vm_iopolicy.engine.guest import LOWEST_SAFE_WEIGHT
from vm_iopolicy.host import commands, kernel_files
from vm_iopolicy.hypervisors.libvirt.xml import iothread_devices
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.util.light_typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy

AIO_WITHOUT_THREAD_POOL = ("native", "io_uring")
FIRST_WITHOUT_LOCK = 9


def needs_threads(definition: Definition, name: str, policy: Policy) -> bool:
    """Return whether this disk is safe only with `aio: threads`, even if it gets an iothread."""
    own = policy.settings.get("io", {}).get("weight")
    weights = (own, policy.group_weight, *policy.disk_weights)
    if not any(weight and weight < LOWEST_SAFE_WEIGHT for weight in weights):
        return False
    return not iothread_devices.of_disk(definition, name) or _iothreads_hold_a_lock()


def can_freeze(live: Definition) -> bool:
    """Return whether a low weight could freeze this running guest."""
    exposed = [
        name for name in live.disks if live.get(f"disk/{name}/io") in AIO_WITHOUT_THREAD_POOL
    ]
    if not exposed:
        return False
    return not all(map(live.has_iothread, exposed)) or _iothreads_hold_a_lock()


def _iothreads_hold_a_lock() -> bool:
    """Ask the installed QEMU for its version. Never run the XML's <emulator>: it is untrusted."""
    programs = [
        name for name in kernel_files.entries("/usr/bin") if name.startswith("qemu-system-")
    ]
    if not programs:
        return True
    try:
        banner = commands.run(kernel_files.path(f"/usr/bin/{programs[0]}"), "--version")
        return int(banner.partition("version ")[2].partition(".")[0]) < FIRST_WITHOUT_LOCK
    except (commands.CommandFailed, ValueError):
        return True
