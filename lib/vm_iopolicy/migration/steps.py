"""Performs each step of a migration, on the source, on the destination or on both."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

from vm_iopolicy.engine.transaction import cause
from vm_iopolicy.hypervisors.migration_driver import OFF, SendOptions, Traffic
from vm_iopolicy.migration import DIRECT, LOCAL, LUN, PLAIN
from vm_iopolicy.migration.decision import Step
from vm_iopolicy.migration.destination import Destination
from vm_iopolicy.migration.endpoint import Site
from vm_iopolicy.migration.events import Reporter
from vm_iopolicy.migration.source import Source
from vm_iopolicy.migration.transport import Remote, Wire
from vm_iopolicy.storage import block_io, mirror_throttle
from vm_iopolicy.storage.lvm_metadata import Pair
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.threads import in_background
from vm_iopolicy.util.units import MIB

BATCH = 64 * MIB  # The copies are compared in pieces of this size.
POLL = 1.0  # The most seconds between two checks of a copy's progress.


class Cancelled(Error):
    """The administrator has aborted the migration, or the host is shutting down."""

    pass


@dataclass
class Tally:
    """The figures and warnings that one run of the worker collects for its summary."""

    disk_bytes: int = 0
    memory_bytes: int | None = None
    downtime: float | None = None
    state: str | None = None  # The guest's state on the destination, once it has moved.
    kept: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Steps:
    def __init__(self, here: Source, report: Reporter, is_cancelled: Callable[[], bool]) -> None:
        self.here = here
        self.tally = Tally()
        self.wire: Wire | None = None
        self.policy: dict[str, str] | None = None
        self._report = report
        self._is_cancelled = is_cancelled
        self._is_claimed = False
        self._is_owned_there = False
        # The lambdas delay the use of `self.there`, which connects to the other host.
        self.actions: dict[Step, Callable[[], object]] = {
            Step.PREPARE: self._prepare,
            Step.ALLOCATE: lambda: self.there.allocate(),  # noqa: PLW0108
            Step.EXPORT: self._export,
            Step.ATTACH: here.attach,
            Step.EXTEND: lambda: here.extend(to=LUN),
            Step.COPY: lambda: self._copy(here),
            Step.VERIFY: lambda: self._verify(here),
            Step.COMMIT: self._commit,
            Step.ACTIVATE: lambda: self._activate(repair=False),
            Step.HANDOVER: self._handover,
            Step.DETACH: here.detach,
            Step.OWN: self._own,
            Step.CLEAN: self._clean,
            Step.EXTEND_THERE: lambda: self.there.extend(to=LOCAL),
            Step.COPY_THERE: lambda: self._copy(self.there),
            Step.VERIFY_THERE: lambda: self._verify(self.there),
            Step.COMMIT_THERE: lambda: self.there.commit(),  # noqa: PLW0108
            Step.EXTEND_BACK: lambda: here.extend(to=LOCAL),
            Step.COPY_BACK: lambda: self._copy(here),
            Step.VERIFY_BACK: lambda: self._verify(here, is_copy_back=True),
            Step.COMMIT_BACK: here.commit,
            Step.RECALL: self._recall,
            Step.SETTLE: here.settle,
            Step.WAKE: here.wake,
            Step.EVICT: here.evict,
            Step.TAKE: self._take,
            Step.REPAIR: lambda: self._activate(repair=True),
            Step.RESTORE: self._restore,
            Step.REINSTATE: self._reinstate,
            Step.DISCARD: lambda: self.there.discard(),  # noqa: PLW0108
            Step.CLOSE: here.close,
        }

    @property
    def there(self) -> Destination:
        """Return a proxy for the destination. Connect and claim the migration if necessary."""
        self.wire = self.wire or Wire(self.here.journal.peer)
        remote = Remote(self.wire, self.here.name, self.here.journal.id)
        if not self._is_claimed:
            remote.claim()
            self._is_claimed = True
        return cast(Destination, remote)

    def hang_up(self) -> None:
        if self.wire:
            self.wire.close()
        self.wire, self._is_claimed = None, False

    def perform(self, step: Step) -> None:
        self._check()
        self._report.step(step)
        self.here.note(step=step)
        self.actions[step]()

    @property
    def _terms(self) -> dict[str, Any]:
        return self.here.journal.terms

    def _check(self) -> None:
        if self._is_cancelled():
            raise Cancelled("the migration was aborted")

    def _prepare(self) -> None:
        self.here.prepare()
        journal = self.here.journal
        self.there.begin(
            id=journal.id,
            peer=socket.gethostname(),
            mode=journal.mode,
            guest=journal.guest,
            options=journal.options,
            volumes=self._terms["volumes"],
            policy=self.policy,
        )

    def _export(self) -> None:
        terms = self._terms
        found = self.there.export(
            address=terms["address"], port=terms["port"], client=terms["initiator"]
        )
        self.here.link_to(found["link"], found["boot"])

    def _copy(self, site: Site) -> None:
        governor = mirror_throttle.Governor(self.here.options.bandwidth)
        total, began = site.start_copy(percent=governor.setting), time.monotonic()
        while (part := site.progress(percent=governor.setting)) < 1:
            self._check()
            self._report.progress(int(part * total), total)
            governor.steer(time.monotonic(), int(part * total))
            left = (time.monotonic() - began) * (1 - part) / part if part else 0
            time.sleep(min(POLL, max(POLL / 10, left / 2)) if part else POLL / 4)
        self.tally.disk_bytes += total

    def _verify(self, site: Site, is_copy_back: bool = False) -> None:
        done, began = 0, time.monotonic()
        pairs = [Pair(*each) for each in site.pairs()]
        total, rate = sum(pair.length for pair in pairs), self.here.options.bandwidth
        is_direct = self.here.journal.mode == DIRECT
        for pair in pairs:
            for at, length in block_io.chunks(0, pair.length, BATCH):
                batch = Pair(pair.old + at, pair.new + at, length)
                for doubtful in self._differing(batch, is_copy_back) if is_direct else [batch]:
                    site.compare(old=doubtful.old, new=doubtful.new, length=doubtful.length)
                done += length
                site.progress(percent=None)
                self._check()
                self._report.progress(done, total)
                if rate and not is_direct:
                    time.sleep(max(0, began + done / rate - time.monotonic()))

    def _differing(self, batch: Pair, is_copy_back: bool) -> list[Pair]:
        """Return the ranges whose digests differ. Each host reads only its own disk."""
        ours, theirs = (batch.new, batch.old) if is_copy_back else (batch.old, batch.new)
        remote = in_background(self.there.digests, offset=theirs, length=batch.length)
        local = self.here.digests(ours, batch.length)
        return [
            Pair(batch.old + at, batch.new + at, size)
            for (at, size), one, other in zip(
                block_io.chunks(0, batch.length), local, remote.result(), strict=True
            )
            if one != other
        ]

    def _commit(self) -> None:
        assert self.here.journal.hop
        self.there.promise(layout=self.here.journal.hop["moved"])
        self.here.commit()

    def _activate(self, repair: bool) -> None:
        self.there.activate(layout=self.here.journal.layout or "", repair=repair)

    def _handover(self) -> None:
        here, mode, options = self.here, self.here.journal.mode, self.here.options
        if here.mover.state(here.name) == OFF:
            if mode == PLAIN and here.journal.volumes:
                raise Error(f"{here.name} has shut down, so QEMU cannot copy its disks")
            if mode != PLAIN:
                here.detach()
            self._take()
            return
        here.offer()
        self.there.expect(guest=here.journal.guest)
        # Only the destination's own export can be closed to this host's writes. In the other cases,
        # the guest must stop here before it runs there.
        is_fenced = mode == DIRECT and not options.suspend
        arriving = in_background(self._arrive, self.there) if is_fenced else None
        copied = self._terms["copied"]
        passage = SendOptions(
            options.host, self._terms["address"], options.bandwidth, options.suspend, copied
        )
        departure = here.mover.send(here.journal.portrait, passage, self._watch)
        here.note(sent=True)
        if arriving:
            resumed_at = arriving.result()
            here.note(taken=True)
        else:
            here.mover.destroy(here.name)
            resumed_at = self._take()
        if mode == PLAIN:
            self.tally.disk_bytes = sum(each["size"] for each in here.journal.volumes.values())
        if departure.stopped_at:
            self.tally.downtime = resumed_at - departure.stopped_at
        if departure.sent:
            self.tally.memory_bytes = departure.sent

    def _watch(self, traffic: Traffic | None) -> bool:
        """Report the hypervisor's progress, and return whether it should continue."""
        if traffic and traffic.total:
            self._report.progress(*traffic)
        return not self._is_cancelled()

    def _arrive(self, there: Any) -> float:
        """Resume the guest on the destination as soon as it arrives, and return the time.

        This runs in parallel with the hypervisor's last steps, which would otherwise add downtime.
        """
        there.arrive()
        # The export is now closed to this host. If the guest has not resumed here by now, it cannot
        # change the disks any more.
        if self.here.mover.may_run_on(self.here.name):
            raise Error(f"{self.here.name} may have resumed on this host during the handover")
        since: float = there.take()
        return time.monotonic() - since

    def _take(self) -> float:
        """Give the guest to the destination, and return the time at which it resumed."""
        since = self.there.take()
        resumed_at = time.monotonic() - since
        self.here.note(taken=True)
        return resumed_at

    def _recall(self) -> None:
        self.here.note_recall()
        self.there.recall()
        self.here.note(sent=False)

    def _own(self) -> None:
        self.here.note(surrendered=True)
        found = self.there.own(
            volumes=[*self._terms["volumes"]],
            start=self.here.journal.evicted,
            guest=self.here.latest().as_record(),
        )
        self._is_owned_there, self.tally.state = found["owned"], found["state"]
        self.tally.warnings += [f"on {self.here.journal.peer}: {w}" for w in found["warnings"]]

    def _clean(self) -> None:
        self.tally.kept = self.here.retire(
            self.here.options.keep_source or not self._is_owned_there
        )
        self.here.close()

    def _restore(self) -> None:
        self.tally.warnings += filter(None, [self.here.restore()])

    def _reinstate(self) -> None:
        here = self.here
        here.reinstate()
        if here.journal.evicted and here.mover.state(here.name) == OFF:
            try:
                here.mover.start(here.journal.portrait)
            except Error as error:
                self.tally.warnings.append(f"it could not be started: {cause(error)}")
