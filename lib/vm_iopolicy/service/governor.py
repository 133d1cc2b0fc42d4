"""Runs the governor's rounds in a thread of their own, and reports what they find."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from vm_iopolicy.engine import ledger, ledger_file
from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.governor import cycle
from vm_iopolicy.host import kernel, log
from vm_iopolicy.host.block import disks
from vm_iopolicy.host.cgroup import jobs
from vm_iopolicy.monitor import disk_report
from vm_iopolicy.service import failures
from vm_iopolicy.service.adjustment_writer import TrimWriter
from vm_iopolicy.service.notify import notify
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.paths import Paths

# In seconds. Limits and minimums are adjusted in every second round.
ROUND = 1.0


class Governor:
    def __init__(self, paths: Paths, on_jobs: Callable[[], None]) -> None:
        """`on_jobs` is called when a host job has come into a group, or left it."""
        self.groups: list[str] = []
        self._paths = paths
        self._on_jobs = on_jobs
        self._with_jobs: list[tuple[str, str]] = []
        self._rounds = cycle.Cycle()
        self._writer = TrimWriter(paths)
        self._targets = cycle.QosTargets()
        self._warned: set[str] = set()
        self._read_at: tuple[int, int] | None = None
        self._reported: dict[str, Any] | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(2 * ROUND)

    def run_round(self, is_full: bool = True) -> None:
        """A round that is not full only controls the disks' rates, unless the ledger changed."""
        if is_full:
            self._look_for_jobs()
        is_full |= self._refresh()
        if self._targets.is_empty() and self._reported is not None:
            return
        self._rounds.find_disks(self._targets)
        self._rounds.control_rates()
        if is_full:
            self._rounds.share(self._targets)
        paced = self._rounds.disks
        stalled = {number for number, disk in paced.items() if disk.is_stalled}
        if self._writer.write(self._rounds.lines(), stalled, self._is_current):
            self._report(self._rounds.report())
        for disk in paced.values():
            disk.note_change()

    def _run(self) -> None:
        said = None
        for is_full in itertools.cycle((True, False)):
            if self._stopping.wait(ROUND):
                return
            try:
                # Without this message systemd restarts the service, which lifts every adjustment.
                notify("WATCHDOG=1")
                self.run_round(is_full)
            except Exception as error:
                message = failures.describe(error)
                if message != said:
                    log.emit("failed", f"the governor: {message}", log.ERROR)
                said, self._reported = message, None
                # A stale cap could starve a guest.
                with suppress(Error, OSError):
                    self._writer.write({})

    def _look_for_jobs(self) -> None:
        with_jobs = [(group, job) for group in self.groups for job in jobs.of_group(group)]
        if with_jobs != self._with_jobs:
            self._with_jobs = with_jobs
            self._on_jobs()

    def _refresh(self) -> bool:
        """Returns whether the ledger has changed."""
        if (stamp := ledger_file.stamp(self._paths)) == self._read_at:
            return False
        self._targets = cycle.QosTargets.of(ledger.Ledger(self._paths))
        self._read_at, self._reported = stamp, None
        return True

    def _is_current(self) -> bool:
        return ledger_file.stamp(self._paths) == self._read_at

    def _report(self, seen: dict[str, Any]) -> None:
        path = kernel.path(qos_targets.REPORT)
        if self._targets.is_empty():
            files.remove(path)
        elif seen == self._reported and os.path.exists(path):
            os.utime(path)
        else:
            files.write_record(path, qos_targets.REPORT_VERSION, {"disks": seen})
            self._warn_of_wrong_models(seen)
        self._reported = None if self._targets.is_empty() and self._writer.is_busy else seen

    def _warn_of_wrong_models(self, seen: dict[str, Any]) -> None:
        wrong = {number for number, disk in seen.items() if disk.get("wrong_model")}
        for disk in disks.physical() if wrong - self._warned else ():
            if disk.number in wrong - self._warned:
                message = disk_report.wrong_model(disk.name, seen[disk.number]["wrong_model"])
                log.emit("wrong-model", message, log.WARNING)
        self._warned = wrong


def remove_adjustments(paths: Paths) -> None:
    files.remove(kernel.path(qos_targets.REPORT))
    TrimWriter(paths).lift_all()
