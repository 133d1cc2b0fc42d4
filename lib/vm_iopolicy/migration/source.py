"""The operations of a migration that only the source performs."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from vm_iopolicy.hypervisors.migration_driver import OFF, PAUSED, RUNNING, Manifest
from vm_iopolicy.migration import DIRECT, LOCAL, LUN, PLAIN
from vm_iopolicy.migration import journal as journals
from vm_iopolicy.migration.decision import Step
from vm_iopolicy.migration.endpoint import Endpoint
from vm_iopolicy.migration.images import old_copies, outgoing
from vm_iopolicy.migration.images.disk_users import DiskUsers
from vm_iopolicy.migration.journal import Journal
from vm_iopolicy.policy.runtime import migrated_files
from vm_iopolicy.state import inhibit
from vm_iopolicy.storage import (
    device_mapper,
    iscsi_initiator,
    lvm,
    mirror,
    mirror_throttle,
    volumes,
    wireguard,
    write_trace,
)
from vm_iopolicy.util.errors import Error, Gone


class Source(Endpoint):
    def begin(self, journal: Journal) -> None:
        journals.begin(self.paths, journal)
        self.record = journal

    def prepare(self) -> None:
        """Inhibit the guest's start, tag its volume as moving, and record the volume's layout."""
        self.update_journal(released=False)
        journal = self.journal
        inhibit.add(self.paths, self.name, journal.describe())
        if journal.uses_copier:
            self.check_unchanged()
        self.driver.hide_config(journal.manifest)
        if journal.mode != PLAIN:
            volumes.retag(journal.outer, volumes.MOVING)
            # The layout is read after the tag is set, so that `volume` cannot change it any more.
            group = lvm.InnerLvm(self.device(LOCAL), moving=True)
            name = volumes.group_name(self.name)
            layout = group.layout(name)
            if obstacles := layout.obstacles():
                raise Error(obstacles[0])
            if len(device_mapper.of_group(name)) < len(layout.names):
                group.activate(name)
            self.update_journal(place=LOCAL, layout=layout.text())

    def check_unchanged(self) -> None:
        """Raise Error if the guest has changed since the preflight. A hidden config has not."""
        journal = self.journal
        try:
            now = self.driver.describe_guest(self.name)
        except Gone:
            if journal.step == Step.PREPARE:
                raise
            now = journal.manifest
        outgoing.check_unchanged(journal.manifest, now, journal.image_list)

    def record_link(self, link: list[Any], peer_boot: str) -> None:
        if self.journal.link and self.journal.link != link:
            iscsi_initiator.forget(self.link.target)
        self.update_journal(link=link, peer_boot=peer_boot)

    def duplicate_writes(self) -> None:
        """Mirror the guest's writes to the LUN. The copier sends everything else."""
        self._mirror_fault = self._checked_events = None
        self.update_journal(hop={"to": LUN, "uuid": None, "moved": self.journal.layout})
        mirror.duplicate_writes(self.layout, *self._legs)

    def trace_writes(self) -> None:
        write_trace.start(self._trace, self.device(LUN))

    def take_writes(self) -> list[tuple[int, int]]:
        """Return the offset and length of the latest writes that were mirrored."""
        return write_trace.take(self._trace)

    def drain_writes(self) -> None:
        if self.journal.hop:
            mirror.drain(self.layout)

    def check_writes(self, thoroughly: bool) -> None:
        """Raise Error if one of the guest's writes may have missed the destination.

        The quick check has only what the threads that watch the link and the mirror have found.
        """
        self._check_copy()
        if thoroughly and self.journal.hop:
            if self.progress(None) < 1 or not mirror.is_live(self.layout):
                raise Error("a write has not reached the new copy")

    def record_offer(self) -> None:
        """Record that the guest is about to be sent. It may have changed during the copy."""
        before, now = self.journal.manifest, self.driver.describe_guest(self.name)
        if new := {d.path for d in now.drives if d.writable} - {d.path for d in before.drives}:
            raise Error(f"{self.name} has been given the disk {min(new)} since the preflight")
        if now.state not in (RUNNING, PAUSED):
            raise Error(f"{self.name} is {now.state}")
        if self.journal.uses_copier:
            outgoing.check_unchanged(before, now, self.journal.image_list)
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
        if not (journal.offered and journal.manifest.state == RUNNING):
            return
        try:
            state = self.driver.describe_guest(self.name).state
            if journal.uses_copier and state == OFF and self.driver.has_left(self.name):
                self.update_journal(evicted=True)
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
        if self.journal.mode == DIRECT and self.journal.link:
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
        if self.journal.link:
            iscsi_initiator.forget(self.link.target)
        wireguard.remove(self.tunnel)
        write_trace.stop(self._trace)
        if self.journal.outer:
            self.end_mirror()
            self.update_journal(hop=None)
            self.deactivate()

    def restore(self) -> str | None:
        """Put the disks back on this host's volume alone. Return a warning, or None."""
        if self.journal.layout:
            self.settle()
        warning = self.leave_lun()
        wireguard.remove(self.tunnel)
        write_trace.stop(self._trace)
        return warning

    def reinstate(self) -> None:
        """Undo `prepare`, so that the guest can be started and changed on this host again."""
        # Forget the layout first. Once `volume` may change the group, this layout must never be
        # written back.
        had_layout = self.journal.layout is not None
        self.update_journal(link=None, place=None, layout=None)
        if self.journal.mode != PLAIN:
            volumes.retag(self.journal.outer, volumes.OWNED)
            if not had_layout:
                lvm.InnerLvm(self.device(LOCAL)).activate(volumes.group_name(self.name))
        self.driver.unhide_config(self.journal.manifest)
        inhibit.remove(self.paths, self.name)
        self.update_journal(released=True)

    def remove_guest(self, keep: bool, has_run: bool) -> list[str]:
        """Delete the guest's definition, policy and disks here. Return the disks that are kept."""
        self.driver.remove(self.journal.manifest)
        migrated_files.discard(self.paths, self.name)
        wipe = self.options.wipe_source
        # Another guest may have been given one of the disks as its base since the preflight.
        in_use = DiskUsers(self.driver).paths_of_others(self.name)
        kept = old_copies.remove_volumes(self.journal, keep, wipe, in_use)
        return kept + old_copies.remove_files(self.journal, keep, wipe, has_run, in_use)

    def close(self) -> None:
        inhibit.remove(self.paths, self.name)
        journals.delete(self.paths, self.name)
        self.record = None

    @property
    def _trace(self) -> str:
        return f"vm-iopolicy-{self.journal.id}"


def _updated(before: Manifest, now: Manifest) -> Manifest:
    """Merge newer details. A hidden config is not found, so empty values are ignored."""
    fresh = {key: value for key, value in now.details.items() if value or value is False}
    return before._replace(details=before.details | fresh)
