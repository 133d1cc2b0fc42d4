"""Matches the entries of host.yaml to the datastores that are found on this host."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable

from vm_iopolicy.engine.guest import GuestDisk
from vm_iopolicy.host import datastores
from vm_iopolicy.host.block import disks
from vm_iopolicy.host.datastores import Datastore, Location
from vm_iopolicy.util.light_typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.setting_types import HostDatastore, HostSettings

# The id of a datastore that an entry names is this prefix and the entry's name.
NAMED = "datastore:"


class HostDatastores:
    """Finds datastores as host.yaml names and merges them. It does not notice later mounts."""

    def __init__(
        self,
        settings: HostSettings,
        steered_ids: Collection[str] = (),
        steered_paths: Collection[str] = (),
    ) -> None:
        """`steered_paths` are entries of `disks` that are steered even without `throttle`."""
        self._steered_ids = steered_ids
        self._entries = settings.get("datastores", {})
        self._matches = {
            (name, source): datastores.locate(source).datastores
            for name, entry in self._entries.items()
            for source in entry.get("match", ())
        }
        self._throttled_disks = {
            disk: entry
            for path, entry in settings.get("disks", {}).items()
            if entry.get("controller") == "throttle" or path in steered_paths
            for disk in _disks_of(os.path.join("/dev", path))
        }
        self._of_throttled = {d: datastores.of_device(d.name) for d in self._throttled_disks}

    def locate(self, source: str) -> Location:
        """Like `datastores.locate`. Whatever one entry matches has that entry's name and one id."""
        found = datastores.locate(source)
        return found._replace(datastores=datastores.merged(map(self._named, found.datastores)))

    def of_disk(self, disk: GuestDisk) -> list[Location]:
        """Return the location of each of `disk.layers()`, from the top down."""
        return [self.locate(each.source) if each.source else Location() for each in disk.layers()]

    def of_disks(self, guest_disks: Iterable[GuestDisk]) -> tuple[Datastore, ...]:
        """Return every datastore beneath these disks once. Removable media are left out."""
        locations = (at for disk in guest_disks if not disk.removable for at in self.of_disk(disk))
        return datastores.merged(each for at in locations for each in at.datastores)

    def matched(self) -> tuple[Datastore, ...]:
        """Return the datastores that the entries' paths and URIs lead to, used or not."""
        found = (each for matched in self._matches.values() for each in matched)
        return datastores.merged(map(self._named, found))

    def settings(self, datastore: Datastore) -> HostDatastore:
        """Return its entry in `datastores`, over what `disks` says for a steered disk."""
        found: HostDatastore = {}
        for disk, entry in self._throttled_disks.items():
            # One LUN stands for its whole server, so that all guests there are treated alike.
            if any(_covers(each, datastore) for each in self._of_throttled[disk]):
                if entry.get("controller") == "throttle":
                    found["controller"] = "throttle"
                if "latency" in entry:
                    found["latency"] = entry["latency"]
        if datastore.id.startswith(NAMED):
            found.update(self._entries.get(datastore.name, {}))
        return found

    def unmatched(self, guest_disks: Iterable[GuestDisk]) -> list[tuple[str, str]]:
        """Return each entry's name with each of its paths or URIs that none of these disks is on.

        An entry without `match` is returned with its own name.
        """
        sources = {each.source for disk in guest_disks for each in disk.layers() if each.source}
        used = [each for source in sources for each in datastores.locate(source).datastores]
        names = {each.name for each in used}
        return [
            key
            for key, matched in self._matches.items()
            if not any(_covers(one, each) for one in matched for each in used)
        ] + [
            (n, n) for n, entry in self._entries.items() if "match" not in entry and n not in names
        ]

    def overlaps(self) -> list[tuple[str, str, str]]:
        """Return two entries' names and a datastore that both match. The first entry has it."""
        found = (
            (owner, name, each.name)
            for (name, _), matched in self._matches.items()
            for each in matched
            if (owner := self._entry_for(each)) and owner != name
        )
        return list(dict.fromkeys(found))

    def _entry_for(self, found: Datastore) -> str | None:
        """An entry for the datastore itself comes before one for a disk beneath it."""
        for test in (_is_same, _covers):
            for (name, _), matched in self._matches.items():
                if any(test(each, found) for each in matched):
                    return name
        entry = self._entries.get(found.name)
        return found.name if entry is not None and "match" not in entry else None

    def _named(self, found: Datastore) -> Datastore:
        name = self._entry_for(found)
        if name is not None:
            return found._replace(id=NAMED + name, name=name, aliases=(found.id, *found.aliases))
        disk = as_its_disk(found)
        if disk and (found.disks[0] in self._throttled_disks or disk.id in self._steered_ids):
            return disk
        return found


def as_its_disk(found: Datastore) -> Datastore | None:
    """Return the one disk beneath a pool or an encrypted device that host.yaml does not name.

    A thin pool and a plain LV on one disk must be steered together.
    """
    is_layer = found.kind in (datastores.CRYPT, datastores.THIN_POOL, datastores.VDO)
    if not is_layer or len(found.disks) != 1 or found.id.startswith(NAMED):
        return None
    beneath = datastores.of_device(found.disks[0].name)
    if not beneath:
        return None
    return beneath[0]._replace(
        obstacle=found.obstacle, caveat=found.caveat, has_one_writer=found.has_one_writer
    )


def _disks_of(path: str) -> tuple[disks.Disk, ...]:
    """Return the physical disks, or the device itself if it has none, as an NVMe multipath head."""
    storage = disks.locate(path)
    return storage.disks or tuple(filter(None, [storage.device]))


def _is_same(matched: Datastore, found: Datastore) -> bool:
    return not {matched.id, *matched.aliases}.isdisjoint((found.id, *found.aliases))


def _covers(matched: Datastore, found: Datastore) -> bool:
    """An entry for a disk also covers the arrays, pools and encrypted devices on that disk."""
    is_disk = bool(matched.disks) and matched.disks == matched.devices
    is_beneath = is_disk and not set(matched.disks).isdisjoint(found.disks)
    return is_beneath or _is_same(matched, found)
