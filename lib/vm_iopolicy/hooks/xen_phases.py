"""What the scripts do for a domain that has a policy."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from typing import TYPE_CHECKING

from vm_iopolicy.engine import findings
from vm_iopolicy.engine.findings import UNENFORCEABLE, Finding
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.hooks import xen_script
from vm_iopolicy.hooks.guard import binding, report_failure
from vm_iopolicy.host import commands, kernel, log
from vm_iopolicy.hypervisors.xen import enforce, guest_devices, hotplug
from vm_iopolicy.hypervisors.xen.dom0 import observe
from vm_iopolicy.hypervisors.xen.dom0.identity import Identity
from vm_iopolicy.hypervisors.xen.dom0.xenstore import Store
from vm_iopolicy.hypervisors.xen.requirements import Requirements
from vm_iopolicy.state import domain_state, overflow, pause
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.hooks.guard import Guard
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.store import PolicySet

STOCK_BLOCK = "/etc/xen/scripts/block"
NO_SERVICE = "vm-iopolicy.service is not running, and only it adopts new blkback threads"
IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


class _StockFailed(Exception):
    """It has told xenstore why."""


def remove(store: Store, paths: Paths, who: Identity | None, node: str) -> None:
    from vm_iopolicy.policy import store as policy_store

    with (
        contextlib.suppress(hotplug.Passed),
        hotplug.after(time.monotonic() + hotplug.OURS),
    ):
        if who and observe.has_online_device(store, who.domid):
            policies = policy_store.load(paths)
            policy = enforce.policy_of(who, policies, paths)
            enforce.apply(store, who, policy, policies.host, paths, leaving=node)
        elif who:
            enforce.release(who, paths)
        enforce.release_vanished(store, paths)


def vet(demands: Requirements) -> None:
    """Raises Refused if the guest must not start."""
    if pause.current(demands.paths):
        return
    demands.check()
    promises = [want for want in demands.wants() if isinstance(want.knob, qos_targets.Reservation)]
    # With a disk connected it is a hot-plug, and the guest has started.
    if promises and not any(disk.connected for disk in demands.machine.disks):
        qos_targets.refuse_overbooking(Ledger(demands.paths).holdings, promises)
    if not demands.is_strict:
        return
    expected = [setting.expectation() for setting in demands.settings]
    if demands.needs_threads() and not qos_targets.is_governed():
        expected.append(Finding("the policy of its threads", "", UNENFORCEABLE, NO_SERVICE))
    findings.refuse_unless_met(
        binding(expected, demands.policy, demands.paths, demands.machine.name),
        "vm-iopolicy apply updates a config, and render prints one",
    )


def forget_incident(paths: Paths, key: str) -> None:
    """An older one only: another of this start's scripts may just have refused it."""
    with contextlib.suppress(OSError):
        noted = os.path.getmtime(overflow.locate(paths.record(domain_state.INCIDENTS, key)))
        if time.time() - noted > hotplug.STOCK:
            domain_state.clear_incident(paths, key)


class Call:
    def __init__(
        self,
        store: Store,
        paths: Paths,
        policies: PolicySet,
        who: Identity,
        node: str,
        guard: Guard,
        began: float,
    ) -> None:
        self.store = store
        self.paths = paths
        self.policies = policies
        self.who = who
        self.node = node
        self.guard = guard
        self.began = began
        self.policy: Policy | None = None
        self.attached = False

    def run(self, kind: str) -> int:
        key = enforce.key_of(self.who.name)
        try:
            self.policy = self._resolve(key, kind)
            if not self.policy:
                return 0
            # A block device is set up before the guest can have it. A loop device has to exist.
            if kind == "block" and guest_devices.is_file(
                self.store.read(f"{self.node}/params") or ""
            ):
                with hotplug.after(self.began + hotplug.OURS):
                    self._vet(self._foresee())
                self._attach()
            limit = hotplug.STOCK if self.attached else hotplug.OURS
            with hotplug.after(self.began + limit):
                host = self.policies.host
                enforce.apply(self.store, self.who, self.policy, host, self.paths, self._vet)
        except _StockFailed:
            return 1
        except (Exception, hotplug.Passed) as error:
            message = report_failure(self.paths, self.who.name, key, kind, error, self.guard.raised)
            if self.guard.raised:
                xen_script.fail(self.store, self.node, f"{self.who.name}: {message}")
                # The stub runs the stock script first when it expects the service's answer.
                if self.attached or self.store.read(f"{self.node}/physical-device"):
                    self._detach()
            return int(self.guard.raised)
        forget_incident(self.paths, key)
        return 0

    def _resolve(self, key: str, kind: str) -> Policy | None:
        who, paused = self.who, pause.current(self.paths) is not None
        try:
            return self.guard.resolve(
                lambda: enforce.policy_of(who, self.policies, self.paths), True, paused
            )
        except Refused as error:
            # At a hot-plug the guest may hold more than can be salvaged.
            if not paused or observe.has_connected_device(self.store, who.domid):
                raise
            report_failure(self.paths, who.name, key, kind, error, refused=False)
            return self.policies.resolve_best_effort(who.name, who.uuid)

    def _foresee(self) -> Requirements:
        seen = observe.observe(self.store, self.who)
        return Requirements(seen, self.policy, self.policies.host, self.paths, False)

    def _vet(self, demands: Requirements) -> None:
        vet(demands)
        if demands.needs_threads() and not qos_targets.is_governed():
            print(f"vm-iopolicy: {self.who.name}: warning: {NO_SERVICE}", file=sys.stderr)
            log.emit(UNENFORCEABLE, NO_SERVICE, log.WARNING, self.who.name)

    def _attach(self) -> None:
        """No lock of ours is held here: the stock script waits for its own without a deadline."""
        stock = kernel.path(STOCK_BLOCK)
        child = os.posix_spawn(
            stock, [stock, "add"], os.environ, setpgroup=0, setsigdef=IGNORED_BY_PYTHON
        )
        self.attached = True
        self.guard.say("S")
        try:
            with hotplug.after(self.began + hotplug.STOCK):
                status = os.waitpid(child, 0)[1]
        except hotplug.Passed:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child, signal.SIGKILL)
            self.guard.raise_if(True)
            raise
        if status:
            self.guard.raise_if(True)
            raise _StockFailed

    def _detach(self) -> None:
        """xl runs no `remove` after a failed hot-plug, and the guest may have the disk already."""
        loop = self.store.read(f"{self.node}/node")
        if loop:
            # First, or a later `remove` would detach whoever has that loop device by then.
            self.store.remove(f"{self.node}/node")
            commands.run("losetup", "--detach", loop, timeout=3)
        self.store.write(f"{self.node}/online", "0")
        self.store.write(f"{self.node}/state", observe.CLOSING)
