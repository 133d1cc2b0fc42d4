"""Stores the undo records of the changes that are made to one domain through libvirt."""

from __future__ import annotations

from typing import Any

from vm_iopolicy.engine import transaction
from vm_iopolicy.engine.transaction import Change, Stuck
from vm_iopolicy.host import log
from vm_iopolicy.hypervisors.base import UpdateJournal
from vm_iopolicy.hypervisors.libvirt import knobs
from vm_iopolicy.hypervisors.libvirt.connection import DomainHandle
from vm_iopolicy.state import disk_full_fallback, domain_files
from vm_iopolicy.util.errors import Busy, NeedsAdministrator
from vm_iopolicy.util.paths import Paths

JOURNAL_VERSION = 1


class QemuJournal(UpdateJournal):
    """The records are kept on disk, because a change to a definition outlasts a reboot."""

    def __init__(self, domain: DomainHandle, paths: Paths) -> None:
        self._domain = domain
        self._path = paths.record(domain_files.JOURNALS, domain.uuid)
        # Steps that only a newer release can undo. They stay in the file for it.
        self._unknown: list[dict[str, Any]] = []

    def is_open(self) -> bool:
        return disk_full_fallback.read_record(self._path, JOURNAL_VERSION) is not None

    def note(self, changes: list[Change]) -> None:
        record = {"journal": self._unknown + [change.as_record() for change in changes]}
        disk_full_fallback.write_record(self._path, JOURNAL_VERSION, record)

    def close(self, stuck: list[Stuck]) -> None:
        if stuck or self._unknown:
            self.note([failure.change for failure in reversed(stuck)])
        else:
            disk_full_fallback.remove(self._path)

    def recover(self) -> None:
        record = disk_full_fallback.read_record(self._path, JOURNAL_VERSION)
        if record is None:
            return
        known = [step for step in record["journal"] if step["knob"][0] in knobs.KNOBS]
        self._unknown = [step for step in record["journal"] if step not in known]
        if self._unknown and not known:
            return
        if busy := self._domain.why_unchangeable():
            raise Busy(f"the domain {busy}")
        begun = []
        for step in known:
            kind, *address = step["knob"]
            knob = knobs.KNOBS[kind](self._domain, *address)
            begun.append(Change(knob, step["before"], step["after"]))
        # A stored definition that cannot be put back is dropped from the journal: its <metadata>
        # has the original values, so a later run can still restore them. A running guest's value
        # that cannot be put back stays, because the journal may have the only copy of the original.
        stuck = [
            failure
            for failure in transaction.undo(begun)
            if failure.change.knob.kind != "definition"
        ]
        self.close(stuck)
        if stuck:
            causes = "; ".join(failure.cause for failure in stuck)
            raise NeedsAdministrator(
                f"an earlier change cannot be put back: {causes}",
                "remove the cause, or restart the guest",
            )
        name = self._domain.name
        log.emit("recovered", "undid the changes of an interrupted run", log.WARNING, name)
