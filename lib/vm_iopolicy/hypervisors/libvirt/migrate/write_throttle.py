"""Limits a guest's writes while it migrates, and puts its own limits back afterwards.

libvirt refuses to change a throttle during a migration, so this speaks to QEMU's monitor. The
domain's XML stays as it is, and the destination therefore never sees the limit.

Run as a program, this is the guard that restores the limits if the migration's worker is killed.
"""

from __future__ import annotations

import json
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from vm_iopolicy.host import log
from vm_iopolicy.hypervisors.libvirt import direct_calls, qemu_monitor
from vm_iopolicy.hypervisors.libvirt.connection import URI, DomainHandle, api, translated
from vm_iopolicy.hypervisors.libvirt.migrate.write_pacing import INTERVAL, Pacing, Progress
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.hypervisors.libvirt.xml.tree import child
from vm_iopolicy.util.errors import Error, Gone

Throttle = dict[str, Any]  # The arguments of QEMU's command block_set_io_throttle.
# The guard has a unit of its own, so that it is not killed with the worker's.
GUARD = ("systemd-run", "--scope", "--quiet", "--collect", "--", sys.executable, "-Im", __name__)
NOT_BEGUN = 0, 1  # What libvirt reports as the progress and the end of such a block job.


class WriteThrottle:
    """Use it in a `with` block that lasts as long as the migration, and call `adjust` often."""

    def __init__(self, domain: DomainHandle, disks: list[str]) -> None:
        self._domain, self._handle, self._disks = domain, domain.handle, disks
        self._pacing = Pacing(self._has_caught_up)
        self._is_ready = False
        self._due = 0.0
        self._limit: int | None = None
        self._own: list[Throttle] = []
        self._guard: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> WriteThrottle:
        return self

    def __exit__(self, *_: object) -> None:
        if guard := self._guard:
            assert guard.stdin
            # If this fails, the guard goes on trying.
            with suppress(Error):
                _restore(self._handle, self._own)
                guard.kill()
                guard.wait()
            guard.stdin.close()

    def adjust(self) -> None:
        if not self._disks or time.monotonic() < self._due:
            return
        # The calls fail before the mirrors exist, and when the migration has just ended.
        with suppress(api.libvirtError, KeyError):
            now = self._progress()
            try:
                self._pacing.observe(now)
                if (limit := self._pacing.limit) and limit != self._limit:
                    self._set(limit)
            except (Error, OSError) as error:
                log.emit(
                    "migration", f"cannot slow its writes: {error}", log.WARNING, self._domain.name
                )
                self._disks = []
        self._due = time.monotonic() + INTERVAL

    @property
    def is_first_pass(self) -> bool:
        return self._pacing.is_first_pass

    def _progress(self) -> Progress:
        """Ask each mirror. The migration's figures for disks stand still once they are ready."""
        jobs = [self._handle.blockJobInfo(disk) for disk in self._disks]
        counts = [(job["cur"], job["end"]) for job in jobs]
        done, total = (0, 0) if NOT_BEGUN in counts else map(sum, zip(*counts, strict=True))
        writes = {
            d: direct_calls.read_counters(self._handle, d).counts["writes"] for d in self._disks
        }
        return Progress(time.monotonic(), done, total, writes)

    def _has_caught_up(self) -> bool:
        """libvirt has figures for the memory from soon after that, and they taint no domain."""
        if not self._is_ready:
            self._is_ready = bool(self._handle.jobStats().get("memory_total")) or all(
                job["ready"] for job in qemu_monitor.ask(self._handle, "query-block-jobs")
            )
        return self._is_ready

    def _set(self, limit: int) -> None:
        if not self._guard:
            elements = Definition(self._domain.live_xml() or "").disks
            aliases = (child(elements[disk], "alias") for disk in self._disks)
            names = {alias.get("name", "") for alias in aliases if alias is not None}
            self._own = throttles_of(qemu_monitor.ask(self._handle, "query-block"), names)
            self._guard = _start_guard(self._handle.ID(), self._domain.uuid, self._own)
            log.emit("migration", "slowing its writes for the copy", domain=self._domain.name)
        for own in self._own:
            qemu_monitor.ask(self._handle, "block_set_io_throttle", with_write_limit(own, limit))
        self._limit = limit


def throttles_of(devices: Iterable[dict[str, Any]], aliases: set[str]) -> list[Throttle]:
    """Return the present throttles of these disks, from QEMU's answer to query-block."""
    return [
        {"id": each["qdev"]}
        | {k: v for k, v in each["inserted"].items() if k.startswith(("bps", "iops"))}
        for each in devices
        if aliases & {*each.get("qdev", "").removeprefix("/machine/peripheral/").split("/")[:1]}
    ]


def with_write_limit(own: Throttle, limit: int) -> Throttle:
    """QEMU refuses a limit on writes beside one on all requests, which then holds for the reads."""
    kept = {key: value for key, value in own.items() if not key.startswith(("iops_max", "iops_wr"))}
    writes = min(limit, own["iops_wr"] or own["iops"] or limit)
    return kept | {"iops": 0, "iops_rd": own["iops_rd"] or own["iops"], "iops_wr": writes}


def _restore(handle: Any, throttles: list[Throttle]) -> None:
    with suppress(Gone), translated():
        for throttle in throttles if handle.isActive() else ():
            # QEMU refuses only for a disk that has been unplugged.
            with suppress(Error):
                qemu_monitor.ask(handle, "block_set_io_throttle", throttle)


def _start_guard(number: int, uuid: str, throttles: list[Throttle]) -> subprocess.Popen[bytes]:
    guard = subprocess.Popen(GUARD, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    assert guard.stdin and guard.stdout
    guard.stdin.write(json.dumps([number, uuid, throttles]).encode() + b"\n")
    with guard.stdout:
        if not guard.stdout.readline():
            guard.stdin.close()
            guard.wait()
            raise Error("the process that would restore its limits did not start")
    return guard


def _guard() -> None:
    """Wait until the worker has closed its end of the pipe, and then restore the limits."""
    number, uuid, throttles = json.loads(sys.stdin.readline())
    print("ready", flush=True)
    sys.stdin.read()
    while True:
        with suppress(Error):
            with suppress(Gone), translated():
                handle = api.open(URI).lookupByID(number)
                if handle.UUIDString() == uuid:
                    _restore(handle, throttles)
            return
        time.sleep(1)


if __name__ == "__main__":
    _guard()
