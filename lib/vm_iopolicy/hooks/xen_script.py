"""The way in for Xen's hotplug scripts: decides cheaply whether a call concerns us.

Most domains of a host may have no policy, and in a migration this time is downtime, so this module
imports next to nothing.
"""

from __future__ import annotations

import os
import sys

from vm_iopolicy.hooks.guard import Guard, has_business, inhibit_reason
from vm_iopolicy.hypervisors.xen import BLOCK_SCRIPT, hotplug
from vm_iopolicy.hypervisors.xen.dom0 import identity, xenstore
from vm_iopolicy.util.paths import Paths

ADDING, REMOVING = ("add", "online"), ("remove", "offline")
LONGEST_ERROR = 2000  # xenstore takes 2048 bytes.


def main(paths: Paths, kind: str, command: str) -> int:
    if command not in ADDING + REMOVING:
        return 0
    guard, began = Guard(), hotplug.start_of_script()
    try:
        with xenstore.connect() as store:
            return _run(store, paths, kind, command, guard, began)
    except Exception as error:
        print(f"vm-iopolicy: {type(error).__name__}: {error}", file=sys.stderr)
        return int(guard.raised)


def fail(store: xenstore.Store, node: str, message: str) -> None:
    """This is what xl shows."""
    text = f"vm-iopolicy: {message}".encode(errors="replace")[:LONGEST_ERROR]
    store.write(f"{node}/hotplug-error", text.decode(errors="ignore"))
    store.write(f"{node}/hotplug-status", "error")


def _run(
    store: xenstore.Store, paths: Paths, kind: str, command: str, guard: Guard, began: float
) -> int:
    node = os.environ["XENBUS_PATH"].removeprefix("/local/domain/0/")
    # None for dom0 too, to which xl attaches a disk for pygrub.
    who = identity.identify(store, int(node.split("/")[-2]))
    if command in REMOVING:
        if has_business(paths, who.claim if who else identity.CLAIM):
            from vm_iopolicy.hooks import xen_phases

            xen_phases.remove(store, paths, who, node)
        return 0
    if kind == "block":
        if fault := fault_of_target(store, node):
            guard.raise_if(True)
            fail(store, node, fault)
            return 1
        guard.say("T")
    if not who:
        return 0
    if why := inhibit_reason(paths, who.name, guard):
        fail(store, node, f"{who.name} can neither start nor get a device here: {why}")
        return 1

    from vm_iopolicy.policy import store as policy_store

    try:
        with hotplug.after(began + hotplug.OURS):
            policies = policy_store.load(paths)
    except hotplug.Passed:
        policies = policy_store.last_loaded(paths)
    if not policies.concerns(who.name, who.uuid):
        return 0
    from vm_iopolicy.hooks import xen_phases

    return xen_phases.Call(store, paths, policies, who, node, guard, began).run(kind)


def fault_of_target(store: xenstore.Store, node: str) -> str | None:
    """With a script named, xl skips this check, and the stock script gives no cause."""
    target = store.read(f"{node}/params") or ""
    try:
        mode = os.stat(target).st_mode & 0o170000
    except OSError as error:
        from vm_iopolicy.hypervisors import disk_targets

        return f"{disk_targets.shown(target)}: {error.strerror}"
    if mode in (0o060000, 0o100000):
        return None
    return f"{target} is neither a block device nor a file, which {BLOCK_SCRIPT} needs"
