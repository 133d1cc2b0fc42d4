"""Limits the rate at which a mirror copies. The guest's own writes are not slowed.

The kernel can only limit copying to a percentage of the time, for all mirrors of the host together.
This module adjusts that percentage until the rate is right.
"""

from __future__ import annotations

from vm_iopolicy.host import commands, kernel_files
from vm_iopolicy.util import files
from vm_iopolicy.util.paths import RUN_DIR

SETTING = "/sys/module/dm_mirror/parameters/raid1_resync_throttle"
ORIGINAL = f"{RUN_DIR}/mirror-throttle"
# If the copy is ahead of or behind its rate, the difference is corrected over this many seconds.
HORIZON = 5.0


class ThrottleController:
    """Computes the percentage that gives `rate` bytes per second. None means no limit."""

    def __init__(self, rate: int | None) -> None:
        self._rate = rate
        self.percent = 5.0
        self._seen: list[tuple[float, int]] = []

    @property
    def setting(self) -> int | None:
        return round(self.percent) if self._rate else None

    def update(self, now: float, copied: int) -> None:
        """Adjust the percentage. `copied` is the number of bytes copied so far."""
        if not self._rate:
            return
        self._seen = self._seen or [(now, copied)] * 2
        (began, first), (then, before) = self._seen
        if now - then < 1 or (copied == before and now - then < HORIZON):
            return
        lag = self._rate * (now - began) - (copied - first)
        wanted = self._rate * min(1.2, max(0.1, 1 + lag / HORIZON / self._rate))
        ratio = wanted / max(1, (copied - before) / (now - then))
        self.percent = min(100, max(1, self.percent * min(2, max(0.25, ratio**0.7))))
        self._seen[1] = now, copied


def set_percent(percent: int) -> None:
    if not kernel_files.exists(SETTING):
        commands.run("modprobe", "dm_mirror", package="kmod")
    if not kernel_files.exists(ORIGINAL):
        files.write_atomically(kernel_files.path(ORIGINAL), kernel_files.read(SETTING).encode())
    kernel_files.write(SETTING, str(percent))


def restore() -> None:
    """Restore the percentage that the host had before the first `set_percent`."""
    if original := kernel_files.read_optional(ORIGINAL):
        kernel_files.write(SETTING, original)
        files.remove(kernel_files.path(ORIGINAL))
