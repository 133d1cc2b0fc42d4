"""Runs the governor's cycles in a thread of their own, and reports what they find."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from vm_iopolicy.engine import ledger, ledger_file
from vm_iopolicy.engine.qos import governor_status
from vm_iopolicy.governor import cycle
from vm_iopolicy.host import kernel_files, log
from vm_iopolicy.host.block import disks
from vm_iopolicy.host.cgroup import jobs
from vm_iopolicy.monitor import physical_disk_report
from vm_iopolicy.service import error_text
from vm_iopolicy.service.adjustment_writer import AdjustmentWriter
from vm_iopolicy.service.own_events import OwnEvents
from vm_iopolicy.service.systemd_notify import notify
from vm_iopolicy.state import capped_domains
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.service.steering.steering import Steering

# In seconds. Limits and minimums are adjusted in every second cycle.
CYCLE = 1.0


class GovernorThread:
    def __init__(self, paths: Paths, on_change: Callable[[], None]) -> None:
        """`on_change` is called when a host job joins or leaves, and when `steered_ids` changes."""
        self.steered_ids: set[str] = set()
        self.groups: list[str] = []
        # The ledger keeps the entries of a guest whose policy is refused or has to wait.
        self.allows_steering = True
        self.events = OwnEvents()
        self._paths = paths
        self._on_change = on_change
        self._jobs: list[tuple[str, str]] = []
        self._cycle = cycle.Cycle()
        self._writer = AdjustmentWriter(paths)
        self._targets = cycle.QosTargets()
        self._steering: Steering | None = None
        self._warned: set[str] = set()
        self._ledger_stamp: tuple[int, int] | None = (0, 0)
        self._allowed_steering = True  # At the last refresh.
        self._last_report: dict[str, Any] | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(2 * CYCLE)
        # After a downgrade, ExecStopPost runs a release that knows nothing of these caps.
        if self._steering and not self._thread.is_alive():
            self._steering.remove_caps_in_qemu()

    def run_cycle(self, is_full: bool = True) -> None:
        """Unless the cycle is full or the ledger has changed, only control the disks' rates."""
        if is_full:
            self._look_for_jobs()
        is_full |= self._refresh()
        if self._targets.is_empty() and self._last_report is not None and not self._steering:
            return
        self._cycle.find_disks(self._targets)
        self._cycle.control_rates()
        steering = self._steering
        if steering:
            steering.measure(is_full)
        if is_full:
            self._cycle.share(self._targets, steering.members() if steering else {})
        if steering:
            steering.steer(self._cycle)
        controlled = self._cycle.disks
        stalled = {number for number, disk in controlled.items() if disk.is_stalled}
        lines = self._cycle.lines(steering.io_max.fields if steering else {})
        if self._writer.write(lines, stalled, self._is_current):
            self._report(self._cycle.report())
        for disk in controlled.values():
            disk.note_change()
        if steering:
            steering.report()
            if steering.is_idle:
                self._steering, self.events.is_steering = None, False

    def _run(self) -> None:
        last_message, began = None, time.monotonic()
        for is_full in itertools.cycle((True, False)):
            # Steering waits for libvirt within a cycle, which must not make the cycles longer.
            spent = min(time.monotonic() - began, CYCLE / 2) if self._steering else 0
            if self._stopping.wait(CYCLE - spent):
                return
            began = time.monotonic()
            try:
                # Without this message systemd restarts the service, which removes all adjustments.
                notify("WATCHDOG=1")
                self.run_cycle(is_full)
            except Exception as error:
                message = error_text.describe(error)
                if message != last_message:
                    log.emit("failed", f"the governor: {message}", log.ERROR)
                last_message, self._last_report = message, None
                # A stale cap could starve a guest.
                with suppress(Error, OSError):
                    self._writer.write({})
                if self._steering:
                    self._steering.lapse()

    def _look_for_jobs(self) -> None:
        found = [(group, job) for group in self.groups for job in jobs.of_group(group)]
        if found != self._jobs:
            self._jobs = found
            self._on_change()

    def _refresh(self) -> bool:
        """Read the QoS targets again if they may have changed, and return True if so."""
        stamp, allows_steering = ledger_file.stamp(self._paths), self.allows_steering
        if (stamp, allows_steering) == (self._ledger_stamp, self._allowed_steering):
            return False
        self._targets = cycle.QosTargets.of(ledger.Ledger(self._paths))
        if not allows_steering:
            self._targets = self._targets._replace(datastores=())
        if not self._steering and (self._targets.datastores or capped_domains.uuids()):
            from vm_iopolicy.service.steering.steering import Steering

            self._steering, self.events.is_steering = Steering(self._paths, self.events), True
        if self._steering:
            self._steering.update(list(self._targets.datastores), self._targets.limited_cgroups())
        if (steered_ids := {each.id for each in self._targets.datastores}) != self.steered_ids:
            self.steered_ids = steered_ids
            self._on_change()
        self._ledger_stamp, self._allowed_steering, self._last_report = stamp, allows_steering, None
        return True

    def _is_current(self) -> bool:
        return ledger_file.stamp(self._paths) == self._ledger_stamp

    def _report(self, report: dict[str, Any]) -> None:
        path = kernel_files.path(governor_status.REPORT)
        if self._targets.is_empty():
            files.remove(path)
        elif report == self._last_report and os.path.exists(path):
            os.utime(path)
        else:
            files.write_record(path, governor_status.REPORT_VERSION, {"disks": report})
            self._warn_of_wrong_models(report)
        self._last_report = None if self._targets.is_empty() and self._writer.is_busy else report

    def _warn_of_wrong_models(self, report: dict[str, Any]) -> None:
        wrong = {number for number, disk in report.items() if disk.get("wrong_model")}
        for disk in disks.physical() if wrong - self._warned else ():
            if disk.number in wrong - self._warned:
                message = physical_disk_report.wrong_model(
                    disk.name, report[disk.number]["wrong_model"]
                )
                log.emit("wrong-model", message, log.WARNING)
        self._warned = wrong
