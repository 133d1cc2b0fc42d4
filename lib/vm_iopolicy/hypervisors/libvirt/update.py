"""Brings one domain in line with its policy, in one transaction. For the service and the CLI."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vm_iopolicy.engine import ledger, manual_changes, transaction
from vm_iopolicy.engine.transaction import Change, Stuck
from vm_iopolicy.host import log
from vm_iopolicy.hypervisors.base import Narrow, Outcome
from vm_iopolicy.hypervisors.libvirt import NAMESPACE, knobs
from vm_iopolicy.hypervisors.libvirt.connection import Connection, Domain, translated
from vm_iopolicy.hypervisors.libvirt.inspection import Inspection, steps_of
from vm_iopolicy.state import domain_state, overflow
from vm_iopolicy.util.errors import Busy, Error, NeedsAdministrator
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.settings import HostSettings
    from vm_iopolicy.policy.store import PolicySet

JOURNAL_VERSION = 1


def is_untouched(domain: Domain, paths: Paths) -> bool:
    """Whether the domain has nothing of ours."""
    domain.refuse_if_stalled()
    return (
        domain.uuid not in ledger.Ledger(paths).claims
        and not _Journal(domain, paths).is_open()
        and not any(NAMESPACE in (xml or "") for xml in (domain.stored_xml(), domain.live_xml()))
    )


def reconcile(
    domain: Domain, policies: PolicySet, paths: Paths, reverted: bool | None = None
) -> Outcome:
    """`reverted` sets or lifts the mark that keeps a domain without its policy."""
    with translated():
        concerned = policies.concerns(domain.name, domain.uuid)
        if not concerned and is_untouched(domain, paths):
            if reverted is False:
                domain_state.set_reverted(paths, domain.uuid, False)
            return Outcome([])
        with domain_state.lock(paths, domain.uuid):
            wanted = domain_state.is_reverted(paths, domain.uuid) if reverted is None else reverted
            policy = policies.resolve(domain.name, domain.uuid, wanted)
            with domain_state.marking(paths, domain.uuid, wanted):
                return transact(domain, policy, policies.host, paths)


def withdraw(domain: Domain, paths: Paths) -> Outcome:
    """Puts back what was there before, whatever the files say, and leaves no mark."""
    with translated():
        if is_untouched(domain, paths):
            return Outcome([])
        with domain_state.lock(paths, domain.uuid):
            return transact(domain, None, {}, paths)


def release_vanished(connection: Connection, paths: Paths, clear_marks: bool = False) -> None:
    """Gives back what is held for domains that libvirt no longer knows, or that have died."""
    looked_at = ledger.now()
    known = {domain.uuid for domain in connection.domains()}
    domain_state.forget_others(paths, list(known), xen=False, clear_marks=clear_marks)
    book = ledger.Ledger(paths)
    if not book.is_empty():
        with ledger.locked(paths) as book:
            for uuid, claim in list(book.claims.items()):
                # A live process is better evidence than a daemon that has just restarted.
                if (
                    uuid not in (*known, domain_state.HOST)
                    and not claim.process
                    and not uuid.startswith(domain_state.XEN)
                ):
                    book.release(uuid, looked_at)


def transact(
    domain: Domain,
    policy: Policy | None,
    host: HostSettings,
    paths: Paths,
    narrow: Narrow | None = None,
) -> Outcome:
    """For a caller that holds the domain's lock."""
    journal = _Journal(domain, paths)
    journal.recover()
    looked_at = ledger.now()
    inspection = Inspection(domain, policy, host, paths)
    if narrow:
        inspection.spare(Inspection(domain, narrow.earlier, host, paths), narrow.repaired)
    inspection.check()
    guest, wants = inspection.guest, inspection.wants()
    changes = inspection.live_changes()
    if not (narrow and narrow.live_only):
        changes += inspection.stored_changes()
    if inspection.busy:
        if changes or not guest.process or ledger.Ledger(paths).plan(guest, wants).changes:
            raise Busy(f"the domain {inspection.busy}", "the service catches up when that is over")
        return Outcome([], inspection)
    on_host: list[Change] = []

    def finish() -> None:
        with ledger.locked(paths) as book:
            if guest.process and narrow:
                spared = manual_changes.keep(book, wants, inspection.host_settings, narrow.repaired)
                on_host.extend(book.apply(guest, spared))
            elif guest.process:
                on_host.extend(book.apply(guest, wants))
            else:
                on_host.extend(book.release(guest.uuid, looked_at))
        journal.close([])

    try:
        transaction.run_transaction(changes, journal.note, finish, journal.close)
    except (Error, OSError) as error:
        if guest.process and not guest.process.alive():
            raise Busy("the guest stopped meanwhile") from error
        raise
    if any(isinstance(change.knob, knobs.Stored) for change in changes):
        domain_state.clear_failed_start(paths, domain.uuid)
    steps = steps_of(changes + on_host)
    for step in steps:
        log.emit("changed", step.describe(), domain=domain.name)
    return Outcome(steps, inspection)


class _Journal:
    """The undo records of changes made through libvirt. A definition's outlive a reboot."""

    def __init__(self, domain: Domain, paths: Paths) -> None:
        self._domain = domain
        self._path = paths.record(domain_state.JOURNALS, domain.uuid)
        # Steps that only a newer release can undo. They stay in the file for it.
        self._unknown: list[dict[str, Any]] = []

    def is_open(self) -> bool:
        return overflow.read_record(self._path, JOURNAL_VERSION) is not None

    def note(self, changes: list[Change]) -> None:
        record = {"journal": self._unknown + [change.as_record() for change in changes]}
        overflow.write_record(self._path, JOURNAL_VERSION, record)

    def close(self, stuck: list[Stuck]) -> None:
        if stuck or self._unknown:
            self.note([each.change for each in reversed(stuck)])
        else:
            overflow.remove(self._path)

    def recover(self) -> None:
        record = overflow.read_record(self._path, JOURNAL_VERSION)
        if record is None:
            return
        known = [step for step in record["journal"] if step["knob"][0] in knobs.KNOBS]
        self._unknown = [step for step in record["journal"] if step not in known]
        if self._unknown and not known:
            return
        if busy := self._domain.occupation():
            raise Busy(f"the domain {busy}")
        begun = []
        for step in known:
            kind, *address = step["knob"]
            knob = knobs.KNOBS[kind](self._domain, *address)
            begun.append(Change(knob, step["before"], step["after"]))
        # A definition carries its own originals. For a live value this record is the only copy.
        stuck = [each for each in transaction.undo(begun) if each.change.knob.kind != "definition"]
        self.close(stuck)
        if stuck:
            raise NeedsAdministrator(
                f"an earlier change cannot be put back: {'; '.join(each.cause for each in stuck)}",
                "remove the cause, or restart the guest",
            )
        name = self._domain.name
        log.emit("recovered", "undid the changes of an interrupted run", log.WARNING, name)
