"""The service: waits for files to settle, for libvirt's events, and for the next sweep."""

from __future__ import annotations

import os
import select
import signal
import socket
import threading
import time

from vm_iopolicy import log
from vm_iopolicy.engine import notes
from vm_iopolicy.engine.transaction import cause
from vm_iopolicy.errors import Error
from vm_iopolicy.hypervisors.libvirt.reconcile import release_vanished
from vm_iopolicy.paths import Paths
from vm_iopolicy.policy import store
from vm_iopolicy.service.events import Events
from vm_iopolicy.service.keeper import Keeper
from vm_iopolicy.service.watcher import Watcher

SWEEP = 60.0
QUIET = 0.25  # Files are read once they have been left alone for this long,
LONGEST_UNSETTLED = 5.0  # or after this long anyway.
RECONNECT = 1.0
LATEST_READY = 60.0


class Service:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._watcher = Watcher()
        self._events = Events()
        self._keeper = Keeper(paths)
        self._stopping = False
        self._loaded: tuple[bytes, str] | None = None
        self._next_sweep = 0.0
        # Besides the files: what calibrate and revert leave.
        self._state_folders = [paths.in_state(name) for name in ("models", notes.REVERTED)]

    def run(self) -> None:
        log.fallback = True
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._stop)
        for folder in self._state_folders:
            os.makedirs(folder, exist_ok=True)
        # libvirt-guests waits for us, but not for as long as a slow libvirtd can make us wait.
        impatience = threading.Timer(LATEST_READY, _notify_ready)
        impatience.daemon = True
        impatience.start()
        self._round(files_changed=True)
        impatience.cancel()
        _notify_ready()
        while not self._stopping:
            self._round(self._wait())
        self._keeper.wait()

    def _stop(self, *_: object) -> None:
        self._stopping = True
        self._events.ring()

    def _wait(self) -> bool:
        """Whether files have changed."""
        until = time.monotonic() + RECONNECT
        if self._events.connection:
            until = min([self._next_sweep, *self._keeper.retries().values()])
        sources: list[Watcher | Events] = [self._watcher, self._events]
        ready = select.select(sources, [], [], max(0.05, until - time.monotonic()))[0]
        if self._watcher not in ready:
            return False
        give_up = time.monotonic() + LONGEST_UNSETTLED
        while select.select([self._watcher], [], [], QUIET)[0] and time.monotonic() < give_up:
            self._watcher.drain()
        return True

    def _round(self, files_changed: bool) -> None:
        due = self._events.take()
        connected = self._events.connect(may_start=False)
        now = time.monotonic()
        sweep = files_changed or connected or now >= self._next_sweep
        if self._events.connection:
            due |= {uuid for uuid, at in self._keeper.retries().items() if at <= now}
        if self._stopping or not (sweep or due):
            return
        if sweep:
            self._next_sweep = now + SWEEP
            self._watcher.watch(store.watched_folders(self._paths) + self._state_folders)
        fingerprint = store.fingerprint(self._paths)
        policies = store.load(self._paths)
        fresh = (fingerprint, policies.generation) != self._loaded
        if fresh:
            self._events.connect(may_start=True)
        if fresh or files_changed or connected:
            self._keeper.start_afresh()
        try:
            self._tend(policies, None if sweep or fresh else due)
        except (Error, OSError) as error:
            log.emit("failed", cause(error), log.ERROR)
            self._keeper.start_afresh()
        if fresh and not self._stopping:
            self._loaded = fingerprint, policies.generation
            _announce(policies)

    def _tend(self, policies: store.PolicySet, only: set[str] | None) -> None:
        connection = self._events.connection
        if not connection:
            return
        domains = connection.domains()
        self._keeper.keep_only({domain.uuid for domain in domains})
        for domain in domains:
            if not self._stopping and (only is None or domain.uuid in only):
                self._keeper.tend(domain, policies)
        release_vanished(connection, self._paths)


def _announce(policies: store.PolicySet) -> None:
    for problem in policies.problems:
        kept = "\nits last valid version stays in use" if problem.last_valid_in_use else ""
        log.emit("invalid", f"{problem}{kept}", log.ERROR)
    waiting = "; edited files wait for: vm-iopolicy apply" if policies.waiting else ""
    log.emit("loaded", f"policy loaded{waiting}")


def _notify_ready() -> None:
    if address := os.environ.pop("NOTIFY_SOCKET", None):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(b"READY=1", "\0" + address[1:] if address[0] == "@" else address)
