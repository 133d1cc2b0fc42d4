"""The service does a starting guest's work while the stock scripts run, and tells ours so.

That spares them a start of Python, which in a migration is downtime. It is only a short cut: a
script that does not find READY in its device's folder does the work itself, and reports failures.
"""

from __future__ import annotations

from vm_iopolicy.hypervisors.xen import hotplug
from vm_iopolicy.hypervisors.xen.dom0 import observe
from vm_iopolicy.hypervisors.xen.dom0.xenstore import Store
from vm_iopolicy.hypervisors.xen.guest_devices import LOOP, Machine

KEY = "iopolicy"
WORKING, READY = "working", "ready"


def announce(store: Store, domid: int) -> dict[str, bool]:
    """The folders of the devices that wait for us, and whether the stock script has served each.

    Not a hot-plugged one's: its script has to refuse before the stock one hands it to the guest.
    """
    states = {node: store.read(f"{node}/state") for node in observe.nodes(store, domid)}
    is_starting = observe.CONNECTED not in states.values()
    waiting = {}
    for node, state in states.items():
        is_disk = node.startswith("backend/vbd/")
        if not (is_disk or node.startswith("backend/vif/")):
            continue
        said = store.read(f"{node}/{KEY}")
        if not said and is_starting and state in observe.WAITING:
            if is_disk and hotplug.target_problem(store, node):
                continue
            said = WORKING if store.write_into(node, KEY, WORKING) else None
        if said == WORKING and store.read(f"{node}/hotplug-status") not in observe.FAILED:
            waiting[node] = is_disk and bool(store.read(f"{node}/physical-device"))
    return waiting


def confirm(store: Store, waiting: dict[str, bool], settled: Machine, strict: bool) -> list[str]:
    """Returns those that still lack their device, or their network device's final name.

    A file's script need not wait for the loop device's settings: they follow while xl goes on.
    """
    known = (d for d in settled.disks if d.device or (d.backing == LOOP and not strict))
    whole = {f"backend/vbd/{settled.domid}/{disk.devid}" for disk in known}
    if strict:
        # Any other disk can be a reason to refuse, and xl lists them all before it runs a script.
        whole = set(filter(waiting.get, whole))
    whole |= {f"backend/vif/{settled.domid}/{n.devid}" for n in settled.nics if n.devices}
    for node in whole.intersection(waiting):
        store.write_into(node, KEY, READY)
    return [node for node in waiting if node not in whole]


def hand_back(store: Store, waiting: dict[str, bool]) -> None:
    for node in waiting:
        store.write_into(node, KEY, "declined")
