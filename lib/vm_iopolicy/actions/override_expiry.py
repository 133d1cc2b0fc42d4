"""Takes overrides off a domain once they have ended. For the service and the commands."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from vm_iopolicy.engine.findings import DRIFTED
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.host import log
from vm_iopolicy.hypervisors.base import Domain, Narrow, Outcome
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.state import domain_state
from vm_iopolicy.util.errors import Busy, Error, Refused
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.store import PolicySet


def remove_ended(domain: Domain, policies: PolicySet, paths: Paths) -> Outcome:
    """If this fails they stay on record, for the next try."""
    if not records.has_ended_in_place(paths, domain.name):
        return Outcome([])
    with domain_state.lock(paths, domain.key), domain.access():
        recorded = records.of(paths, domain.name)
        kept = records.in_force(recorded)
        if kept == recorded:
            return Outcome([])
        base = beneath(domain, policies, paths)
        before, after = policies.overlay(base, recorded), policies.overlay(base, kept)
        try:
            outcome = change(domain, before, after, policies, paths)
        except Busy:
            raise
        except (Error, OSError):
            # A definition that cannot be stored, as on a full filesystem, must not keep a cap on.
            with suppress(Error, OSError):
                domain.transact(after, policies.host, paths, Narrow(before, frozenset(), True))
            raise
        records.save(paths, domain.name, kept)
    ended = " ".join(str(each) for each in recorded if each not in kept)
    log.emit("lifted", f"the override has ended: {ended}", domain=domain.name)
    return outcome


def end_early(domain: Domain, paths: Paths, keys: list[str]) -> None:
    """All of its overrides, if there are no keys. `remove_ended` does the rest."""
    with domain_state.lock(paths, domain.key):
        recorded = records.of(paths, domain.name)
        records.save(paths, domain.name, records.ended(recorded, keys))


def forget_others(paths: Paths, known: set[str]) -> None:
    """A domain that has gone, as to another host, has nothing to be lifted."""
    for name, recorded in records.everything(paths)[0].items():
        if name not in known and not records.in_force(recorded):
            records.save(paths, name, [])


def beneath(domain: Domain, policies: PolicySet, paths: Paths) -> Policy | None:
    """Raises Refused if the domain holds more than can be salvaged from files at fault."""
    if domain_state.is_reverted(paths, domain.key):
        return None
    try:
        return policies.of_files(domain.name, domain.uuid)
    except Refused as error:
        fault = error.message.partition("\n")[0]
    base = policies.salvage(domain.name, domain.uuid)
    recorded = records.of(paths, domain.name)
    known = policies.overlay(base, recorded)
    inspection, book = domain.inspect(known, policies.host, paths), Ledger(paths)
    found = inspection.findings(book) + inspection.leftover_settings(book)
    drifted = [each.key for each in found if each.state == DRIFTED]
    if keys := drifted or policies.hidden(domain.name, domain.uuid, base, recorded):
        raise Refused(
            f"its files are at fault, and without them {', '.join(keys)} would change: {fault}",
            "mend the files first; vm-iopolicy check names every fault",
        )
    return base


def change(
    domain: Domain,
    before: Policy | None,
    after: Policy | None,
    policies: PolicySet,
    paths: Paths,
    repaired: frozenset[str] = frozenset(),
) -> Outcome:
    """Only what differs between the two, and the `repaired` keys: there may be a pause."""
    return domain.transact(after, policies.host, paths, Narrow(before, repaired))
