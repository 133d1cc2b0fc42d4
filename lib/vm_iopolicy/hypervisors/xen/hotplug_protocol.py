"""What xl expects of a hotplug script: a time limit, an error report and a check of the target.

Every script imports this module, also for a domain without a policy, so it imports very little.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would import enum for every guest.
import os
import time

from vm_iopolicy.hypervisors.xen import BLOCK_SCRIPT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.xen.dom0.xenstore import Store

STOCK_BLOCK_SCRIPT = "/etc/xen/scripts/block"
# xl kills a script after 40 s, and gives it no chance to clean up. These timeouts are in seconds
# from the script's start, and leave time for a rollback.
OWN_TIMEOUT = 25.0
STOCK_TIMEOUT = 35.0  # For Xen's stock script, and for our work after it.
LONGEST_ERROR = 2000  # xenstore accepts 2048 bytes.


def script_start_time() -> float:
    """Return when the shell script began, on the monotonic clock.

    It may have run the stock script for a while before it started this process.
    """
    try:
        with open(f"/proc/{int(os.environ['VM_IOPOLICY_SCRIPT_PID'])}/stat", "rb") as file:
            ticks = int(file.read().rpartition(b")")[2].split()[19])
    except (KeyError, ValueError, OSError):
        return time.monotonic()
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.monotonic() - age


class OutOfTime(BaseException):
    """This is not an Exception, so that no code takes it for one failed step and continues."""

    def __str__(self) -> str:
        return "the script ran out of time"


class deadline:
    """A context manager that raises OutOfTime at the given time of the monotonic clock."""

    def __init__(self, when: float) -> None:
        self._when = when

    def __enter__(self) -> None:
        _signal.signal(_signal.SIGALRM, self._expire)
        _signal.setitimer(_signal.ITIMER_REAL, max(0.001, self._when - time.monotonic()))

    def __exit__(self, *_: object) -> None:
        _signal.setitimer(_signal.ITIMER_REAL, 0)

    def _expire(self, *_: object) -> None:
        raise OutOfTime


def report_error(store: Store, node: str, message: str) -> None:
    """Mark the device as failed in xenstore, with a message that xl shows."""
    text = f"vm-iopolicy: {message}".encode(errors="replace")[:LONGEST_ERROR]
    store.write(f"{node}/hotplug-error", text.decode(errors="ignore"))
    store.write(f"{node}/hotplug-status", "error")


def target_problem(store: Store, node: str) -> str | None:
    """Return why the disk's target cannot be used, or None.

    xl skips this check when a disk names a script, and the stock script fails without a cause.
    """
    target = store.read(f"{node}/params") or ""
    try:
        mode = os.stat(target).st_mode & 0o170000
    except OSError as error:
        from vm_iopolicy.hypervisors import redact

        return f"{redact.disk_target(target)}: {error.strerror}"
    if mode in (0o060000, 0o100000):
        return None
    return f"{target} is neither a block device nor a file, which {BLOCK_SCRIPT} needs"
