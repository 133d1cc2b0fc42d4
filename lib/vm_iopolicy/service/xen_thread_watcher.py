"""Follows xenstore, and adopts each new blkback thread and QEMU.

Until then they run unlimited, so this has a thread of its own and waits behind no sweep.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from vm_iopolicy.actions import admit
from vm_iopolicy.engine.transaction import Change
from vm_iopolicy.host import log
from vm_iopolicy.hypervisors.xen import enforce, hotplug, start_handover
from vm_iopolicy.hypervisors.xen.dom0 import identity, observe, xenstore
from vm_iopolicy.hypervisors.xen.requirements import Requirements
from vm_iopolicy.hypervisors.xen.start_check import XenStart
from vm_iopolicy.policy import store as policy_store
from vm_iopolicy.service import failures
from vm_iopolicy.util.errors import Refused, Unreachable
from vm_iopolicy.util.paths import Paths

WATCHED = ("backend", "device-model", "@releaseDomain")
# blkback starts a disk's threads one by one, after it has said that the disk is connected and has
# flushed it. These are the pauses between looks: all of them while a disk has no thread at all.
PAUSES = (0.01, 0.02, 0.05, 0.1, 0.2, *[0.5] * 10, *[2.0] * 25)
# Counts of looks past the pauses: for a single look, and for the one that finds the later rings.
ONCE, LAST = len(PAUSES), len(PAUSES) + 1
SECOND_LOOK = 1.0
POLL = 0.01
RECONNECT = 5.0


class Adopter:
    def __init__(self, paths: Paths, on_start: Callable[[str], None]) -> None:
        """`on_start` is told the key of each domain that has been taken in hand."""
        self._paths = paths
        self._on_start = on_start
        self._due: dict[int, tuple[float, int]] = {}  # By domid: when, and after how many looks.
        self._regime: object = None
        self._said: dict[int, str] = {}
        self._unconfirmed: dict[int, Requirements] = {}  # As last applied.
        self._working = threading.Lock()
        threading.Thread(target=self._run, daemon=True).start()

    def stop(self) -> None:
        """Waits for a transaction that is under way, and lets no other begin."""
        self._working.acquire(timeout=30)

    def _run(self) -> None:
        while True:
            try:
                with xenstore.connect() as store:
                    for path in WATCHED:
                        store.watch(path)
                    self._regime = None
                    while True:
                        self._round(store)
            except Exception as error:
                self._complain(0, None, error)
                time.sleep(RECONNECT)

    def _round(self, store: xenstore.Store) -> None:
        if self._due:
            time.sleep(POLL)
        changed = store.changes(wait=not self._due)
        for domid in {domid for path in set(changed) if (domid := _stirred(store, path))}:
            self._due[domid] = 0, 0
        now = time.monotonic()
        ripe = [domid for domid, (when, _) in self._due.items() if when <= now]
        if not (ripe or "@releaseDomain" in changed):
            return
        with self._working:
            for domid in ripe:
                self._look(store, domid)
            enforce.release_vanished(store, self._paths)
        if "@releaseDomain" in changed:
            for kept in (self._unconfirmed, self._said):
                for domid in [each for each in kept if each and not identity.identify(store, each)]:
                    del kept[domid]
        if (regime := enforce.regime(self._paths)) != self._regime:
            self._regime = regime
            for who in identity.everyone(store):
                if who.domid not in ripe:
                    self._due.setdefault(who.domid, (0, ONCE))

    def _look(self, store: xenstore.Store, domid: int) -> None:
        looks = self._due.pop(domid)[1]
        who = identity.identify(store, domid)
        if not who:
            self._said.pop(domid, None)
            self._unconfirmed.pop(domid, None)
            return
        waiting = start_handover.announce(store, domid)
        demands = self._unconfirmed.pop(domid, None)
        changes: list[Change] = []
        # While a script works on a device, doing it all again would take the CPU from it.
        if not (waiting and demands and demands.machine == observe.observe(store, who)):
            changes, demands = self._settle(store, who)
        left = self._confirm(store, waiting, demands)
        if demands and left:
            self._unconfirmed[domid] = demands
        machine = demands.machine if demands else observe.observe(store, who)
        if machine.awaits_threads() or _has_nic(left):
            self._look_again(domid, looks)
        elif looks < ONCE and _is_under_way(store, domid):
            self._due[domid] = time.monotonic() + SECOND_LOOK, LAST
        elif looks == LAST or (changes and looks == ONCE):
            self._on_start(enforce.key_of(who.name))

    def _settle(self, store: xenstore.Store, who: identity.Identity) -> enforce.Settled:
        try:
            return enforce.follow(store, who, policy_store.load(self._paths), self._paths)
        except Unreachable:
            raise
        except Exception as error:
            self._complain(who.domid, who.name, error)
            return enforce.Settled([])

    def _look_again(self, domid: int, looks: int) -> None:
        if looks < ONCE:
            self._due[domid] = time.monotonic() + PAUSES[looks], looks + 1

    def _confirm(
        self, store: xenstore.Store, waiting: dict[str, bool], demands: Requirements | None
    ) -> list[str]:
        if waiting and demands and admit.would_admit(XenStart(demands), self._paths):
            # A script of this same start may just have refused the guest.
            key = enforce.key_of(demands.machine.name)
            admit.clear_incident(self._paths, key, keep_recent=hotplug.STOCK_TIMEOUT)
            with suppress(Refused):
                return start_handover.confirm(store, waiting, demands.machine, demands.is_strict)
        start_handover.hand_back(store, waiting)
        return []

    def _complain(self, domid: int, name: str | None, error: Exception) -> None:
        message = failures.describe(error)
        if self._said.get(domid) != message:
            log.emit("failed", message, log.ERROR, name)
        self._said[domid] = message


def _has_nic(nodes: list[str]) -> bool:
    """xenstore does not tell when one gets its name or joins its switch."""
    return any("/vif/" in node for node in nodes)


def _is_under_way(store: xenstore.Store, domid: int) -> bool:
    states = (store.read(f"{node}/state") for node in observe.nodes(store, domid))
    return any(state not in observe.WAITING for state in states)


def _stirred(store: xenstore.Store, path: str) -> int | None:
    """The domain for which this change means work.

    While its scripts run, a domain's nodes change often, and that time is downtime in a migration.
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
        stirs = value is None
    elif value in (observe.CONNECTED, observe.CLOSING, observe.CLOSED, *observe.FAILED):
        stirs = True
    elif (parts[0], key, value) == ("vif", "state", observe.WAITING[0]):
        stirs = False  # It has no network device yet.
    elif (
        key == "physical-device"
        and store.read(f"{node}/{start_handover.KEY}") == start_handover.READY
    ):
        stirs = store.read(f"{node}/node") is not None  # A new loop device.
    else:
        expected = (None, start_handover.WORKING) if key == "state" else (start_handover.WORKING,)
        stirs = parts[0] != "qdisk" and store.read(f"{node}/{start_handover.KEY}") in expected
    return int(parts[1]) if stirs else None
