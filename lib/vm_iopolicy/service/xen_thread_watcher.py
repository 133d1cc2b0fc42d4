"""Watches xenstore, and gives each new blkback thread and QEMU the policy of its guest.

This is called adopting them. Until it is done they run without limits, so this work has a thread of
its own and never waits for a sweep. The same thread drains the queues of guests that have stopped,
which is just as urgent.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from vm_iopolicy.actions import admit
from vm_iopolicy.engine.transaction import Change
from vm_iopolicy.host import log
from vm_iopolicy.hypervisors.xen import enforce, hotplug_protocol, start_handover
from vm_iopolicy.hypervisors.xen.dom0 import drain, identity, observe, xenstore
from vm_iopolicy.hypervisors.xen.requirements import Requirements
from vm_iopolicy.hypervisors.xen.start_check import XenStart
from vm_iopolicy.policy import store as policy_store
from vm_iopolicy.service import error_text
from vm_iopolicy.util.errors import Error, Refused, Unreachable
from vm_iopolicy.util.paths import Paths

WATCHED = ("backend", "device-model", "@releaseDomain")
# blkback first reports that a disk is connected, then flushes it, and only then starts its threads,
# one by one. While a disk has no thread, its domain is checked again after each of these delays.
DELAYS = (0.01, 0.02, 0.05, 0.1, 0.2, *[0.5] * 10, *[2.0] * 25)
# Two special values for the number of checks so far. A single check is not repeated. The final
# check comes after FINAL_CHECK_DELAY, and finds the threads of a disk's further rings.
SINGLE_CHECK, FINAL_CHECK = len(DELAYS), len(DELAYS) + 1
FINAL_CHECK_DELAY = 1.0
POLL_INTERVAL = 0.01
RECONNECT_INTERVAL = 5.0


class ThreadWatcher:
    def __init__(self, paths: Paths, on_start: Callable[[str], None]) -> None:
        """`on_start` is called with the key of each domain whose threads have been adopted."""
        self._paths = paths
        self._on_start = on_start
        # By domid: the time of the next check, and the number of checks so far.
        self._due: dict[int, tuple[float, int]] = {}
        self._host_state: object = None
        self._last_errors: dict[int, str] = {}
        self._last_applied: dict[int, Requirements] = {}  # While scripts wait for a confirmation.
        self._working = threading.Lock()
        threading.Thread(target=self._run, daemon=True).start()

    def stop(self) -> None:
        """Wait for a transaction that is under way, and let no other begin."""
        self._working.acquire(timeout=30)

    def _run(self) -> None:
        while True:
            try:
                with xenstore.connect() as store:
                    for path in WATCHED:
                        store.watch(path)
                    self._host_state = None
                    while True:
                        self._run_once(store)
            except Exception as error:
                self._log_once(0, None, error)
                time.sleep(RECONNECT_INTERVAL)

    def _run_once(self, store: xenstore.Store) -> None:
        if self._due:
            time.sleep(POLL_INTERVAL)
        changed = set(store.changes(wait=not self._due))
        self._drain(store, changed)
        for domid in {domid for path in changed if (domid := _affected_domid(store, path))}:
            self._due[domid] = 0, 0
        now = time.monotonic()
        due_now = [domid for domid, (when, _) in self._due.items() if when <= now]
        if not (due_now or "@releaseDomain" in changed):
            return
        with self._working:
            for domid in due_now:
                self._check_domain(store, domid)
            enforce.release_vanished(store, self._paths)
        if "@releaseDomain" in changed:
            for kept in (self._last_applied, self._last_errors):
                for domid in [key for key in kept if key and not identity.identify(store, key)]:
                    del kept[domid]
        if (host_state := enforce.host_wide_state(self._paths)) != self._host_state:
            self._host_state = host_state
            for domain in identity.running_domains(store):
                if domain.domid not in due_now:
                    self._due.setdefault(domain.domid, (0, SINGLE_CHECK))

    def _drain(self, store: xenstore.Store, changed: set[str]) -> None:
        try:
            with self._working:
                if domids := drain.domains_losing_disks(store, changed):
                    drain.drain(domids, self._paths)
                if "@releaseDomain" in changed and (domids := drain.shut_down_domains()):
                    drain.drain(domids, self._paths)
        except (Error, OSError) as error:
            self._log_once(0, None, error)

    def _check_domain(self, store: xenstore.Store, domid: int) -> None:
        checks = self._due.pop(domid)[1]
        domain = identity.identify(store, domid)
        if not domain:
            self._last_errors.pop(domid, None)
            self._last_applied.pop(domid, None)
            return
        waiting = start_handover.announce(store, domid)
        requirements = self._last_applied.pop(domid, None)
        changes: list[Change] = []
        # While a script works on a device, applying the same policy again would slow it down.
        if not (
            waiting and requirements and requirements.machine == observe.observe(store, domain)
        ):
            changes, requirements = self._apply(store, domain)
        unconfirmed = self._confirm(store, waiting, requirements)
        if requirements and unconfirmed:
            self._last_applied[domid] = requirements
        machine = requirements.machine if requirements else observe.observe(store, domain)
        if machine.awaits_threads() or _has_nic(unconfirmed):
            self._check_again(domid, checks)
        elif checks < SINGLE_CHECK and _has_begun_connecting(store, domid):
            self._due[domid] = time.monotonic() + FINAL_CHECK_DELAY, FINAL_CHECK
        elif checks == FINAL_CHECK or (changes and checks == SINGLE_CHECK):
            self._on_start(enforce.key_of(domain.name))

    def _apply(self, store: xenstore.Store, domain: identity.Identity) -> enforce.Applied:
        try:
            return enforce.apply_own_policy(
                store, domain, policy_store.load(self._paths), self._paths
            )
        except Unreachable:
            raise
        except Exception as error:
            self._log_once(domain.domid, domain.name, error)
            return enforce.Applied([])

    def _check_again(self, domid: int, checks: int) -> None:
        if checks < SINGLE_CHECK:
            self._due[domid] = time.monotonic() + DELAYS[checks], checks + 1

    def _confirm(
        self, store: xenstore.Store, waiting: dict[str, bool], requirements: Requirements | None
    ) -> list[str]:
        """Tell the waiting scripts that their work is done. Return those that still wait."""
        if waiting and requirements and admit.would_admit(XenStart(requirements), self._paths):
            # A script of this same start may just have refused the guest.
            key = enforce.key_of(requirements.machine.name)
            admit.clear_incident(self._paths, key, keep_recent=hotplug_protocol.STOCK_TIMEOUT)
            with suppress(Refused):
                return start_handover.confirm(
                    store, waiting, requirements.machine, requirements.is_strict
                )
        start_handover.hand_back(store, waiting)
        return []

    def _log_once(self, domid: int, name: str | None, error: Exception) -> None:
        message = error_text.describe(error)
        if self._last_errors.get(domid) != message:
            log.emit("failed", message, log.ERROR, name)
        self._last_errors[domid] = message


def _has_nic(nodes: list[str]) -> bool:
    """xenstore has no event for when an interface gets its name or joins its switch."""
    return any("/vif/" in node for node in nodes)


def _has_begun_connecting(store: xenstore.Store, domid: int) -> bool:
    states = (store.read(f"{node}/state") for node in observe.nodes(store, domid))
    return any(state not in observe.WAITING for state in states)


def _affected_domid(store: xenstore.Store, path: str) -> int | None:
    """Return the id of the domain that has to be checked because this path has changed.

    While its scripts run, a domain's nodes change often. Most of those changes are ignored,
    because in a migration that time is downtime.
    """
    top, *parts = path.split("/")
    if top == "device-model":
        ready = parts[1:] == ["state"] and store.read(path) == "running"
        return int(parts[0]) if ready and parts[0].isdigit() else None
    if top != "backend" or len(parts) < 3 or not parts[1].isdigit():
        return None
    if parts[0] not in ("vbd", "qdisk", "vif"):
        return None
    key, node = "/".join(parts[3:]), "/".join([top, *parts[:3]])
    if key not in ("", "state", "physical-device", "hotplug-status"):
        return None
    value = store.read(path)
    if key == "":
        matters = value is None
    elif value in (observe.CONNECTED, observe.CLOSING, observe.CLOSED, *observe.FAILED):
        matters = True
    elif (parts[0], key, value) == ("vif", "state", observe.WAITING[0]):
        matters = False  # It has no network device yet.
    elif (
        key == "physical-device"
        and store.read(f"{node}/{start_handover.KEY}") == start_handover.READY
    ):
        matters = store.read(f"{node}/node") is not None  # A new loop device.
    else:
        expected = (None, start_handover.WORKING) if key == "state" else (start_handover.WORKING,)
        matters = parts[0] != "qdisk" and store.read(f"{node}/{start_handover.KEY}") in expected
    return int(parts[1]) if matters else None
