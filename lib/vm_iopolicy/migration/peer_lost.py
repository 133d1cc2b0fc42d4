"""Resolves a migration on one host alone, when the administrator says that the other is gone."""

from __future__ import annotations

import signal
from typing import Any

from vm_iopolicy.hypervisors import detect, migration_driver
from vm_iopolicy.migration import DIRECT, LOCAL, LUN, PLAIN, VIA, locks, summary, unit
from vm_iopolicy.migration import journal as journals
from vm_iopolicy.migration.destination import Destination
from vm_iopolicy.migration.journal import SOURCE, Journal
from vm_iopolicy.migration.source import Source
from vm_iopolicy.storage import iscsi_initiator
from vm_iopolicy.storage.iscsi_initiator import Link
from vm_iopolicy.util.errors import NeedsAdministrator, Refused
from vm_iopolicy.util.paths import Paths
from vm_iopolicy.util.threads import in_background


def resolve(paths: Paths, journal: Journal, abort: bool) -> dict[str, Any]:
    name, is_source = journal.name, journal.role == SOURCE
    if is_source and not abort:
        raise Refused(f"without {journal.peer} the migration cannot go on", "use --abort")
    if is_source:
        unit.send(name, signal.SIGKILL)
        if journal.mode == DIRECT and journal.link:
            # The worker cannot end while it waits for the LUN.
            iscsi_initiator.log_out(Link(*journal.link).target)
    locks.claim(name)
    with locks.of_domain(paths, name):
        site = (Source if is_source else Destination)(
            paths, detect.connect_for_migration(paths), name
        )
        site.record = journals.load(paths, name)
        in_background(site.watch_mirror)
        if isinstance(site, Source):
            return _take_back(site)
        assert isinstance(site, Destination)
        if abort:
            return summary.result(name, summary.STAYED, 0, _give_up(site))
        return summary.result(name, summary.MOVED, 0, _take_over(site))


def _take_back(here: Source) -> dict[str, Any]:
    """Keep the guest on the source, with the newest data that the source can reach."""
    journal, message = here.journal, f"{here.name} stays on this host"
    if journal.taken or (journal.place == LUN and journal.mode == DIRECT):
        here.evict()
        message += ", shut off, and without what it wrote on the other host's disk"
    if journal.place == LUN and journal.mode == VIA and not journal.surrendered:
        here.attach()
        here.settle()
        here.fetch()
    elif journal.place == LUN:
        here.detach()
        if not journal.fallback:
            return _give_up_disks(here)
        here.note(place=LOCAL, layout=journal.fallback, link=None)
    here.note(taken=False)
    if not journal.released:
        here.restore()
        here.wake()
        here.reinstate()
    here.close()
    return summary.result(here.name, summary.STAYED, 0, message)


def _give_up_disks(here: Source) -> dict[str, Any]:
    """Close the journal of a source whose own copy was partly overwritten by a copy back."""
    kept = here.dispose(keep=True)
    here.mover.reveal(here.journal.portrait)
    here.close()
    message = (
        f"this host has no whole copy of the disks of {here.name}: the copy back had begun\n"
        f"what there is of them is kept as {', '.join(kept)}"
    )
    return summary.result(here.name, summary.STAYED, NeedsAdministrator.status, message, kept=kept)


def _give_up(there: Destination) -> str:
    """Delete the destination's copy, unless it may be the only one."""
    if _may_be_whole(there.journal) and (there.journal.mode != VIA or there.journal.taken):
        raise Refused(
            f"this host may have the only copy of the disks of {there.name}",
            "keep it with --resume; it can be deleted afterwards",
        )
    there.discard()
    return f"nothing of {there.name} is left on this host"


def _may_be_whole(journal: Journal) -> bool:
    return bool(journal.taken or journal.offered or journal.fallback)


def _take_over(there: Destination) -> str:
    """Keep the guest on the destination."""
    journal, lines = there.journal, [f"{there.name} now belongs to this host"]
    if not _may_be_whole(journal):
        raise Refused(f"the disks of {there.name} have not arrived", "clear them with --abort")
    if not journal.taken and (state := there.mover.state(there.name)) != migration_driver.RUNNING:
        if journal.mode == PLAIN and state != migration_driver.PAUSED:
            lines.append("QEMU may not have finished copying its disks: check them")
        there.recall()
    there.take()
    if journal.mode != PLAIN:
        there.activate(journal.layout or journal.fallback or "", repair=True)
        if there.journal.place == LUN:
            there.fetch()
    return "\n".join(lines + there.own([*journal.volumes], False, journal.guest)["warnings"])
