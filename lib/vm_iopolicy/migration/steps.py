"""Performs each step of a migration, on the source, on the destination or on both."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

from vm_iopolicy.hypervisors.migration_driver import OFF, SendOptions, Traffic
from vm_iopolicy.migration import DIRECT, LOCAL, LUN, PLAIN
from vm_iopolicy.migration.decision import Step
from vm_iopolicy.migration.destination import Destination
from vm_iopolicy.migration.endpoint import Endpoint
from vm_iopolicy.migration.events import Reporter
from vm_iopolicy.migration.source import Source
from vm_iopolicy.migration.transport import PeerConnection, RemoteDestination
from vm_iopolicy.storage import block_io, mirror_throttle
from vm_iopolicy.storage.lvm_metadata import CopiedRange
from vm_iopolicy.util.errors import Error, cause
from vm_iopolicy.util.threads import in_background
from vm_iopolicy.util.units import MIB

BATCH = 64 * MIB  # The copies are compared in pieces of this size.
POLL = 1.0  # The most seconds between two checks of a copy's progress.


class Cancelled(Error):
    """The administrator has aborted the migration, or the host is shutting down."""


@dataclass
class RunStatistics:
    """The figures and warnings that one run of the worker collects for its summary."""

    disk_bytes: int = 0
    memory_bytes: int | None = None
    downtime: float | None = None
    state: str | None = None  # The guest's state on the destination, once it has moved.
    kept: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Steps:
    def __init__(self, source: Source, report: Reporter, is_cancelled: Callable[[], bool]) -> None:
        self.source = source
        self.statistics = RunStatistics()
        self.connection: PeerConnection | None = None
        self.policy: dict[str, str] | None = None
        self._report = report
        self._is_cancelled = is_cancelled
        self._is_claimed = False
        self._destination_owns_disks = False
        # The lambdas delay the use of `self.destination`, which connects to the other host.
        self.actions: dict[Step, Callable[[], object]] = {
            Step.PREPARE: self._prepare,
            Step.ALLOCATE: lambda: self.destination.allocate(),  # noqa: PLW0108
            Step.EXPORT: self._export,
            Step.ATTACH: source.attach,
            Step.EXTEND: lambda: source.extend(to=LUN),
            Step.COPY: lambda: self._copy(source),
            Step.VERIFY: lambda: self._verify(source),
            Step.COMMIT: self._commit,
            Step.ACTIVATE: lambda: self._activate(repair=False),
            Step.HANDOVER: self._handover,
            Step.DETACH: source.detach,
            Step.OWN: self._own,
            Step.CLEAN: self._clean,
            Step.EXTEND_THERE: lambda: self.destination.extend(to=LOCAL),
            Step.COPY_THERE: lambda: self._copy(self.destination),
            Step.VERIFY_THERE: lambda: self._verify(self.destination),
            Step.COMMIT_THERE: lambda: self.destination.commit(),  # noqa: PLW0108
            Step.EXTEND_BACK: lambda: source.extend(to=LOCAL),
            Step.COPY_BACK: lambda: self._copy(source),
            Step.VERIFY_BACK: lambda: self._verify(source, is_copy_back=True),
            Step.COMMIT_BACK: source.commit,
            Step.RECALL: self._recall,
            Step.SETTLE: source.settle,
            Step.WAKE: source.wake,
            Step.EVICT: source.evict,
            Step.TAKE: self._take,
            Step.REPAIR: lambda: self._activate(repair=True),
            Step.RESTORE: self._restore,
            Step.REINSTATE: self._reinstate,
            Step.DISCARD: lambda: self.destination.discard(),  # noqa: PLW0108
            Step.CLOSE: source.close,
        }

    @property
    def destination(self) -> Destination:
        """Return a proxy for the destination. Connect and claim the migration if necessary."""
        self.connection = self.connection or PeerConnection(self.source.journal.peer)
        remote = RemoteDestination(self.connection, self.source.name, self.source.journal.id)
        if not self._is_claimed:
            remote.claim()
            self._is_claimed = True
        return cast(Destination, remote)

    def disconnect(self) -> None:
        if self.connection:
            self.connection.close()
        self.connection, self._is_claimed = None, False

    def perform(self, step: Step) -> None:
        self._raise_if_cancelled()
        self._report.step(step)
        self.source.update_journal(step=step)
        self.actions[step]()

    @property
    def _agreed(self) -> dict[str, Any]:
        """The results of the preflight, as the journal has them."""
        return self.source.journal.terms

    def _raise_if_cancelled(self) -> None:
        if self._is_cancelled():
            raise Cancelled("the migration was aborted")

    def _prepare(self) -> None:
        self.source.prepare()
        journal = self.source.journal
        self.destination.begin(
            id=journal.id,
            peer=socket.gethostname(),
            mode=journal.mode,
            guest=journal.guest,
            options=journal.options,
            volumes=self._agreed["volumes"],
            policy=self.policy,
        )

    def _export(self) -> None:
        agreed = self._agreed
        found = self.destination.export(
            address=agreed["address"], port=agreed["port"], client=agreed["initiator"]
        )
        self.source.record_link(found["link"], found["boot"])

    def _copy(self, endpoint: Endpoint) -> None:
        throttle = mirror_throttle.ThrottleController(self.source.options.bandwidth)
        total, began = endpoint.start_copy(percent=throttle.setting), time.monotonic()
        while (part := endpoint.progress(percent=throttle.setting)) < 1:
            self._raise_if_cancelled()
            self._report.progress(int(part * total), total)
            throttle.update(time.monotonic(), int(part * total))
            left = (time.monotonic() - began) * (1 - part) / part if part else 0
            time.sleep(min(POLL, max(POLL / 10, left / 2)) if part else POLL / 4)
        self.statistics.disk_bytes += total

    def _verify(self, endpoint: Endpoint, is_copy_back: bool = False) -> None:
        done, began = 0, time.monotonic()
        pairs = [CopiedRange(*fields) for fields in endpoint.pairs()]
        total, rate = sum(pair.length for pair in pairs), self.source.options.bandwidth
        is_direct = self.source.journal.mode == DIRECT
        for pair in pairs:
            for at, length in block_io.chunks(0, pair.length, BATCH):
                batch = CopiedRange(pair.old + at, pair.new + at, length)
                for differing in self._differing(batch, is_copy_back) if is_direct else [batch]:
                    endpoint.compare(old=differing.old, new=differing.new, length=differing.length)
                done += length
                endpoint.progress(percent=None)
                self._raise_if_cancelled()
                self._report.progress(done, total)
                if rate and not is_direct:
                    time.sleep(max(0, began + done / rate - time.monotonic()))

    def _differing(self, batch: CopiedRange, is_copy_back: bool) -> list[CopiedRange]:
        """Return the ranges whose digests differ. Each host reads only its own disk."""
        ours, theirs = (batch.new, batch.old) if is_copy_back else (batch.old, batch.new)
        remote = in_background(self.destination.digests, offset=theirs, length=batch.length)
        local = self.source.digests(ours, batch.length)
        return [
            CopiedRange(batch.old + at, batch.new + at, size)
            for (at, size), one, other in zip(
                block_io.chunks(0, batch.length), local, remote.result(), strict=True
            )
            if one != other
        ]

    def _commit(self) -> None:
        assert self.source.journal.hop
        self.destination.promise(layout=self.source.journal.hop["moved"])
        self.source.commit()

    def _activate(self, repair: bool) -> None:
        self.destination.activate(layout=self.source.journal.layout or "", repair=repair)

    def _handover(self) -> None:
        source, mode, options = self.source, self.source.journal.mode, self.source.options
        if source.driver.state(source.name) == OFF:
            if mode == PLAIN and source.journal.volumes:
                raise Error(f"{source.name} has shut down, so QEMU cannot copy its disks")
            if mode != PLAIN:
                source.detach()
            self._take()
            return
        source.record_offer()
        self.destination.expect(guest=source.journal.guest)
        # Only the destination's own export can be closed to this host's writes. In the other cases,
        # the guest must stop here before it runs there.
        is_fenced = mode == DIRECT and not options.suspend
        arriving = in_background(self._take_on_arrival, self.destination) if is_fenced else None
        copied = self._agreed["copied"]
        send_options = SendOptions(
            options.host, self._agreed["address"], options.bandwidth, options.suspend, copied
        )
        transfer = source.driver.send(source.journal.manifest, send_options, self._report_traffic)
        source.update_journal(sent=True)
        if arriving:
            resumed_at = arriving.result()
            source.update_journal(taken=True)
        else:
            source.driver.destroy(source.name)
            resumed_at = self._take()
        if mode == PLAIN:
            self.statistics.disk_bytes = sum(v["size"] for v in source.journal.volumes.values())
        if transfer.stopped_at:
            self.statistics.downtime = resumed_at - transfer.stopped_at
        if transfer.sent:
            self.statistics.memory_bytes = transfer.sent

    def _report_traffic(self, traffic: Traffic | None) -> bool:
        """Report the hypervisor's progress, and return whether it should continue."""
        if traffic and traffic.total:
            self._report.progress(*traffic)
        return not self._is_cancelled()

    def _take_on_arrival(self, destination: Any) -> float:
        """Resume the guest on the destination as soon as it arrives, and return the time.

        This runs in parallel with the hypervisor's last steps, which would otherwise add downtime.
        """
        destination.arrive()
        # The export is now closed to this host. If the guest has not resumed here by now, it cannot
        # change the disks any more.
        if self.source.driver.may_have_resumed(self.source.name):
            raise Error(f"{self.source.name} may have resumed on this host during the handover")
        since: float = destination.take()
        return time.monotonic() - since

    def _take(self) -> float:
        """Give the guest to the destination, and return the time at which it resumed."""
        since = self.destination.take()
        resumed_at = time.monotonic() - since
        self.source.update_journal(taken=True)
        return resumed_at

    def _recall(self) -> None:
        self.source.record_if_guest_is_gone()
        self.destination.recall()
        self.source.update_journal(sent=False)

    def _own(self) -> None:
        self.source.update_journal(surrendered=True)
        found = self.destination.own(
            volumes=[*self._agreed["volumes"]],
            start=self.source.journal.evicted,
            guest=self.source.latest_manifest().as_record(),
        )
        self._destination_owns_disks, self.statistics.state = found["owned"], found["state"]
        self.statistics.warnings += [
            f"on {self.source.journal.peer}: {warning}" for warning in found["warnings"]
        ]

    def _clean(self) -> None:
        self.statistics.kept = self.source.remove_guest(
            self.source.options.keep_source or not self._destination_owns_disks
        )
        self.source.close()

    def _restore(self) -> None:
        self.statistics.warnings += filter(None, [self.source.restore()])

    def _reinstate(self) -> None:
        source = self.source
        source.reinstate()
        if source.journal.evicted and source.driver.state(source.name) == OFF:
            try:
                source.driver.start(source.journal.manifest)
            except Error as error:
                self.statistics.warnings.append(f"the guest could not be started: {cause(error)}")
