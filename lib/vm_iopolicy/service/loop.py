"""The service: waits for files to settle, for the hypervisors' events, and for the next sweep."""

from __future__ import annotations

import os
import select
import signal
import threading
import time
from contextlib import suppress
from functools import partial

from vm_iopolicy.actions import override_expiry, reconcile
from vm_iopolicy.engine.transaction import cause
from vm_iopolicy.host import log
from vm_iopolicy.host.block import cost_models
from vm_iopolicy.hypervisors.base import Domain
from vm_iopolicy.policy import store
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.service import scheduling
from vm_iopolicy.service.connections import Links
from vm_iopolicy.service.expiry_timer import Alarm
from vm_iopolicy.service.file_watcher import Watcher
from vm_iopolicy.service.governor import Governor
from vm_iopolicy.service.notify import READY, notify
from vm_iopolicy.service.reconciler import Keeper
from vm_iopolicy.service.work_queue import Inbox
from vm_iopolicy.state import domain_state, overflow, pause
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.paths import Paths

SWEEP = 60.0
QUIET = 0.25  # Files are read once they have been left alone for this long,
LONGEST_UNSETTLED = 5.0  # or after this long anyway.
RECONNECT = 1.0
LATEST_READY = 60.0


class Service:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._watcher = Watcher()
        self._config_watcher = Watcher(each_write=False)
        self._inbox = Inbox()
        self._links = Links(paths, self._inbox)
        self._keeper = Keeper(paths)
        self._turns = scheduling.Turns(self._inbox.ring)
        self._alarm = Alarm(paths)
        self._governor = Governor(paths, lambda: self._inbox.put(domain_state.HOST))
        self._host_failure: str | None = None
        self._stopping = False
        self._loaded: tuple[bytes, str] | None = None
        # What is left to do once the domains have had their turns.
        self._to_tidy: store.PolicySet | None = None
        self._to_announce: tuple[store.PolicySet, bool] | None = None
        self._next_sweep = 0.0
        # Besides the files: what calibrate, revert, override and pause leave.
        folders = (cost_models.FOLDER, domain_state.REVERTED, records.FOLDER, pause.FOLDER)
        self._state_folders = [paths.in_state(name) for name in folders]
        self._state_folders += list(map(overflow.copy_of, self._state_folders))

    def run(self) -> None:
        log.fallback = True
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._stop)
        # Guests' autostart waits for us, but not for as long as a slow libvirtd can make us wait.
        impatience = threading.Timer(LATEST_READY, notify, [READY])
        impatience.daemon = True
        impatience.start()
        self._governor.start()
        self._round(files_changed=True)
        while not (self._stopping or self._turns.is_idle()):
            self._round(self._wait())
        impatience.cancel()
        notify(READY)
        while not self._stopping:
            self._round(self._wait())
        self._governor.stop()
        self._links.stop()
        self._turns.wait()

    def _stop(self, *_: object) -> None:
        self._stopping = True
        self._inbox.ring()

    def _wait(self) -> bool:
        """Whether policy files have changed."""
        now = time.monotonic()
        until = [now + RECONNECT] if self._links.awaits_libvirt() else []
        until += self._turns.deadlines()
        is_idle = self._turns.is_idle()
        if self._links.drivers():
            until += [*self._retries().values(), *([self._next_sweep] if is_idle else [])]
        if (left := self._alarm.left()) is not None:
            until.append(now + min(left, SWEEP))
        # Each of our own edits of a config would make the next domain wait for it to settle.
        watchers = [self._watcher, self._config_watcher] if is_idle else [self._watcher]
        sources: list[Watcher | Inbox] = [*watchers, self._inbox]
        ready = select.select(sources, [], [], max(0.05, min(until, default=now + SWEEP) - now))[0]
        stirred = set()
        give_up = time.monotonic() + LONGEST_UNSETTLED
        unsettled = [watcher for watcher in watchers if watcher in ready]
        while unsettled and time.monotonic() < give_up:
            for watcher in unsettled:
                watcher.drain()
            stirred.update(unsettled)
            unsettled = select.select(watchers, [], [], QUIET)[0]
        # Our own edits of configs come this way too, so they must not end a failure's backoff.
        if self._config_watcher in stirred:
            self._next_sweep = 0
        return self._watcher in stirred

    def _retries(self) -> dict[str, float]:
        return {key: at for key, at in self._keeper.retries().items() if key not in self._turns}

    def _round(self, files_changed: bool) -> None:
        self._find_work(files_changed)
        if self._stopping:
            return
        self._turns.advance()
        if self._turns.is_idle():
            self._finish()

    def _find_work(self, files_changed: bool) -> None:
        due = self._inbox.take()
        has_rung = self._alarm.has_rung()
        files_changed |= has_rung
        connected = self._links.connect(may_start=has_rung)
        now = time.monotonic()
        sweep = files_changed or connected or (now >= self._next_sweep and self._turns.is_idle())
        if self._links.drivers():
            due |= {key for key, at in self._retries().items() if at <= now}
        if self._stopping or not (sweep or due):
            return
        if sweep:
            self._next_sweep = now + SWEEP
            self._watch_files()
            self._alarm.set()
        paused = pause.current(self._paths) is not None
        fingerprint = store.fingerprint(self._paths)
        policies = store.load(self._paths)
        fresh = (fingerprint, policies.generation) != self._loaded
        if sweep or fresh:
            self._config_watcher.watch(self._links.config_folders(policies.host))
        if fresh and not paused:
            self._links.connect(may_start=True)
        if fresh or files_changed or connected:
            self._keeper.start_afresh()
        if sweep or fresh or domain_state.HOST in due:
            self._tend_host(policies)
        self._tend(policies, None if sweep or fresh else due)
        self._to_tidy = policies
        if fresh:
            self._loaded = fingerprint, policies.generation
            self._to_announce = policies, paused

    def _finish(self) -> None:
        for driver in self._links.drivers():
            try:
                if self._to_tidy:
                    driver.tidy(self._to_tidy, self._paths)
            except (Error, OSError) as error:
                log.emit("failed", cause(error), log.ERROR)
        if self._to_announce:
            _announce(*self._to_announce)
        self._to_tidy = self._to_announce = None

    def _watch_files(self) -> None:
        if overflow.in_use(self._paths):
            with suppress(Error, OSError):
                overflow.move_back(self._paths)
            # Even a failed write is an event, which would start the next sweep at once.
            self._watcher.drain()
        for folder in self._state_folders:
            # On a full filesystem, the next sweep tries again.
            with suppress(OSError):
                os.makedirs(folder, exist_ok=True)
        existing = list(filter(os.path.isdir, self._state_folders))
        self._watcher.watch(store.watched_folders(self._paths) + existing)

    def _tend_host(self, policies: store.PolicySet) -> None:
        self._governor.groups = list(policies.compiled["groups"])
        try:
            reconcile.repair_host(policies, self._paths)
            self._host_failure = None
        except (Error, OSError) as error:
            if cause(error) != self._host_failure:
                log.emit("failed", cause(error), log.ERROR)
            self._host_failure = cause(error)

    def _tend(self, policies: store.PolicySet, only: set[str] | None) -> None:
        known: list[Domain] = []
        heard_all = not self._links.awaits_libvirt()
        for driver in self._links.drivers():
            try:
                domains = driver.domains(policies.host)
                known += domains
                for domain in domains:
                    if only is None or domain.key in only:
                        work = partial(self._keeper.tend, domain, policies)
                        self._turns.add(domain.key, self._rank(domain), work)
            except (Error, OSError) as error:
                log.emit("failed", cause(error), log.ERROR)
                self._keeper.start_afresh()
                heard_all = False
        if heard_all:
            self._keeper.keep_only({domain.key for domain in known})
            with suppress(OSError):
                override_expiry.forget_others(self._paths, {domain.name for domain in known})

    def _rank(self, domain: Domain) -> int:
        if records.has_ended_in_place(self._paths, domain.name):
            return scheduling.OVERRIDE_ENDED
        with suppress(Error), domain.access():
            if domain.is_running():
                return scheduling.RUNNING
        return scheduling.SHUT_OFF


def _announce(policies: store.PolicySet, paused: bool) -> None:
    for problem in policies.problems:
        kept = "\nits last valid version stays in use" if problem.last_valid_in_use else ""
        log.emit("invalid", f"{problem}{kept}", log.ERROR)
    remedy = "resume" if paused else "apply"
    waiting = f"; edited files wait for: vm-iopolicy {remedy}" if policies.waiting else ""
    log.emit("loaded", f"policy loaded{waiting}")
