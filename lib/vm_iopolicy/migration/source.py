"""The operations of a migration that only the source performs."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from vm_iopolicy.hypervisors.migration_driver import OFF, PAUSED, RUNNING, Manifest
from vm_iopolicy.migration import DIRECT, LOCAL, PLAIN
from vm_iopolicy.migration import journal as journals
from vm_iopolicy.migration.endpoint import Endpoint
from vm_iopolicy.migration.journal import Journal
from vm_iopolicy.policy.runtime import migrated_files
from vm_iopolicy.state import inhibit
from vm_iopolicy.storage import device_mapper, iscsi_initiator, lvm, mirror_throttle, volumes
from vm_iopolicy.storage.lvm_metadata import Layout
from vm_iopolicy.util.errors import Error, Gone


class Source(Endpoint):
    def begin(self, journal: Journal) -> None:
        journals.begin(self.paths, journal)
        self.record = journal

    def prepare(self) -> None:
        """Inhibit the guest's start, tag its volume as moving, and record the volume's layout."""
        journal = self.journal
        inhibit.add(self.paths, self.name, journal.describe())
        self.driver.hide_config(journal.manifest)
        if journal.mode != PLAIN:
            volumes.retag(*journal.volumes, volumes.MOVING)
            # The layout is read after the tag is set, so that `volume` cannot change it any more.
            group = lvm.InnerLvm(self.device(LOCAL), moving=True)
            name = volumes.group_name(self.name)
            layout = group.layout(name)
            if obstacles := layout.obstacles():
                raise Error(obstacles[0])
            if len(device_mapper.of_group(name)) < len(layout.names):
                group.activate(name)
            self.update_journal(place=LOCAL, layout=layout.text())

    def record_link(self, link: list[Any], peer_boot: str) -> None:
        if self.journal.link and self.journal.link != link:
            iscsi_initiator.forget(self.link.target)
        self.update_journal(link=link, peer_boot=peer_boot)

    def record_offer(self) -> None:
        """Record that the guest is about to be sent. It may have changed during the copy."""
        before, now = self.journal.manifest, self.driver.describe_guest(self.name)
        if new := {d.path for d in now.drives if d.writable} - {d.path for d in before.drives}:
            raise Error(f"{self.name} has been given the disk {min(new)} since the preflight")
        if now.state not in (RUNNING, PAUSED):
            raise Error(f"{self.name} is {now.state}")
        guest = _updated(before, now)._replace(state=now.state)
        self.update_journal(guest=guest.as_record(), offered=True, sent=False)

    def latest_manifest(self) -> Manifest:
        """Return the manifest, with any changes to the guest's definition since the preflight."""
        with suppress(Gone):
            return _updated(self.journal.manifest, self.driver.describe_guest(self.name))
        return self.journal.manifest

    def record_if_guest_is_gone(self) -> None:
        """If the guest is gone from this host, record that it must be started again.

        A guest without a stored definition would otherwise be lost when the destination destroys
        its copy.
        """
        journal = self.journal
        try:
            if journal.offered and journal.manifest.state == RUNNING:
                self.driver.describe_guest(self.name)
        except Gone:
            self.update_journal(evicted=True)

    def wake(self) -> None:
        """Resume the guest here. The destination must have confirmed a `recall` first."""
        if self.journal.offered:
            self.update_journal(sent=False)
            self.driver.wake(self.journal.manifest)
            self.update_journal(offered=False)

    def evict(self) -> None:
        """Destroy the guest on this host, because its memory no longer matches its disks."""
        if self.driver.state(self.name) == OFF:
            return
        self.update_journal(evicted=self.journal.manifest.state == RUNNING)
        if self.journal.mode == DIRECT:
            # The guest's process cannot exit while it has requests that wait for the LUN.
            iscsi_initiator.log_out(self.link.target)
            self.end_mirror()
            mappings = device_mapper.of_group(self.layout.name)
            for name in filter(device_mapper.is_suspended, mappings):
                device_mapper.resume([name])
        self.driver.destroy(self.name)

    def detach(self) -> None:
        """Log out of the LUN, and deactivate the guest's disks."""
        if self.driver.state(self.name) != OFF:
            raise Error(f"{self.name} still runs here")
        mirror_throttle.restore()
        # Log out first. udev may have a disk open, with a request that would wait for ever.
        iscsi_initiator.forget(self.link.target)
        self.deactivate()

    def restore(self) -> str | None:
        """Put the disks back on this host's volume alone. Return a warning, or None."""
        if self.journal.layout:
            self.settle()
        return self.leave_lun()

    def reinstate(self) -> None:
        """Undo `prepare`, so that the guest can be started and changed on this host again."""
        # Forget the layout first. Once `volume` may change the group, this layout must never be
        # written back.
        had_layout = self.journal.layout is not None
        self.update_journal(link=None, place=None, layout=None)
        if self.journal.mode != PLAIN:
            volumes.retag(*self.journal.volumes, volumes.OWNED)
            if not had_layout:
                lvm.InnerLvm(self.device(LOCAL)).activate(volumes.group_name(self.name))
        self.driver.unhide_config(self.journal.manifest)
        inhibit.remove(self.paths, self.name)
        self.update_journal(released=True)

    def remove_guest(self, keep: bool) -> list[str]:
        """Delete the guest's definition, policy and volumes here. Return the LVs that are kept."""
        self.driver.remove(self.journal.manifest)
        migrated_files.discard(self.paths, self.name)
        return self.delete_or_keep_volumes(keep)

    def delete_or_keep_volumes(self, keep: bool) -> list[str]:
        """Delete the guest's LVs, or rename those that must be kept. Return their new names."""
        uuids = {volume["uuid"]: full_name for full_name, volume in self.journal.volumes.items()}
        kept, present = [], lvm.HOST.volumes()
        for volume in present:
            if volume.uuid not in uuids:
                continue
            if not (keep or volume.is_open or volumes.snapshots(volume, present)):
                lvm.HOST.run("lvremove", "--yes", volume.full_name)
                continue
            if self.journal.fallback:
                lvm.InnerLvm(volume.path, moving=True).restore(Layout.parse(self.journal.fallback))
            old = f"{uuids[volume.uuid]}.old-{self.journal.id[:8]}"
            if volume.full_name != old:
                lvm.HOST.run("lvrename", volume.full_name, old)
            if self.journal.mode != PLAIN:
                volumes.retag(old, volumes.OLD)
            kept.append(old)
        return kept

    def close(self) -> None:
        inhibit.remove(self.paths, self.name)
        journals.delete(self.paths, self.name)
        self.record = None


def _updated(before: Manifest, now: Manifest) -> Manifest:
    """Merge newer details. A hidden config is not found, so empty values are ignored."""
    fresh = {key: value for key, value in now.details.items() if value or value is False}
    return before._replace(details=before.details | fresh)
