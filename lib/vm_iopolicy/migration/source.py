"""What only the host that a guest leaves does."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from vm_iopolicy.hypervisors.migration_driver import OFF, PAUSED, RUNNING, Manifest
from vm_iopolicy.migration import DIRECT, LOCAL, PLAIN
from vm_iopolicy.migration import journal as journals
from vm_iopolicy.migration.endpoint import Site
from vm_iopolicy.migration.journal import Journal
from vm_iopolicy.policy.runtime import migrated
from vm_iopolicy.state import inhibit
from vm_iopolicy.storage import device_mapper, iscsi_initiator, lvm, mirror_throttle, volumes
from vm_iopolicy.storage.lvm_metadata import Layout
from vm_iopolicy.util.errors import Error, Gone


class Source(Site):
    def begin(self, journal: Journal) -> None:
        journals.begin(self.paths, journal)
        self.record = journal

    def prepare(self) -> None:
        journal = self.journal
        inhibit.add(self.paths, self.name, journal.describe())
        self.mover.conceal(journal.portrait)
        if journal.mode != PLAIN:
            volumes.retag(*journal.volumes, volumes.MOVING)
            # Read only now that the tag keeps `volume` from changing it.
            group, name = lvm.Inner(self.device(LOCAL), moving=True), volumes.group_name(self.name)
            layout = group.layout(name)
            if obstacles := layout.obstacles():
                raise Error(obstacles[0])
            if len(device_mapper.of_group(name)) < len(layout.names):
                group.activate(name)
            self.note(place=LOCAL, layout=layout.text())

    def link_to(self, link: list[Any], peer_boot: str) -> None:
        if self.journal.link and self.journal.link != link:
            iscsi_initiator.forget(self.link.target)
        self.note(link=link, peer_boot=peer_boot)

    def offer(self) -> None:
        """The guest may have changed while its disks were copied."""
        before, now = self.journal.portrait, self.mover.portray(self.name)
        if new := {d.path for d in now.drives if d.writable} - {d.path for d in before.drives}:
            raise Error(f"{self.name} has been given the disk {min(new)} since the preflight")
        if now.state not in (RUNNING, PAUSED):
            raise Error(f"{self.name} is {now.state}")
        guest = _updated(before, now)._replace(state=now.state)
        self.note(guest=guest.as_record(), offered=True, sent=False)

    def latest(self) -> Manifest:
        """With any edits to its definition since the preflight."""
        with suppress(Gone):
            return _updated(self.journal.portrait, self.mover.portray(self.name))
        return self.journal.portrait

    def note_recall(self) -> None:
        """A guest that has no definition would be lost with the copy that is recalled."""
        journal = self.journal
        try:
            if journal.offered and journal.portrait.state == RUNNING:
                self.mover.portray(self.name)
        except Gone:
            self.note(evicted=True)

    def wake(self) -> None:
        """Only once the destination has said that it will never run what it was sent."""
        if self.journal.offered:
            self.note(sent=False)
            self.mover.wake(self.journal.portrait)
            self.note(offered=False)

    def evict(self) -> None:
        """Ends a guest whose memory no longer fits its disks."""
        if self.mover.state(self.name) == OFF:
            return
        self.note(evicted=self.journal.portrait.state == RUNNING)
        if self.journal.mode == DIRECT:
            # A process cannot end while its requests wait.
            iscsi_initiator.log_out(self.link.target)
            self.end_mirror()
            for name in filter(
                device_mapper.is_suspended, device_mapper.of_group(self.layout.name)
            ):
                device_mapper.resume([name])
        self.mover.destroy(self.name)

    def detach(self) -> None:
        if self.mover.state(self.name) != OFF:
            raise Error(f"{self.name} still runs here")
        mirror_throttle.restore()
        # First, since udev may have a disk open, with a request that would wait for ever.
        iscsi_initiator.forget(self.link.target)
        self.deactivate()

    def restore(self) -> str | None:
        """The disks are on this host alone again. Returns what could not be done."""
        if self.journal.layout:
            self.settle()
        return self.leave_lun()

    def reinstate(self) -> None:
        # First: once `volume` may change the group, the journal's layout must never be written.
        was_settled = self.journal.layout is not None
        self.note(link=None, place=None, layout=None)
        if self.journal.mode != PLAIN:
            volumes.retag(*self.journal.volumes, volumes.OWNED)
            if not was_settled:
                lvm.Inner(self.device(LOCAL)).activate(volumes.group_name(self.name))
        self.mover.reveal(self.journal.portrait)
        inhibit.remove(self.paths, self.name)
        self.note(released=True)

    def retire(self, keep: bool) -> list[str]:
        """The last of the guest here. Returns the LVs that are kept."""
        self.mover.remove(self.journal.portrait)
        migrated.discard(self.paths, self.name)
        return self.dispose(keep)

    def dispose(self, keep: bool) -> list[str]:
        uuids = {each["uuid"]: title for title, each in self.journal.volumes.items()}
        kept, present = [], lvm.HOST.volumes()
        for volume in present:
            if volume.uuid not in uuids:
                continue
            if not (keep or volume.is_open or volumes.snapshots(volume, present)):
                lvm.HOST.run("lvremove", "--yes", volume.title)
                continue
            if self.journal.fallback:
                lvm.Inner(volume.path, moving=True).restore(Layout.parse(self.journal.fallback))
            old = f"{uuids[volume.uuid]}.old-{self.journal.id[:8]}"
            if volume.title != old:
                lvm.HOST.run("lvrename", volume.title, old)
            if self.journal.mode != PLAIN:
                volumes.retag(old, volumes.OLD)
            kept.append(old)
        return kept

    def close(self) -> None:
        inhibit.remove(self.paths, self.name)
        journals.delete(self.paths, self.name)
        self.record = None


def _updated(before: Manifest, now: Manifest) -> Manifest:
    """What was concealed is not found, and so stays as it was."""
    fresh = {key: value for key, value in now.details.items() if value or value is False}
    return before._replace(details=before.details | fresh)
