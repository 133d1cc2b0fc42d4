"""The operations of a migration that both the source and the destination perform.

Every operation can be repeated safely. It takes and returns only values that JSON can hold.
"""

from __future__ import annotations

import dataclasses
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from vm_iopolicy.host import kernel_files, log
from vm_iopolicy.hypervisors.migration_driver import MigrationDriver
from vm_iopolicy.migration import LOCAL, LUN, VIA, via_lun
from vm_iopolicy.migration import journal as journals
from vm_iopolicy.migration.journal import Journal
from vm_iopolicy.migration.options import Options
from vm_iopolicy.storage import (
    block_io,
    device_mapper,
    iscsi_initiator,
    lvm,
    lvm_label,
    mirror,
    mirror_throttle,
    mirror_verify,
    volumes,
    wireguard,
)
from vm_iopolicy.storage.iscsi_initiator import Link
from vm_iopolicy.storage.lvm_metadata import CopiedRange, Layout
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Error, NeedsAdministrator, cause
from vm_iopolicy.util.paths import Paths

F = TypeVar("F", bound=Callable[..., Any])
OPERATIONS: set[str] = set()
# Seconds between two checks of a mirror or a link. The guest's writes may wait that long.
WATCH_INTERVAL = 0.5


def operation(method: F) -> F:
    """Let the source call this method remotely. Its name and arguments are in the protocol."""
    OPERATIONS.add(method.__name__)
    return method


class Endpoint:
    """One host's side of one guest's migration."""

    def __init__(self, paths: Paths, driver: MigrationDriver, name: str) -> None:
        self.paths = paths
        self.driver = driver
        self.name = name
        self.record: Journal | None = None
        self._journal_lock = threading.RLock()
        self._given_up = False
        self._failing_since: float | None = None
        self._requests_done: str | None = None
        self._mirror_lock = threading.RLock()
        self._mirror_fault: str | None = None
        self._checked_events: int | None = None
        # It takes the bytes that are done and the total, while a LUN is checked or wiped.
        self.report_progress: Callable[[int, int], None] = lambda *_: None

    @property
    def journal(self) -> Journal:
        if not self.record:
            raise Error(f"there is no record of this migration of {self.name}")
        return self.record

    def update_journal(self, **changes: Any) -> None:
        """Change fields of the journal, and write it to disk before returning."""
        with self._journal_lock:
            changed = dataclasses.replace(self.journal, **changes)
            if changed != self.journal:
                journals.save(self.paths, changed)
                self.record = changed

    @property
    def options(self) -> Options:
        return Options.of(self.journal.options)

    @property
    def link(self) -> Link:
        assert self.journal.link
        return Link(*self.journal.link)

    @property
    def layout(self) -> Layout:
        return Layout.parse(self.journal.layout or "")

    def device(self, place: str | None) -> str:
        """Return the path of the block device at this place, which is LOCAL or LUN."""
        if place == LUN:
            if found := iscsi_initiator.device(self.link):
                return found
            raise Error(f"there is no session with {self.link}")
        full_name = self.journal.outer
        if not kernel_files.exists(f"/dev/{full_name}"):
            lvm.HOST.run("lvchange", "--activate=y", full_name)
        return f"/dev/{full_name}"

    def attach(self) -> None:
        self._given_up, self._failing_since = False, None
        iscsi_initiator.log_in(self.link)

    def deactivate(self) -> None:
        device_mapper.remove(device_mapper.of_group(volumes.group_name(self.name)))

    @property
    def tunnel(self) -> str:
        """The name of the WireGuard device that carries iSCSI."""
        return wireguard.name_of(self.journal.id)

    def leave_lun(self) -> str | None:
        """Wipe the LUN of --via, and log out. Return a warning if the wipe has failed.

        The guest's data must already be on this host's own disk.
        """
        if not self.journal.link:
            return None
        try:
            for done, total in self._wipe_lun():
                self.report_progress(done, total)
        except (Error, OSError) as error:
            return f"{self.link} may still hold a copy of the guest's disks: {error}"
        finally:
            iscsi_initiator.forget(self.link.target)
        return None

    def _wipe_lun(self) -> Iterator[tuple[int, int]]:
        if self.journal.mode == VIA and self.journal.labels:
            if self._given_up:
                raise Error("its target does not answer")
            self.attach()
            yield from via_lun.wipe(self.device(LUN), self.journal.labels, self.layout.used)

    def check_link(self) -> None:
        """End a dead iSCSI session that blocks the guest's writes. Another thread calls this.

        The session is never ended while the LUN has the only copy. The writes must then wait.
        """
        with self._journal_lock:
            record = self.record
            if not (record and record.link and record.place != LUN):
                return
            if not (iscsi_initiator.is_failing(self.link.target) or self._has_stalled()):
                self._failing_since = None
                return
            self._failing_since = self._failing_since or time.monotonic()
            if time.monotonic() - self._failing_since < self.options.link_timeout:
                return
            self._given_up = True
            link = self.link
        log.emit(
            "migration", f"logging out of {link}, which does not answer", log.WARNING, self.name
        )
        try:
            iscsi_initiator.break_connection(link)
        finally:
            iscsi_initiator.log_out(link.target)

    def watch(
        self, what: str, check: Callable[[], None], is_current: Callable[[], bool] = lambda: True
    ) -> None:
        """Repeat `check` for ever, also after an error.

        Run this in a thread of its own. A failed mirror or a dead link blocks the guest's writes,
        and may block the other threads too.
        """
        last_message = None
        while True:
            time.sleep(WATCH_INTERVAL)
            try:
                if is_current():
                    check()
            except Exception as error:
                if (message := f"while watching the {what}: {cause(error)}") != last_message:
                    log.emit("migration", message, log.WARNING, self.name)
                last_message = message

    def check_mirror(self) -> None:
        """End a copy that has failed, which releases the writes that the mirror holds."""
        with self._mirror_lock:
            if self.record and self.record.hop:
                group = volumes.group_name(self.name)
                # The kernel raises an event for every failure.
                events = device_mapper.events(device_mapper.name_of(group, device_mapper.MIRROR))
                if events is not None and events == self._checked_events:
                    return
                state = device_mapper.mirror(group)
                if state and state.fault:
                    self._mirror_fault = state.fault
                    self.end_mirror()
                self._checked_events = events if state else None

    def end_mirror(self) -> None:
        with self._mirror_lock:
            if state := device_mapper.mirror(self.layout.name):
                try:
                    if state.original_lacks_writes:
                        files.write_atomically(self._missed_writes_file, f"{self.name}\n".encode())
                finally:
                    mirror.bypass(self.layout)

    def is_mirroring(self) -> bool:
        hop = self.journal.hop
        if not (hop and hop["moved"] and mirror.is_live(self.layout)):
            return False
        state = device_mapper.mirror(self.layout.name)
        is_connected = iscsi_initiator.device(self.link) and not iscsi_initiator.is_failing(
            self.link.target
        )
        return bool(state and not state.fault and is_connected)

    @operation
    def extend(self, to: str) -> None:
        """Add the device at the place `to` to the inner group, as the target of a copy."""
        old, new, uuid = self.device(self.journal.place), self.device(to), lvm.new_uuid()
        if to == LUN and self.journal.mode == VIA:
            sector = block_io.sector_size(old)
            via_lun.check_all(new, self.layout.used, sector, self.report_progress)
            self.update_journal(labels=[*self.journal.labels, uuid])
        self._mirror_fault = self._checked_events = None
        self.update_journal(hop={"to": to, "uuid": uuid, "moved": None}, fallback=None)
        lvm.InnerLvm(new, moving=True).label(new, uuid)
        mirror.extend(self.layout, old, new)

    @operation
    def start_copy(self, percent: int | None) -> int:
        """Start the mirror unless it is running, and return the number of bytes to copy."""
        hop = self._hop
        if not hop["moved"]:
            self._throttle(percent)
            moved = mirror.start(self.layout, *self._legs, hop["uuid"], bool(percent))
            self.update_journal(hop={**hop, "moved": moved.text()})
        return self.layout.used

    @operation
    def progress(self, percent: int | None) -> float:
        """Set the throttle to `percent`, and return the copy's progress from 0 to 1."""
        with self._mirror_lock:
            self._check_copy()
            self._throttle(percent)
            return mirror.progress(self.layout)

    @operation
    def pairs(self) -> list[CopiedRange]:
        """Flush the finished copy, and return the byte ranges to compare with the original."""
        mirror_throttle.restore()
        lvm.InnerLvm(self._legs[1]).flush()
        return list(self.layout.pairs(Layout.parse(self._hop["moved"])))

    @operation
    def digests(self, offset: int, length: int) -> list[str]:
        return block_io.digests(self.device(LOCAL), offset, length)

    @operation
    def compare(self, old: int, new: int, length: int) -> None:
        mirror_verify.compare(*self._legs, CopiedRange(old, new, length))

    @operation
    def commit(self) -> None:
        """Switch the guest to the new copy. The switch counts once the journal is written."""
        hop, before, new = self._hop, self.journal.layout, self._legs[1]

        def record() -> None:
            if self.progress(None) < 1:
                raise Error("a write has not reached the new copy")
            # The guest's own flushes have reached only the original.
            lvm.InnerLvm(new).flush()
            with self._journal_lock:
                self._check_copy()
                fallback = before if hop["to"] == LUN else None
                self.update_journal(
                    place=hop["to"], layout=hop["moved"], hop=None, fallback=fallback
                )

        # An early flush shortens the second one, during which the guest waits.
        lvm.InnerLvm(new).flush()
        try:
            mirror.switch(self.layout, Layout.parse(hop["moved"]), new, record)
        finally:
            # If writing the journal has failed, the file may name either copy.
            self.record = journals.load(self.paths, self.name)
            self.settle()

    def fetch(self) -> None:
        """Copy the disks from the LUN to this host's volume, without help from the other host."""
        self.extend(LOCAL)
        self.start_copy(None)
        while self.progress(None) < 1:
            time.sleep(1)
        for pair in self.pairs():
            self.compare(*pair)
        self.commit()

    @operation
    def settle(self) -> None:
        """End any copy, and leave the disks active at the place that the journal names."""
        self.update_journal(hop=None)
        mirror_throttle.restore()
        place = self.journal.place
        if place == LOCAL and self.journal.link and iscsi_initiator.is_failing(self.link.target):
            self._given_up = True
            iscsi_initiator.log_out(self.link.target)
        self.end_mirror()
        device, layout = self.device(place), self.layout
        # The copier never changes the metadata, so its rollback works on a disk that is failing.
        writes_metadata = not self.journal.uses_copier
        uuid = layout.physical_uuids[0].replace("-", "")
        if writes_metadata and lvm_label.physical_uuid(device) != uuid:
            raise Error(f"{device} is not the volume that holds the disks of {self.name}")
        mirror.map_directly(layout, device, writes_metadata)
        self._check_for_missed_writes()

    @property
    def _missed_writes_file(self) -> str:
        """This is a file and not a journal field, because 0.4.0 cannot read unknown fields."""
        return self.paths.in_state("missed-writes", self.journal.id)

    def _check_for_missed_writes(self) -> None:
        """Stop if only the unfinished copy has some writes. Any later step would destroy them."""
        if not os.path.exists(self._missed_writes_file):
            return
        journal = self.journal
        if journal.place == LUN:
            copy = f"in {', '.join(journal.volumes)}"
        else:
            copy = f"on {self.link if journal.mode == VIA else journal.peer}"
        raise NeedsAdministrator(
            f"the disks of {self.name} lack writes that failed, but that the guest was told had "
            f"succeeded; the unfinished copy {copy} has them, and is kept\n"
            "check the guest's data, and save what you need from that copy; to give the copy up, "
            f"delete {self._missed_writes_file}, and use --abort or --resume"
        )

    @property
    def _hop(self) -> dict[str, Any]:
        if not self.journal.hop:
            raise Error("no copy is under way")
        return self.journal.hop

    @property
    def _legs(self) -> tuple[str, str]:
        """Return the devices of the original and of the new copy."""
        self._check_copy()
        return self.device(self.journal.place), self.device(self._hop["to"])

    def _has_stalled(self) -> bool:
        """Whether no request has ended since the last call, as behind a full thin pool.

        Without the copier, the LUN also gets flushes, which may rightly take long.
        """
        if not self.journal.uses_copier:
            return False
        before = self._requests_done
        self._requests_done = iscsi_initiator.done_while_busy(self.link)
        return before is not None and before == self._requests_done

    def _check_copy(self) -> None:
        if self._given_up:
            silent = self.journal.peer if self.journal.uses_copier else self.link.portal
            raise Error(f"{silent} did not answer for {self.options.link_timeout} s")
        if self._mirror_fault:
            raise Error(self._mirror_fault)

    def _throttle(self, percent: int | None) -> None:
        if percent:
            mirror_throttle.set_percent(percent)
