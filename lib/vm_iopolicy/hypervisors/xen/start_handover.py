"""Lets the service do the work of our hotplug scripts while a guest starts.

The service works while Xen's stock scripts run, and tells our scripts through xenstore when it is
done. That saves each of them a start of Python, which in a migration is downtime. It is only a
shortcut: a script that does not find READY in its device's node does the work itself, and reports
any failure.
"""

from __future__ import annotations

from vm_iopolicy.hypervisors.xen import hotplug_protocol
from vm_iopolicy.hypervisors.xen.dom0 import observe
from vm_iopolicy.hypervisors.xen.dom0.xenstore import Store
from vm_iopolicy.hypervisors.xen.guest_devices import LOOP, GuestDevices

KEY = "iopolicy"
WORKING, READY = "working", "ready"


def announce(store: Store, domid: int) -> dict[str, bool]:
    """Tell the scripts of a starting domain that the service is doing their work.

    Return the nodes of the devices that wait for us, and for each whether the stock script has set
    up its disk. A hot-plugged device is left to its script, which has to be able to refuse it
    before the stock script gives it to the guest.
    """
    states = {node: store.read(f"{node}/state") for node in observe.nodes(store, domid)}
    is_starting = observe.CONNECTED not in states.values()
    waiting = {}
    for node, state in states.items():
        is_disk = node.startswith("backend/vbd/")
        if not (is_disk or node.startswith("backend/vif/")):
            continue
        answer = store.read(f"{node}/{KEY}")
        if not answer and is_starting and state in observe.WAITING:
            if is_disk and hotplug_protocol.target_problem(store, node):
                continue
            answer = WORKING if store.write_into(node, KEY, WORKING) else None
        if answer == WORKING and store.read(f"{node}/hotplug-status") not in observe.FAILED:
            waiting[node] = is_disk and bool(store.read(f"{node}/physical-device"))
    return waiting


def confirm(
    store: Store, waiting: dict[str, bool], machine: GuestDevices, strict: bool
) -> list[str]:
    """Tell the script of each device that is set up that it may continue.

    Return the nodes that still lack their block device, or their interface's final name. The script
    of an image file need not wait for the loop device's settings, which follow while xl goes on.
    """
    known = (disk for disk in machine.disks if disk.device or (disk.backing == LOOP and not strict))
    ready = {f"backend/vbd/{machine.domid}/{disk.devid}" for disk in known}
    if strict:
        # Any other disk can be a reason to refuse, and xl lists them all before it runs a script.
        ready = set(filter(waiting.get, ready))
    ready |= {f"backend/vif/{machine.domid}/{nic.devid}" for nic in machine.nics if nic.devices}
    for node in ready.intersection(waiting):
        store.write_into(node, KEY, READY)
    return [node for node in waiting if node not in ready]


def hand_back(store: Store, waiting: dict[str, bool]) -> None:
    """Tell the waiting scripts to do their work themselves."""
    for node in waiting:
        store.write_into(node, KEY, "declined")
