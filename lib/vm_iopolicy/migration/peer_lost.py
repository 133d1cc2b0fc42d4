"""Resolves a migration on one host alone, when the administrator says that the other is gone."""

from __future__ import annotations

import signal
from typing import Any

from vm_iopolicy.hypervisors import detect, migration_driver
from vm_iopolicy.migration import DIRECT, LOCAL, LUN, PLAIN, VIA, locks, summary, worker_unit
from vm_iopolicy.migration import journal as journals
from vm_iopolicy.migration.decision import Step
from vm_iopolicy.migration.destination import Destination
from vm_iopolicy.migration.image import BY_QEMU
from vm_iopolicy.migration.images import old_copies
from vm_iopolicy.migration.journal import SOURCE, Journal
from vm_iopolicy.migration.source import Source
from vm_iopolicy.storage import iscsi_initiator
from vm_iopolicy.storage.iscsi_initiator import Link
from vm_iopolicy.util.errors import NeedsAdministrator, Refused
from vm_iopolicy.util.paths import Paths
from vm_iopolicy.util.threads import in_background


def resolve(paths: Paths, journal: Journal, abort: bool) -> dict[str, Any]:
    """Finish or abort the migration on this host alone, and return the command's result."""
    name, is_source = journal.name, journal.role == SOURCE
    if is_source and not abort:
        raise Refused(f"without {journal.peer} the migration cannot go on", "use --abort")
    if is_source:
        worker_unit.send(name, signal.SIGKILL)
        if journal.mode == DIRECT and journal.link:
            # The worker cannot end while it waits for the LUN.
            iscsi_initiator.log_out(Link(*journal.link).target)
    locks.claim(name)
    with locks.of_domain(paths, name):
        endpoint = (Source if is_source else Destination)(
            paths, detect.connect_for_migration(paths), name
        )
        endpoint.record = journals.load(paths, name)
        in_background(endpoint.watch, "mirror", endpoint.check_mirror)
        if isinstance(endpoint, Source):
            return _keep_on_source(endpoint)
        assert isinstance(endpoint, Destination)
        if abort:
            return summary.result(name, summary.STAYED, 0, _discard_on_destination(endpoint))
        return summary.result(name, summary.MOVED, 0, _keep_on_destination(endpoint))


def _keep_on_source(source: Source) -> dict[str, Any]:
    """Keep the guest on the source, with the newest data that the source can reach."""
    journal, message = source.journal, f"{source.name} stays on this host"
    if journal.surrendered and source.options.wipe_source:
        raise Refused(
            f"this host may have begun to zero its copy of the disks of {source.name}",
            f"{journal.peer} has the guest; when it is back, use --resume",
        )
    if journal.taken or (journal.place == LUN and journal.mode == DIRECT):
        source.evict()
        message += ", shut off, and without what it wrote on the other host's disk"
    if journal.place == LUN and journal.mode == VIA and not journal.surrendered:
        source.attach()
        source.settle()
        source.fetch()
    elif journal.place == LUN:
        source.detach()
        if not journal.fallback:
            return _keep_partial_copy(source)
        source.update_journal(place=LOCAL, layout=journal.fallback, link=None)
    source.update_journal(taken=False)
    if not journal.released:
        source.restore()
        source.wake()
        source.reinstate()
    source.close()
    return summary.result(source.name, summary.STAYED, 0, message)


def _keep_partial_copy(source: Source) -> dict[str, Any]:
    """Close the journal of a source whose own copy was partly overwritten by a copy back."""
    kept = old_copies.remove_volumes(source.journal, keep=True, wipe=False)
    source.driver.unhide_config(source.journal.manifest)
    source.close()
    message = (
        f"this host has no complete copy of the disks of {source.name}: the copy back had begun\n"
        f"the partial copy is kept as {', '.join(kept)}"
    )
    return summary.result(
        source.name, summary.STAYED, NeedsAdministrator.status, message, kept=kept
    )


def _discard_on_destination(destination: Destination) -> str:
    """Delete the destination's copy, unless it may be the only one."""
    journal = destination.journal
    if _may_be_complete(journal) and (journal.mode != VIA or journal.taken):
        raise Refused(
            f"this host may have the only copy of the disks of {destination.name}",
            "keep it with --resume; it can be deleted afterwards",
        )
    destination.discard()
    return f"nothing of {destination.name} is left on this host"


def _may_be_complete(journal: Journal) -> bool:
    """Whether the destination's copy may be complete, and so may be the only complete one."""
    is_copied = journal.fallback or journal.step == Step.ACTIVATE
    return bool(journal.taken or journal.offered or is_copied)


def _keep_on_destination(destination: Destination) -> str:
    """Make the destination the guest's owner, and return the message."""
    journal, lines = destination.journal, [f"{destination.name} now belongs to this host"]
    if not _may_be_complete(journal):
        raise Refused(
            f"the disks of {destination.name} have not arrived",
            "delete the partial copy with --abort",
        )
    if (
        not journal.taken
        and (state := destination.driver.state(destination.name)) != migration_driver.RUNNING
    ):
        by_qemu = any(image.method == BY_QEMU for image in journal.image_list)
        if (by_qemu or journal.mode == PLAIN) and state != migration_driver.PAUSED:
            lines.append("QEMU may not have finished copying its disks: check them")
        if journal.uses_copier:
            lines.append(
                "the guest may have run on the source since its disks were compared, and blocks "
                "that it was rewriting may be older than the rest: check its data"
            )
            # A recall would erase the record that the copy is complete.
            destination.driver.destroy(destination.name)
        else:
            destination.recall()
    destination.take()
    if journal.uses_copier:
        destination.publish(journal.layout)
    elif journal.mode != PLAIN:
        destination.activate(journal.layout or journal.fallback or "", repair=True)
        if destination.journal.place == LUN:
            destination.fetch()
    return "\n".join(lines + destination.own([*journal.volumes], False, journal.guest)["warnings"])
