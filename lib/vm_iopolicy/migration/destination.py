"""The operations of a migration that only the destination performs.

The source calls them through `peer_server`. Their names and arguments are part of the protocol.
`decision.Step` lists the steps that call them, and `journal.Journal` explains the stored fields.
"""

from __future__ import annotations

import json
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block.remote_devices import MIGRATION_TARGET
from vm_iopolicy.hypervisors.migration_driver import OFF, PAUSED, RUNNING
from vm_iopolicy.migration import DIRECT, LOCAL, LUN, PLAIN, PORTS, VIA, incoming_policy, locks
from vm_iopolicy.migration import journal as journals
from vm_iopolicy.migration.decision import Step
from vm_iopolicy.migration.endpoint import Endpoint, operation
from vm_iopolicy.migration.image import BY_QEMU, WITH_MEMORY
from vm_iopolicy.migration.images import incoming
from vm_iopolicy.migration.journal import DESTINATION, Journal
from vm_iopolicy.policy import store
from vm_iopolicy.policy.runtime import migrated_files
from vm_iopolicy.state import inhibit
from vm_iopolicy.storage import iscsi_initiator, iscsi_target, lvm, thin_pools, volumes, wireguard
from vm_iopolicy.storage.iscsi_initiator import Link
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Error, cause
from vm_iopolicy.util.paths import RUN_DIR


class Destination(Endpoint):
    _wiping: Iterator[tuple[int, int]] | None = None

    @operation
    def begin(
        self,
        id: str,
        peer: str,
        mode: str,
        guest: dict[str, Any],
        options: dict[str, Any],
        volumes: dict[str, dict[str, Any]],
        policy: dict[str, str] | None,
        images: list[dict[str, Any]] | None = None,
    ) -> None:
        """Write this host's journal, inhibit the guest's start, and store its policy files."""
        journal = Journal(id, DESTINATION, peer, mode, guest, options, volumes, link=options["via"])
        journal.images = images
        journals.begin(self.paths, journal)
        self.record = journal
        inhibit.add(self.paths, self.name, journal.describe())
        self.driver.hide_config(journal.manifest)
        migrated_files.discard(self.paths, self.name)
        if policy:
            migrated_files.receive(self.paths, self.name, policy)
            # Compile the policy now, so that no hook has to do it while the guest waits.
            store.load(self.paths).resolve(journal.manifest.id)

    @operation
    def look(self, volumes: list[str], files: Sequence[str] = ()) -> dict[str, Any]:
        """Report this host's state, from which the source decides how to recover."""
        seen = {
            "boot": kernel_files.boot_id(),
            "state": self.driver.state(self.name),
            "known": self.record is not None,
        }
        if not self.record:
            return seen | {"owned": bool(volumes or files) and _are_owned(volumes, files)}
        return seen | {
            "taken": self.journal.taken,
            "landed": self.journal.place == LOCAL,
            "mirroring": self.is_mirroring(),
        }

    @operation
    def allocate(self) -> list[str]:
        """Create the LVs and files for the disks, marked as incomplete, unless they exist.

        Return the disks that QEMU is to copy, and that read as zeros. Those are always made anew.
        """
        journal = self.journal
        locks.wait_for_channels(self.name)
        present = lvm.HOST.volumes() if journal.volumes else []
        by_qemu = [image for image in journal.image_list if image.method == BY_QEMU]
        zeroed = set()
        for full_name, volume in journal.volumes.items():
            if any(each.full_name == full_name and self._tag in each.tags for each in present):
                if full_name not in (image.target_volume for image in by_qemu):
                    continue
                lvm.HOST.run("lvremove", "--yes", full_name)
            tags = [self._tag, *([volumes.MOVING] if full_name == journal.outer else [])]
            (group, name), options = full_name.split("/"), [f"--addtag={tag}" for tag in tags]
            if pool := thin_pools.find(f"{group}/{volume.get('pool')}", present):
                lvm.HOST.create_thin(group, name, pool.name, volume["size"], *options)
                zeroed |= {full_name} if pool.zeroes_new_blocks else set()
            else:
                lvm.HOST.create(group, name, f"--size={volume['size']}b", *options)
        incoming.create(journal.image_list, journal.id)
        return [
            image.disk
            for image in by_qemu
            if image.disk and not image.backing
            if image.is_file or image.virtual_size or image.target_volume in zeroed
        ]

    @operation
    def open_tunnel(self, key: str, taken: list[str]) -> dict[str, Any]:
        """Make this end of a WireGuard link. `taken` has the source's addresses."""
        own, other = wireguard.choose_addresses([*taken, *wireguard.addresses_in_use()])
        end = wireguard.create(self.tunnel, PORTS)
        wireguard.connect(self.tunnel, own, other, key, None)
        return {**end._asdict(), "destination": own, "source": other}

    @operation
    def publish(self, layout: str | None) -> None:
        """Make the copier's complete copies usable. `layout` is that of a two-tier volume."""
        incoming.publish(self.journal.image_list, self.journal.id)
        if layout:
            self.activate(layout, repair=False)
        self.update_journal(step=Step.ACTIVATE)

    @operation
    def export(self, address: str, port: int, client: str) -> dict[str, Any]:
        """Export the new volume over iSCSI.

        After a reboot the target gets a new name, so that the source's old session cannot find it.
        """
        if self.journal.taken:
            raise Error(f"{self.name} has been handed over")
        if not self._exported():
            names = iscsi_target.new_secrets()
            link = Link(address, port, f"{MIGRATION_TARGET}:{secrets.token_hex(12)}", 0, names)
            data = json.dumps([link, client, {"fua": False}]).encode()
            files.write_atomically(kernel_files.path(self._export_file), data, 0o600)
        self.revive()
        return {"link": self._exported(), "boot": kernel_files.boot_id()}

    def revive(self) -> None:
        """Create the iSCSI target again if it is missing. An upgrade of rtslib deletes it."""
        is_arriving = self.journal.offered and self.driver.state(self.name) == PAUSED
        if (link := self._exported()) and not (self.journal.taken or is_arriving):
            _, client, *more = json.loads(kernel_files.read(self._export_file))
            # An export that 0.4.0 made has offered FUA, and its session goes on sending it.
            fua = more[0]["fua"] if more else True
            iscsi_target.export(self._export_mapping, self.device(LOCAL), link, client, fua)

    @operation
    def promise(self, layout: str) -> None:
        """Record the layout of this host's copy, which may be the only copy from now on."""
        self.update_journal(fallback=layout)

    @operation
    def activate(self, layout: str, repair: bool) -> None:
        """Activate the inner group. `repair` rewrites metadata that may be incomplete."""
        if not (self.journal.taken and self.journal.layout):
            self.update_journal(layout=layout, place=LUN if self.journal.mode == VIA else LOCAL)
        if self.journal.place == LUN:
            self.update_journal(labels=self.layout.physical_uuids)
            self.attach()
        if repair:
            self.settle()
        else:
            group = lvm.InnerLvm(self.device(self.journal.place), moving=True)
            group.activate(self.layout.name)

    @operation
    def expect(self, guest: dict[str, Any]) -> None:
        """Allow the hypervisor to receive the guest."""
        self.update_journal(guest=guest, offered=True)
        self.driver.prepare_to_receive(self.journal.manifest)
        inhibit.remove(self.paths, self.name)

    def await_guest(self, is_abandoned: Callable[[], bool]) -> None:
        """Wait until the guest has arrived, which leaves it paused."""
        while self.driver.state(self.name) != PAUSED:
            self.driver.await_change(self.name, 3)
            if is_abandoned():
                raise Error("the source has stopped waiting")

    @operation
    def fence(self) -> None:
        """Close the export, so that the source can no longer write to the disks."""
        if link := self._exported():
            iscsi_target.fence(link)

    @operation
    def take(self) -> float:
        """Make this host the guest's owner, and resume it. Return the seconds since then."""
        self.update_journal(taken=True)
        self.fence()
        is_waiting = self.journal.offered and self.journal.manifest.state == RUNNING
        if is_waiting and self.driver.state(self.name) == PAUSED:
            self.driver.resume(self.name)
        resumed = time.monotonic()
        inhibit.add(self.paths, self.name, self.journal.describe())
        return time.monotonic() - resumed

    @operation
    def recall(self) -> None:
        """Undo `expect` and `activate`, so that no memory sent so far can ever run here."""
        if not self.record:
            return
        if self.journal.taken:
            raise Error(f"{self.name} has been handed over")
        inhibit.add(self.paths, self.name, self.journal.describe())
        if self.journal.offered:
            self.driver.destroy(self.name)
            self.driver.stop_receiving(self.journal.manifest)
        if self.journal.uses_copier:
            self._withdraw()
        if self.journal.layout:
            self.deactivate()
        if self.journal.link:
            iscsi_initiator.forget(self.link.target)
        self.update_journal(offered=False, place=None, layout=None, step=Step.PREPARE)

    @operation
    def wipe_next_part(self) -> tuple[int, int] | None:
        """Wipe a part of the LUN of --via. Return the bytes done and the total, or None at the end.

        This lets the source show progress. `own` does whatever is left, and warns of a failure.
        """
        if self.record and self.journal.taken and self.journal.place == LOCAL:
            self._wiping = self._wiping or self._wipe_lun()
            with suppress(Error, OSError):
                return next(self._wiping, None)
        return None

    @operation
    def own(
        self, volumes: list[str], start: bool, guest: dict[str, Any], files: Sequence[str] = ()
    ) -> dict[str, Any]:
        """Finish the migration here. The source deletes its copy only if `owned` is true."""
        warnings = []
        if self.record:
            self.update_journal(guest=guest)
            manifest = self.journal.manifest
            has_state = any(i.is_state and i.method != WITH_MEMORY for i in self.journal.image_list)
            warnings += self._keep()
            is_off = self.driver.state(self.name) == OFF
            if is_off and not has_state and (stranded := manifest.details.get("stranded")):
                warnings.append(f"the guest had {stranded} on the source; copy that first")
            elif is_off and start:
                try:
                    self.driver.start(manifest)
                except Error as error:
                    warnings.append(f"the guest could not be started: {cause(error)}")
            warnings += incoming_policy.apply_policy(self.paths, manifest.id)
        owned, state = _are_owned(volumes, files), self.driver.state(self.name)
        return {"owned": owned, "state": state, "warnings": warnings}

    @operation
    def discard(self) -> None:
        """Delete everything that has arrived. The source must have the data on its own disk."""
        if not self.record:
            return
        self.recall()
        self._withdraw()
        locks.wait_for_channels(self.name)
        incoming.discard(self.journal.image_list, self.journal.id)
        for volume in lvm.HOST.volumes() if self.journal.volumes else []:
            if self._tag in volume.tags:
                lvm.HOST.run("lvremove", "--yes", volume.full_name)
        migrated_files.discard(self.paths, self.name)
        self.driver.unhide_config(self.journal.manifest)
        self._close()

    def _keep(self) -> list[str]:
        """Mark the volumes as owned, define the guest and close the journal. Return warnings."""
        journal = self.journal
        if not self.journal.taken or (journal.mode != PLAIN and journal.place != LOCAL):
            raise Error(f"{self.name} has not arrived")
        if journal.mode == DIRECT:
            self._withdraw()
        left = self.leave_lun()
        if journal.outer:
            volumes.retag(journal.outer, volumes.OWNED, f"--deltag={self._tag}")
        if plain := [full_name for full_name in journal.volumes if full_name != journal.outer]:
            lvm.HOST.run("lvchange", f"--deltag={self._tag}", *plain)
        incoming.keep(journal.image_list, journal.id)
        self.driver.stop_receiving(journal.manifest)
        self.driver.install(journal.manifest)
        self._close()
        return [left] if left else []

    def _withdraw(self) -> None:
        iscsi_target.withdraw(self._export_mapping, self._exported())
        files.remove(kernel_files.path(self._export_file))
        wireguard.remove(self.tunnel)

    def _close(self) -> None:
        inhibit.remove(self.paths, self.name)
        journals.delete(self.paths, self.name)
        self.record = None

    def _exported(self) -> Link | None:
        text = kernel_files.read_optional(self._export_file)
        return Link(*json.loads(text)[0]) if text else None

    @property
    def _export_file(self) -> str:
        """The file holds the export's secrets. It is in /run so that a reboot deletes it."""
        return f"{RUN_DIR}/export-{self.journal.id}"

    @property
    def _export_mapping(self) -> str:
        """The name of the device-mapper device that is exported in place of the volume."""
        return f"vmiopolicy_{self.journal.id}"

    @property
    def _tag(self) -> str:
        return volumes.INCOMING + self.journal.id


def _are_owned(full_names: list[str], paths: Sequence[str]) -> bool:
    """Whether all of these LVs and files exist, and none is marked as part of a migration."""
    unfinished = (volumes.INCOMING, volumes.MOVING)
    finished = {
        volume.full_name
        for volume in (lvm.HOST.volumes() if full_names else [])
        if not any(tag.startswith(unfinished) for tag in volume.tags)
    }
    return finished.issuperset(full_names) and incoming.are_complete(paths)
