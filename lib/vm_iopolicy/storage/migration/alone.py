"""Resolving a migration on one host, when the administrator says that the other is gone."""

from __future__ import annotations

import signal
from typing import Any

from vm_iopolicy.errors import Refused
from vm_iopolicy.hypervisors import mover
from vm_iopolicy.paths import Paths
from vm_iopolicy.storage import initiator
from vm_iopolicy.storage.migration import DIRECT, LOCAL, LUN, PLAIN, VIA, locks, summary, unit
from vm_iopolicy.storage.migration import journal as journals
from vm_iopolicy.storage.migration.destination import Destination
from vm_iopolicy.storage.migration.journal import SOURCE, Journal
from vm_iopolicy.storage.migration.source import Source


def resolve(paths: Paths, journal: Journal, abort: bool) -> dict[str, Any]:
    name, is_source = journal.name, journal.role == SOURCE
    if is_source and not abort:
        raise Refused(f"without {journal.peer} the migration cannot go on", "use --abort")
    if is_source:
        here = Source(paths, mover.connect(paths), name)
        here.record = journal
        _check_return(here)
        unit.send(name, signal.SIGKILL)
        if journal.mode == DIRECT and journal.link:
            # The worker cannot end while it waits for the LUN.
            initiator.log_out(here.link.target)
    locks.claim(name)
    with locks.of_domain(paths, name):
        site = (Source if is_source else Destination)(paths, mover.connect(paths), name)
        site.record = journals.load(paths, name)
        if isinstance(site, Source):
            return summary.result(name, summary.STAYED, 0, _take_back(site))
        assert isinstance(site, Destination)
        if abort:
            return summary.result(name, summary.STAYED, 0, _give_up(site))
        return summary.result(name, summary.MOVED, 0, _take_over(site))


def _check_return(here: Source) -> None:
    journal = here.journal
    if journal.place == LUN and journal.mode == DIRECT and not journal.fallback:
        raise Refused(f"this host no longer has a whole copy of the disks of {here.name}")


def _take_back(here: Source) -> str:
    journal, message = here.journal, f"{here.name} stays on this host"
    if journal.place == LUN and journal.mode == VIA and _lun_has_disks(here):
        here.settle()
        here.fetch()
    elif journal.place == LUN:
        if not journal.fallback:
            raise Refused(f"this host no longer has a whole copy of the disks of {here.name}")
        here.evict()
        here.detach()
        here.note(place=LOCAL, layout=journal.fallback, link=None, taken=False)
        message += ", shut off, and without what it wrote after the copy was committed"
    if not journal.released:
        here.restore()
        here.wake()
        here.reinstate()
    here.close()
    return message


def _lun_has_disks(here: Source) -> bool:
    """Once the destination has had the guest, it may have moved them on, and begun to wipe."""
    if here.journal.taken:
        return False
    here.attach()
    return True


def _give_up(there: Destination) -> str:
    if there.is_taken() or (there.journal.fallback and there.journal.mode == DIRECT):
        raise Refused(
            f"this host may have the only copy of the disks of {there.name}",
            "keep it with --resume; vm-iopolicy volume remove can delete it afterwards",
        )
    there.discard()
    return f"nothing of {there.name} is left on this host"


def _take_over(there: Destination) -> str:
    journal = there.journal
    if journal.mode == PLAIN:
        if not (there.is_taken() or there.mover.is_defined(there.name)):
            raise Refused(f"{there.name} has not arrived", "clear its copy with --abort")
        there.take()
    else:
        layout = journal.layout or journal.fallback
        if not layout:
            raise Refused(f"the disks of {there.name} have not arrived", "clear them with --abort")
        if not there.is_taken() and there.mover.state(there.name) != mover.RUNNING:
            there.recall()
        there.take()
        there.activate(layout, repair=True)
        if there.journal.place == LUN:
            there.fetch()
    warnings = there.own([*journal.volumes], start=False)["warnings"]
    return "\n".join([f"{there.name} now belongs to this host", *warnings])
