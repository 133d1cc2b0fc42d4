"""Lets through the requests that io.max is holding back for a Xen guest that has stopped.

io.max queues requests in dom0, where they can outlast their guest. That is dangerous in two ways:

- If blkback has requests in flight when a disk is removed, it writes to the disk's xenbus device
  after they have completed. Linux has freed that device by then, and the longer the requests take,
  the more likely it is that the memory has been reused. Nothing announces the removal beforehand,
  so draining only shortens that time.
- A guest that has migrated sends its unanswered requests again on the new host. A write that the
  old host still holds could then overwrite newer data on shared storage.
"""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack

from vm_iopolicy.engine import ledger
from vm_iopolicy.host import hung_storage
from vm_iopolicy.host.cgroup import adjustments, hierarchy
from vm_iopolicy.hypervisors.xen.dom0 import guest_cgroups
from vm_iopolicy.hypervisors.xen.dom0.xenstore import Store
from vm_iopolicy.hypervisors.xen.xl import toolstack
from vm_iopolicy.util.paths import Paths

# How many seconds the limits stay lifted. The kernel empties its queues at the next timer tick.
DURATION = 0.1


def domains_losing_disks(store: Store, changed: Iterable[str]) -> set[int]:
    """Return the domains for which these changed xenstore paths announce a disk's removal.

    Only dom0 can write a backend's `online`, so a guest cannot use this to escape its limits.
    """
    found = set()
    for path in changed:
        match path.split("/"):
            case ["backend", "vbd", domid, _, "online"] if store.read(path) == "0":
                found.add(int(domid))
    return found


def shut_down_domains() -> set[int]:
    """Return the throttled domains that have powered off, crashed or been suspended."""
    throttled = {domid for domid, cgroup in guest_cgroups.existing() if any(_limits(cgroup))}
    return throttled and throttled & toolstack.shut_down_domids()


def drain(domids: Collection[int], paths: Paths) -> None:
    """Lift every limit on these domains for a moment, including their groups' limits."""
    cgroups = [cgroup for domid, cgroup in guest_cgroups.existing() if domid in domids]
    if not cgroups:
        return
    # The lock keeps the governor and the hooks from seeing or changing the lifted limits.
    with ledger.lock(paths), ExitStack() as lifted:
        limits = {limit for cgroup in cgroups for limit in _limits(cgroup)}
        for file, device, line in limits:
            # The write could wait for ever on a hung disk, and the lock with it.
            if not hung_storage.is_hung(device):
                lifted.callback(adjustments.write, file, device, line)
                adjustments.write(file, device, adjustments.BLANK["io.max"])
        if limits:
            time.sleep(DURATION)


def _limits(cgroup: str) -> Iterator[tuple[str, str, str]]:
    """Yield the file, device and line of each limit that applies to a guest's cgroup."""
    levels = [*hierarchy.children(cgroup), cgroup]
    if (parent := os.path.dirname(cgroup)) != hierarchy.MACHINES:
        levels.append(parent)
    for level in levels:
        file = f"{hierarchy.TOP}{level}/io.max"
        yield from ((file, device, line) for device, line in adjustments.lines(file).items())
