"""The service's main loop. It reconciles domains when files change or a hypervisor reports events.

A sweep reconciles every domain. There is one each minute, and one whenever the policy changes.
"""

from __future__ import annotations

import os
import select
import signal
import threading
import time
from concurrent import futures
from contextlib import suppress
from functools import partial

from vm_iopolicy.actions import group_override, override_expiry
from vm_iopolicy.engine import host_wide
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.engine.settings import disk_controllers
from vm_iopolicy.host import log
from vm_iopolicy.host.block import cost_models
from vm_iopolicy.hypervisors.base import Domain
from vm_iopolicy.policy import store
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.service import domain_scheduler
from vm_iopolicy.service.expiry_timer import ExpiryTimer
from vm_iopolicy.service.file_watcher import FileWatcher
from vm_iopolicy.service.governor_thread import GovernorThread
from vm_iopolicy.service.hypervisor_connections import Connections
from vm_iopolicy.service.reconciler import Reconciler
from vm_iopolicy.service.systemd_notify import READY, notify
from vm_iopolicy.service.work_queue import WorkQueue
from vm_iopolicy.state import disk_full_fallback, domain_files, pause
from vm_iopolicy.util.errors import Error, cause
from vm_iopolicy.util.paths import Paths
from vm_iopolicy.util.threads import in_background

# In seconds.
SWEEP_INTERVAL = 60.0
QUIET_TIME = 0.25  # Files are read once they have been unchanged for this long,
LONGEST_QUIET_WAIT = 5.0  # or after this long anyway.
RECONNECT_INTERVAL = 1.0
READY_TIMEOUT = 60.0
RECORDER_TIMEOUT = 3.0


class Service:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._watcher = FileWatcher()
        self._config_watcher = FileWatcher(each_write=False)
        self._queue = WorkQueue()
        self._governor = GovernorThread(paths, lambda: self._queue.put(domain_files.HOST))
        self._connections = Connections(paths, self._queue, self._governor.events)
        self._reconciler = Reconciler(paths)
        self._scheduler = domain_scheduler.DomainScheduler(self._queue.wake)
        self._expiry = ExpiryTimer(paths)
        self._host_failure: str | None = None
        self._stopping = False
        self._loaded: tuple[bytes, str] | None = None
        # The work that is left for when all domains have been reconciled.
        self._to_tidy: store.PolicySet | None = None
        self._to_log: tuple[store.PolicySet, bool] | None = None
        self._next_sweep = 0.0
        self._steered_ids: set[str] = set()
        # Besides the policy files, we watch the records of calibrate, revert, override and pause.
        folders = [cost_models.FOLDER, domain_files.REVERTED, pause.FOLDER]
        folders += [records.FOLDER, records.GROUPS]
        self._state_folders = [paths.in_state(name) for name in folders]
        self._state_folders += list(map(disk_full_fallback.copy_of, self._state_folders))

    def run(self) -> None:
        log.fallback = True
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._stop)
        # Autostarted guests wait until we are ready. A slow libvirtd must not delay them for long.
        ready_timer = threading.Timer(READY_TIMEOUT, notify, [READY])
        ready_timer.daemon = True
        ready_timer.start()
        self._governor.start()
        self._run_once(files_changed=True)
        while not (self._stopping or self._scheduler.is_idle()):
            self._run_once(self._wait())
        ready_timer.cancel()
        notify(READY)
        stop_recording = threading.Event()
        recording = in_background(_record_history, self._paths, stop_recording)
        while not self._stopping:
            self._run_once(self._wait())
        stop_recording.set()
        self._governor.stop()
        futures.wait([recording], RECORDER_TIMEOUT)
        self._connections.stop()
        self._scheduler.wait()

    def _stop(self, *_: object) -> None:
        self._stopping = True
        self._queue.wake()

    def _wait(self) -> bool:
        """Wait until there may be work, and return whether policy files have changed."""
        now = time.monotonic()
        until = [now + RECONNECT_INTERVAL] if self._connections.awaits_libvirt() else []
        until += self._scheduler.deadlines()
        is_idle = self._scheduler.is_idle()
        if self._connections.drivers():
            until += [*self._retries().values(), *([self._next_sweep] if is_idle else [])]
        if (left := self._expiry.seconds_left()) is not None:
            until.append(now + min(left, SWEEP_INTERVAL))
        # While domains are being reconciled, xl's configs are not watched. Each of our own edits
        # would otherwise delay the next domain by QUIET_TIME.
        watchers = [self._watcher, self._config_watcher] if is_idle else [self._watcher]
        sources: list[FileWatcher | WorkQueue] = [*watchers, self._queue]
        ready = select.select(
            sources, [], [], max(0.05, min(until, default=now + SWEEP_INTERVAL) - now)
        )[0]
        changed = set()
        deadline = time.monotonic() + LONGEST_QUIET_WAIT
        changing = [watcher for watcher in watchers if watcher in ready]
        while changing and time.monotonic() < deadline:
            for watcher in changing:
                watcher.drain()
            changed.update(changing)
            changing = select.select(watchers, [], [], QUIET_TIME)[0]
        # The changed config may be our own edit, so it must not reset a failed domain's backoff.
        if self._config_watcher in changed:
            self._next_sweep = 0
        return self._watcher in changed

    def _retries(self) -> dict[str, float]:
        return {
            key: at for key, at in self._reconciler.retries().items() if key not in self._scheduler
        }

    def _run_once(self, files_changed: bool) -> None:
        self._find_work(files_changed)
        if self._stopping:
            return
        self._scheduler.advance()
        if self._scheduler.is_idle():
            self._finish_sweep()

    def _find_work(self, files_changed: bool) -> None:
        due = self._queue.take()
        has_expired = self._expiry.has_expired()
        files_changed |= has_expired
        connected = self._connections.connect(may_start=has_expired)
        now = time.monotonic()
        sweep = (
            files_changed or connected or (now >= self._next_sweep and self._scheduler.is_idle())
        )
        # Guests without a weight take part in steering only while a neighbour has one.
        if (steered_ids := self._governor.steered_ids) != self._steered_ids:
            self._steered_ids, sweep = steered_ids, True
            self._reconciler.reset_retries()
        if self._connections.drivers():
            due |= {key for key, at in self._retries().items() if at <= now}
        if self._stopping or not (sweep or due):
            return
        if sweep:
            self._next_sweep = now + SWEEP_INTERVAL
            self._watch_files()
            self._expiry.set()
        paused = pause.current(self._paths) is not None
        fingerprint = store.fingerprint(self._paths)
        policies = store.load(self._paths, fingerprint)
        is_new = (fingerprint, policies.generation) != self._loaded
        if sweep or is_new:
            self._config_watcher.watch(self._connections.config_folders(policies.host))
        if is_new and not paused:
            self._connections.connect(may_start=True)
        if is_new or files_changed or connected:
            self._reconciler.reset_retries()
        if sweep or is_new or domain_files.HOST in due:
            self._repair_host(policies)
        self._schedule_domains(policies, None if sweep or is_new else due)
        self._to_tidy = policies
        if is_new:
            self._loaded = fingerprint, policies.generation
            self._to_log = policies, paused

    def _finish_sweep(self) -> None:
        for driver in self._connections.drivers():
            try:
                if self._to_tidy:
                    driver.tidy(self._to_tidy, self._paths)
            except (Error, OSError) as error:
                log.emit("failed", cause(error), log.ERROR)
        if self._to_log:
            _log_loaded(*self._to_log)
        self._to_tidy = self._to_log = None

    def _watch_files(self) -> None:
        if disk_full_fallback.in_use(self._paths):
            with suppress(Error, OSError):
                disk_full_fallback.move_back(self._paths)
            # Even a failed write is an event, which would start the next sweep at once.
            self._watcher.drain()
        for folder in self._state_folders:
            # On a full filesystem, the next sweep tries again.
            with suppress(OSError):
                os.makedirs(folder, exist_ok=True)
        existing = list(filter(os.path.isdir, self._state_folders))
        self._watcher.watch(store.watched_folders(self._paths) + existing)

    def _repair_host(self, policies: store.PolicySet) -> None:
        self._governor.groups = list(policies.compiled["groups"])
        self._governor.allows_steering = disk_controllers.allows_steering(policies.host)
        try:
            # During a pause, only set up again what a reboot has removed.
            if not (pause.current(self._paths) and domain_files.HOST in Ledger(self._paths).claims):
                host_wide.apply(policies, self._paths)
            self._host_failure = None
        except (Error, OSError) as error:
            if cause(error) != self._host_failure:
                log.emit("failed", cause(error), log.ERROR)
            self._host_failure = cause(error)

    def _schedule_domains(self, policies: store.PolicySet, only: set[str] | None) -> None:
        """Queue the domains whose keys are in `only`, or all domains if it is None."""
        known: list[Domain] = []
        is_complete = not self._connections.awaits_libvirt()
        for driver in self._connections.drivers():
            try:
                domains = driver.domains(policies.host)
                known += domains
                for domain in domains:
                    if only is None or domain.key in only:
                        work = partial(self._reconciler.reconcile, domain, policies)
                        self._scheduler.add(domain.key, self._rank(domain), work)
            except (Error, OSError) as error:
                log.emit("failed", cause(error), log.ERROR)
                self._reconciler.reset_retries()
                is_complete = False
        if is_complete:
            for group in group_override.with_ended(self._paths):
                overrides = group_override.GroupOverrides(group, known, policies, self._paths)
                work = partial(_remove_ended, overrides)
                key = group_override.LOCK_PREFIX + group
                self._scheduler.add(key, domain_scheduler.OVERRIDE_ENDED, work)
            self._reconciler.keep_only({domain.key for domain in known})
            with suppress(OSError):
                override_expiry.forget_others(self._paths, {domain.name for domain in known})

    def _rank(self, domain: Domain) -> int:
        if records.needs_removal(self._paths, domain.name):
            return domain_scheduler.OVERRIDE_ENDED
        with suppress(Error), domain.access():
            if domain.is_running():
                return domain_scheduler.RUNNING
        return domain_scheduler.SHUT_OFF


def _record_history(paths: Paths, stop: threading.Event) -> None:
    """The import is slow, so it comes after the guests that wait for the service."""
    from vm_iopolicy.history.recorder import Recorder

    Recorder(paths).run(stop)


def _remove_ended(overrides: group_override.GroupOverrides) -> None:
    try:
        overrides.remove_ended()
    except (Error, OSError) as error:
        log.emit("failed", cause(error), log.ERROR)


def _log_loaded(policies: store.PolicySet, paused: bool) -> None:
    for problem in policies.problems:
        kept = "\nits last valid version stays in use" if problem.last_valid_in_use else ""
        log.emit("invalid", f"{problem}{kept}", log.ERROR)
    remedy = "resume" if paused else "apply"
    waiting = f"; edited files wait for: vm-iopolicy {remedy}" if policies.waiting else ""
    log.emit("loaded", f"policy loaded{waiting}")
