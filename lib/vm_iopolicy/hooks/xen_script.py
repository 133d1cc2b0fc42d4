"""The entry point of Xen's hotplug scripts. It decides cheaply whether a call concerns us.

Most domains of a host may have no policy, and in a migration a script's time is downtime. So this
module imports very little.
"""

from __future__ import annotations

import os

from vm_iopolicy.hooks.early_checks import may_hold_resources
from vm_iopolicy.hooks.guard import Guard
from vm_iopolicy.hypervisors.xen import hotplug_protocol
from vm_iopolicy.hypervisors.xen.dom0 import identity, xenstore
from vm_iopolicy.util.paths import Paths

ADDING, REMOVING = ("add", "online"), ("remove", "offline")


def main(paths: Paths, kind: str, command: str) -> int:
    """`kind` is the kind of script: block or vif."""
    if command not in ADDING + REMOVING:
        return 0
    guard, began = Guard(), hotplug_protocol.script_start_time()
    try:
        with xenstore.connect() as store:
            return _run(store, paths, kind, command, guard, began)
    except Exception as error:
        return guard.crashed(error)


def _run(
    store: xenstore.Store, paths: Paths, kind: str, command: str, guard: Guard, began: float
) -> int:
    node = os.environ["XENBUS_PATH"].removeprefix("/local/domain/0/")
    # This is None for dom0 too, to which xl attaches a disk for pygrub.
    domain = identity.identify(store, int(node.split("/")[-2]))
    if command in REMOVING:
        if may_hold_resources(paths, domain.claim if domain else identity.CLAIM):
            from vm_iopolicy.hooks.xen_devices import remove_device

            remove_device(store, paths, domain, node)
        return 0
    if kind == "block":
        if problem := hotplug_protocol.target_problem(store, node):
            guard.arm()
            hotplug_protocol.report_error(store, node, problem)
            return 1
        guard.tell_stub("T")  # The target exists.
    if not domain:
        return 0
    if reason := guard.check_inhibit(paths, domain.name):
        message = f"{domain.name} can neither start nor get a device here: {reason}"
        hotplug_protocol.report_error(store, node, message)
        return 1

    from vm_iopolicy.policy import store as policy_store

    try:
        with hotplug_protocol.deadline(began + hotplug_protocol.OWN_TIMEOUT):
            policies = policy_store.load(paths)
    except hotplug_protocol.OutOfTime:
        policies = policy_store.last_loaded(paths)
    if not policies.concerns(domain.domain_id(policies.host)):
        return 0
    from vm_iopolicy.hooks.xen_devices import AddDevice

    return AddDevice(store, paths, policies, domain, node, kind, guard, began).run()
