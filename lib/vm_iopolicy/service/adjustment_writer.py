"""Writes the governor's adjustments to the kernel, without letting one disk hold up the host.

A write to one of iocost's files waits until the disk's queue is empty, which on a hung disk is
never. Adjustments are written under the ledger's lock, which the hooks need to start a guest. So
those writes run in threads, and after WRITE_WAIT the lock is released even if they have not ended.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from concurrent import futures

from vm_iopolicy.engine import ledger
from vm_iopolicy.host import hung_storage, kernel_files
from vm_iopolicy.host.block import disk_knobs
from vm_iopolicy.host.cgroup import adjustments
from vm_iopolicy.host.cgroup.adjustments import Place
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths
from vm_iopolicy.util.threads import in_background

COST_FILES = (disk_knobs.CostModel.file, disk_knobs.CostControl.file)
# How many seconds we wait for the ledger's lock, for writes to iocost's files while we hold the
# lock, and for those writes when the service ends.
LOCK_WAIT, WRITE_WAIT, LAST_WAIT = 0.5, 1.0, 20.0


class AdjustmentWriter:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._running_writes: dict[str, futures.Future[None]] = {}  # By disk.

    @property
    def is_busy(self) -> bool:
        return bool(self._running_writes)

    def write(
        self,
        wanted: dict[Place, str],
        stalled: Collection[str] = (),
        is_current: Callable[[], bool] = lambda: True,
        lock_wait: float | None = None,
    ) -> bool:
        """Write these adjustments and remove all others. Return False if that has to wait.

        `is_current` is called under the lock, and says whether the lines are still wanted.
        """
        self._collect_finished()
        wanted = {
            place: line
            for place, line in wanted.items()
            if kernel_files.exists(f"/sys/dev/block/{place[1]}")
        }
        places = adjustments.places()
        governed = {disk for file, disk in (*wanted, *places) if file in COST_FILES}
        busy = (*stalled, *self._running_writes, *filter(hung_storage.is_hung, governed))
        blocked = {(file, disk) for file in COST_FILES for disk in busy}
        stale = [place for place in places if place not in wanted and place not in blocked]
        found = {file: adjustments.lines(file) for file in {file for file, _ in wanted}}
        due = {
            place: line
            for place, line in wanted.items()
            if place not in blocked and found[place[0]].get(place[1]) != line
        }
        if not (stale or due):
            return True
        try:
            with ledger.lock(self._paths, deadline=LOCK_WAIT if lock_wait is None else lock_wait):
                if not is_current():
                    return False
                self._change(stale, due)
        except Refused:
            return False
        return True

    def remove_all(self) -> None:
        """Remove every adjustment.

        A disk that does not answer keeps its adjustments, and their record, for the next run.
        """
        self.write({}, lock_wait=files.LOCK_DEADLINE)
        futures.wait(self._running_writes.values(), LAST_WAIT)
        # The first call skipped the disks that had a write in progress, and kept the records of
        # those whose own write was slow. This call finishes both.
        self.write({}, lock_wait=files.LOCK_DEADLINE)

    def _change(self, stale: list[Place], due: dict[Place, str]) -> None:
        by_disk: dict[str, dict[str, str]] = {}
        for file, disk in stale:
            if file in COST_FILES and (line := adjustments.original_lines(file).get(disk)):
                if line != adjustments.lines(file).get(disk):
                    by_disk.setdefault(disk, {})[file] = line
        if due:
            adjustments.announce(due)
        for (file, disk), line in due.items():
            if file in COST_FILES:
                by_disk.setdefault(disk, {})[file] = line
            else:
                adjustments.write(file, disk, line)
        started = {disk: in_background(_write, disk, lines) for disk, lines in by_disk.items()}
        self._running_writes |= started
        futures.wait(started.values(), WRITE_WAIT)
        try:
            self._collect_finished()
        finally:
            slow = {(file, disk) for file in COST_FILES for disk in self._running_writes}
            adjustments.remove(place for place in stale if place not in slow)

    def _collect_finished(self) -> None:
        """Forget the writes that have ended, and raise the error of one that failed."""
        for disk, write in list(self._running_writes.items()):
            if write.done():
                self._running_writes.pop(disk).result()


def _write(disk: str, lines: dict[str, str]) -> None:
    for file, line in lines.items():
        adjustments.write(file, disk, line)
