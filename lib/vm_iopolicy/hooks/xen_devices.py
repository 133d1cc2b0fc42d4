"""Does the work of Xen's hotplug scripts for a domain that has, or had, a policy."""

from __future__ import annotations

import os
import signal
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from vm_iopolicy.actions.admit import Admission
from vm_iopolicy.engine.findings import UNENFORCEABLE
from vm_iopolicy.host import commands, kernel_files, log
from vm_iopolicy.hypervisors.xen import enforce, guest_devices, hotplug_protocol
from vm_iopolicy.hypervisors.xen.dom0 import observe
from vm_iopolicy.hypervisors.xen.dom0.identity import Identity
from vm_iopolicy.hypervisors.xen.dom0.xenstore import Store
from vm_iopolicy.hypervisors.xen.requirements import Requirements
from vm_iopolicy.hypervisors.xen.start_check import NO_SERVICE, XenStart, lacks_service
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.hooks.guard import Guard
    from vm_iopolicy.policy.store import PolicySet

IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


class _StockScriptFailed(Exception):
    """Xen's stock script has failed, and has written the cause to xenstore."""


def remove_device(store: Store, paths: Paths, domain: Identity | None, node: str) -> None:
    """Release what is held for the device, or for the whole domain if it has no other device."""
    from vm_iopolicy.policy import store as policy_store

    with (
        suppress(hotplug_protocol.OutOfTime),
        hotplug_protocol.deadline(time.monotonic() + hotplug_protocol.OWN_TIMEOUT),
    ):
        if domain and observe.has_online_device(store, domain.domid):
            policies = policy_store.load(paths)
            policy = enforce.policy_of(domain, policies, paths)
            enforce.apply(store, domain, policy, policies.host, paths, leaving=node)
        elif domain:
            enforce.release(domain, paths)
        enforce.release_vanished(store, paths)


class AddDevice:
    """One call of a script that adds a disk or an interface, at a start or as a hot-plug."""

    def __init__(
        self,
        store: Store,
        paths: Paths,
        policies: PolicySet,
        domain: Identity,
        node: str,
        kind: str,
        guard: Guard,
        began: float,
    ) -> None:
        key, domain_id = enforce.key_of(domain.name), domain.domain_id(policies.host)
        self._admission = Admission(paths, policies, guard, domain_id, key, kind)
        self._store = store
        self._domain = domain
        self._node = node
        self._is_disk = kind == "block"
        self._guard = guard
        self._began = began
        self._ran_stock_script = False

    def run(self) -> int:
        admission, store, domain = self._admission, self._store, self._domain
        host, paths = admission.policies.host, admission.paths
        try:
            # At a hot-plug, the running guest may have settings that its valid files lack.
            policy = admission.resolve(
                may_fall_back=lambda: not observe.has_connected_device(store, domain.domid)
            )
            if not policy:
                return 0
            # A block device is set up before the guest gets it. For an image file, the stock
            # script has to create the loop device first.
            if self._is_disk and guest_devices.is_file(self._read("params") or ""):
                with hotplug_protocol.deadline(self._began + hotplug_protocol.OWN_TIMEOUT):
                    machine = observe.observe(store, domain)
                    self._check(Requirements(machine, policy, host, paths))
                self._run_stock_script()
            timeout = (
                hotplug_protocol.STOCK_TIMEOUT
                if self._ran_stock_script
                else hotplug_protocol.OWN_TIMEOUT
            )
            with hotplug_protocol.deadline(self._began + timeout):
                enforce.apply(store, domain, policy, host, paths, self._check)
        except _StockScriptFailed:
            return 1
        except (Exception, hotplug_protocol.OutOfTime) as error:
            message = admission.report(error)
            if self._guard.is_armed:
                self._refuse(message)
            return int(self._guard.is_armed)
        # Another script of this same start may just have refused the guest.
        admission.succeeded(keep_recent=hotplug_protocol.STOCK_TIMEOUT)
        return 0

    def _read(self, key: str) -> str | None:
        return self._store.read(f"{self._node}/{key}")

    def _check(self, requirements: Requirements) -> None:
        self._admission.check(XenStart(requirements))
        if lacks_service(requirements):
            print(f"vm-iopolicy: {self._domain.name}: warning: {NO_SERVICE}", file=sys.stderr)
            log.emit(UNENFORCEABLE, NO_SERVICE, log.WARNING, self._domain.name)

    def _run_stock_script(self) -> None:
        """We must hold no lock here: the stock script waits for its own lock without a timeout."""
        stock = kernel_files.path(hotplug_protocol.STOCK_BLOCK_SCRIPT)
        child = os.posix_spawn(
            stock, [stock, "add"], os.environ, setpgroup=0, setsigdef=IGNORED_BY_PYTHON
        )
        self._ran_stock_script = True
        self._guard.tell_stub("S")  # The stub must not run the stock script again.
        try:
            with hotplug_protocol.deadline(self._began + hotplug_protocol.STOCK_TIMEOUT):
                status = os.waitpid(child, 0)[1]
        except hotplug_protocol.OutOfTime:
            with suppress(ProcessLookupError):
                os.killpg(child, signal.SIGKILL)
            self._guard.arm()
            raise
        if status:
            self._guard.arm()
            raise _StockScriptFailed

    def _refuse(self, message: str) -> None:
        hotplug_protocol.report_error(self._store, self._node, f"{self._domain.name}: {message}")
        # The stub runs the stock script first when it expects the service to do our work.
        if self._ran_stock_script or self._read("physical-device"):
            self._detach()

    def _detach(self) -> None:
        """xl runs no `remove` after a failed hot-plug, and the guest may have the disk already."""
        if loop := self._read("node"):
            # The key goes first. Otherwise a later `remove` would detach the loop device from
            # whichever guest has it by then.
            self._store.remove(f"{self._node}/node")
            commands.run("losetup", "--detach", loop, timeout=3)
        self._store.write(f"{self._node}/online", "0")
        self._store.write(f"{self._node}/state", observe.CLOSING)
