"""Finds the starts in which a disk that we have edited does not come up.

xl runs no script for a start that fails, and it reports success when QEMU cannot open a qdisk.
So each new domain is followed in xenstore until all of its disks are served.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from vm_iopolicy.hypervisors import failed_starts
from vm_iopolicy.hypervisors.xen import enforce
from vm_iopolicy.hypervisors.xen.dom0 import identity
from vm_iopolicy.hypervisors.xen.dom0.xenstore import Store
from vm_iopolicy.hypervisors.xen.xl import config_files, undo_comment
from vm_iopolicy.policy import store as policy_store
from vm_iopolicy.state import domain_files
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths

# In seconds. xl itself waits this long for QEMU, and less for a script.
START_TIMEOUT = 60.0
# A script of ours may have refused the start this long before we hear of the domain.
LAG = 2.0
# By kind of backend: a key in xenstore, and its values once the disk is served.
SERVED = {"vbd": ("hotplug-status", ("connected",)), "qdisk": ("state", ("2", "3", "4"))}


@dataclass
class _Start:
    name: str
    began: float  # By the wall clock.
    deadline: float  # By the monotonic clock.
    served: set[str] = field(default_factory=set)  # By vdev.
    is_reported: bool = False


class StartMonitor:
    def __init__(self, store: Store, paths: Paths) -> None:
        """Domains that are already running are not followed."""
        self._store = store
        self._paths = paths
        self._known = self._domids()
        self._starts: dict[int, _Start] = {}

    def has_starts(self) -> bool:
        return bool(self._starts)

    def find_new(self) -> None:
        present = self._domids()
        for domid in present - self._known:
            domain = identity.identify(self._store, domid)
            # A migrating guest does not start from a config of this host.
            if domain and not domain.in_transit:
                began = time.time() - LAG
                self._starts[domid] = _Start(domain.name, began, time.monotonic() + START_TIMEOUT)
        self._known = present

    def check(self) -> None:
        for domid, start in list(self._starts.items()):
            if self._is_over(domid, start):
                del self._starts[domid]

    def _is_over(self, domid: int, start: _Start) -> bool:
        disks = dict(self._disks(domid))
        start.served.update(vdev for vdev, is_served in disks.items() if is_served)
        if disks and start.served.issuperset(disks):
            domain_files.clear_failed_start(self._paths, enforce.key_of(start.name))
            return True
        exists = identity.identify(self._store, domid) is not None
        if not start.is_reported and (not exists or time.monotonic() >= start.deadline):
            start.is_reported = self._report(start, exists)
            return not (exists and start.is_reported)
        return not exists

    def _domids(self) -> set[int]:
        return {int(name) for name in self._store.entries("/local/domain") if name.isdigit()}

    def _disks(self, domid: int) -> Iterator[tuple[str, bool]]:
        """Yield each vdev that has a target, and whether its backend serves it."""
        read = self._store.read
        for kind, (key, served_values) in SERVED.items():
            for devid in self._store.entries(f"backend/{kind}/{domid}"):
                node = f"backend/{kind}/{domid}/{devid}"
                if read(f"{node}/params") and (vdev := read(f"{node}/dev")):
                    yield vdev, read(f"{node}/{key}") in served_values

    def _report(self, start: _Start, exists: bool) -> bool:
        """Report the start if we have edited a disk that has not come up. Return whether so."""
        edits = "; ".join(self._edits(start))
        if edits:
            what = "the guest runs without a disk" if exists else "the start failed"
            what += f" after these edits of ours: {edits}"
            key = enforce.key_of(start.name)
            failed_starts.report(self._paths, start.name, key, start.began, what)
        return bool(edits)

    def _edits(self, start: _Start) -> Iterator[str]:
        host = policy_store.load(self._paths).host
        for config in config_files.scan(config_files.folders_of(host)).configs:
            if config.name != start.name:
                continue
            with suppress(Refused):
                recorded = undo_comment.read(config).fields
                for disk in (spec for spec in config.disks if spec.vdev not in start.served):
                    for name, entry in recorded.get(disk.vdev, {}).items():
                        if getattr(disk, name) == entry.written:
                            yield f"{disk.vdev} in {config.origin}: {name} {entry.describe()}"
