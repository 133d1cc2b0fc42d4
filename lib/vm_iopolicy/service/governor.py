"""Runs the governor's rounds in a thread of their own, and lays their trims."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from vm_iopolicy import files, log
from vm_iopolicy.engine import ledger, terms
from vm_iopolicy.errors import Error, Refused
from vm_iopolicy.governor import rounds
from vm_iopolicy.host import jobs, kernel, queues, trims
from vm_iopolicy.paths import LEDGER, Paths
from vm_iopolicy.service import failures

ROUND = 2.0


class Governor:
    def __init__(self, paths: Paths, on_jobs: Callable[[], None]) -> None:
        """`on_jobs` is called when a host job has come into a group, or left it."""
        self.groups: list[str] = []
        self._paths = paths
        self._on_jobs = on_jobs
        self._with_jobs: list[tuple[str, str]] = []
        self._rounds = rounds.Rounds()
        self._holdings: rounds.Holdings = {}
        self._read_at: tuple[int, int] | None = None
        self._reported: dict[str, Any] | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(ROUND)

    def run_round(self) -> None:
        with_jobs = [(group, job) for group in self.groups for job in jobs.of_group(group)]
        if with_jobs != self._with_jobs:
            self._with_jobs = with_jobs
            self._on_jobs()
        self._refresh()
        if self._holdings or self._reported is None:
            self._rounds.run(self._holdings)
            if self._lay(self._rounds.lines):
                self._report(self._rounds.disks)

    def _run(self) -> None:
        said = None
        while not self._stopping.wait(ROUND):
            try:
                self.run_round()
            except Exception as error:
                message = failures.describe(error)
                if message != said:
                    log.emit("failed", f"the governor: {message}", log.ERROR)
                said, self._reported = message, None
                # A cap that nobody minds any more could starve a guest.
                with suppress(Error, OSError):
                    _lift_trims(self._paths)

    def _refresh(self) -> None:
        stamp = self._stamp()
        if stamp != self._read_at:
            holdings = ledger.Ledger(self._paths).holdings
            self._holdings = holdings if rounds.has_terms(holdings) else {}
            self._read_at, self._reported = stamp, None

    def _stamp(self) -> tuple[int, int] | None:
        with suppress(FileNotFoundError):
            found = os.stat(self._paths.in_state(LEDGER))
            return found.st_ino, found.st_mtime_ns
        return None

    def _lay(self, wanted: dict[trims.Place, str]) -> bool:
        """False if that has to wait for the next round."""
        wanted = {p: line for p, line in wanted.items() if kernel.exists(f"/sys/dev/block/{p[1]}")}
        stale = [place for place in trims.places() if place not in wanted]
        due = {p: line for p, line in wanted.items() if trims.lines(p[0]).get(p[1]) != line}
        # Changing iocost waits for the disk's queue, which must not happen under the hooks' lock.
        stuck = {(queues.CostControl.file, disk) for disk in self._rounds.stalled}
        stale = [place for place in stale if place not in stuck]
        due = {place: line for place, line in due.items() if place not in stuck}
        if not (stale or due):
            return True
        try:
            with ledger.lock(self._paths, deadline=ROUND / 4):
                if self._stamp() != self._read_at:
                    return False
                trims.lift(stale)
                for (file, device), line in due.items():
                    trims.lay(file, device, line)
        except Refused:
            return False
        return True

    def _report(self, disks: dict[str, Any]) -> None:
        path = kernel.path(terms.REPORT)
        if not self._holdings:
            files.remove(path)
        elif disks == self._reported and os.path.exists(path):
            os.utime(path)
        else:
            files.write_record(path, terms.REPORT_VERSION, {"disks": disks})
        self._reported = disks


def lift_all(paths: Paths) -> None:
    files.remove(kernel.path(terms.REPORT))
    _lift_trims(paths)


def _lift_trims(paths: Paths) -> None:
    if trims.places():
        with ledger.lock(paths):
            trims.lift(trims.places())
