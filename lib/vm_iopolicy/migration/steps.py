"""Performs each step of a migration, on the source, on the destination or on both."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

from vm_iopolicy.hypervisors.migration_driver import OFF, RUNNING, Manifest, Traffic
from vm_iopolicy.migration import DIRECT, LOCAL, LUN, PLAIN, PORTS, VIA, guest_transfer
from vm_iopolicy.migration.channel import Route
from vm_iopolicy.migration.decision import Step
from vm_iopolicy.migration.disk_copy import DiskCopy
from vm_iopolicy.migration.endpoint import Endpoint
from vm_iopolicy.migration.events import Reporter
from vm_iopolicy.migration.handover import Cancelled
from vm_iopolicy.migration.image import BY_QEMU, CREATED, WITH_MEMORY
from vm_iopolicy.migration.source import Source
from vm_iopolicy.migration.transport import PeerConnection, RemoteDestination
from vm_iopolicy.storage import block_io, mirror_throttle, wireguard
from vm_iopolicy.storage.lvm_metadata import CopiedRange
from vm_iopolicy.util.errors import Error, cause
from vm_iopolicy.util.threads import in_background
from vm_iopolicy.util.units import MIB

if TYPE_CHECKING:
    from vm_iopolicy.migration.destination import Destination

BATCH = 64 * MIB  # The copies are compared in pieces of this size.
POLL = 1.0  # The most seconds between two checks of a copy's progress.


@dataclass
class RunStatistics:
    """The figures and warnings that one run of the worker collects for its summary."""

    disk_bytes: int = 0
    sent_bytes: int | None = None  # The data that our copier has sent, without zeros.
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
        source.report_progress = report.progress
        self._is_cancelled = is_cancelled
        self.is_resumed = False  # The destination may have part of a copy.
        self._is_claimed = False
        self._token = ""
        self._empty_disks: list[str] = []
        self._disk_copy: DiskCopy | None = None
        self._destination_owns_disks = False
        # The lambdas delay the use of `self.destination`, which connects to the other host.
        self.actions: dict[Step, Callable[[], object]] = {
            Step.PREPARE: self._prepare,
            Step.ALLOCATE: self._allocate,
            Step.EXPORT: self._export,
            Step.ATTACH: self._attach,
            Step.EXTEND: lambda: source.extend(to=LUN),
            Step.MIRROR: self._mirror,
            Step.COPY: lambda: self._run_copier() if self._uses_copier else self._copy(source),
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
            Step.TAKE: lambda: guest_transfer.take(source, self.destination),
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
            self._token = remote.claim()
            self._is_claimed = True
        return cast("Destination", remote)

    @property
    def new_disks(self) -> dict[str, list[str]]:
        """The LVs and files that the destination creates, as arguments of `look` and `own`."""
        created = (each for each in self.source.journal.image_list if each.method in CREATED)
        files = [image.target for image in created if image.is_file]
        return {"volumes": [*self._agreed["volumes"]], "files": files}

    def disconnect(self) -> None:
        self._end_copy()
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

    @property
    def _uses_copier(self) -> bool:
        return self.source.journal.uses_copier

    def _for_destination(self, guest: Manifest) -> dict[str, Any]:
        return self.source.driver.renamed(guest, self.source.journal.renames).as_record()

    def _route(self) -> Route:
        """Return the route for channels. The destination must have been asked something before."""
        options = self.source.options
        address = None if options.encrypt else self._agreed["address"]
        return Route(options.host, self.source.name, self._token, address)

    def _raise_if_cancelled(self) -> None:
        if self._is_cancelled():
            raise Cancelled("the migration was aborted")

    def _prepare(self) -> None:
        self.source.prepare()
        journal = self.source.journal
        if self.is_resumed:
            return
        if self.source.options.trim and journal.manifest.state == RUNNING:
            try:
                self.source.driver.trim(journal.name)
            except Error as error:
                self._report.warning(f"the guest has not discarded its free space: {cause(error)}")
        self.destination.begin(
            id=journal.id,
            peer=socket.gethostname(),
            mode=journal.mode,
            guest=self._for_destination(journal.manifest),
            options=journal.options,
            volumes=self._agreed["volumes"],
            policy=self.policy,
            images=journal.images,
        )

    def _allocate(self) -> None:
        # Release 0.4.0 returns nothing.
        self._empty_disks = self.destination.allocate() or []
        if self._uses_copier:
            self._disk_copy = DiskCopy(self.source, self._route(), self._report_copy)

    def _export(self) -> None:
        agreed, address = self._agreed, self._agreed["address"]
        if self._uses_copier and self.source.options.encrypt:
            address = self._open_tunnel(address)
        found = self.destination.export(
            address=address, port=agreed["port"], client=agreed["initiator"]
        )
        self.source.record_link(found["link"], found["boot"])

    def _attach(self) -> None:
        try:
            self.source.attach()
        except Error as error:
            if self._uses_copier and self.source.options.encrypt:
                ports = f"{PORTS[-1]} to {PORTS[0]}"
                error.hint = f"the destination's firewall must let in UDP to the ports {ports}"
            raise

    def _open_tunnel(self, address: str) -> str:
        """Make a WireGuard link to this address, and return the destination's address inside it."""
        name = self.source.tunnel
        key = wireguard.create(name).key
        far = self.destination.open_tunnel(key=key, taken=wireguard.addresses_in_use())
        inner: str = far["destination"]
        wireguard.connect(name, far["source"], inner, far["key"], (address, far["port"]))
        return inner

    def _mirror(self) -> None:
        self.source.duplicate_writes()
        try:
            self.source.trace_writes()
        except OSError as error:
            self._report.warning(
                "what the guest writes after the comparison is not compared, because the kernel's "
                f"tracing cannot be used: {cause(error)}"
            )

    def _run_copier(self) -> None:
        assert self._disk_copy
        self._disk_copy.copy(self._empty_disks, self.is_resumed)
        created = (each for each in self.source.journal.image_list if each.method in CREATED)
        self.statistics.disk_bytes = sum(image.virtual_size or image.size for image in created)

    def _report_copy(self, done: int, total: int) -> None:
        self._raise_if_cancelled()
        if total:
            self._report.progress(done, total)

    def _end_copy(self) -> None:
        if copy := self._disk_copy:
            self._disk_copy = None
            copy.close()
            self.statistics.sent_bytes = (self.statistics.sent_bytes or 0) + copy.sent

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
        layout = self.source.journal.layout
        if self._uses_copier:
            self.destination.publish(layout=layout)
        else:
            self.destination.activate(layout=layout or "", repair=repair)

    def _handover(self) -> None:
        source, journal = self.source, self.source.journal
        if source.driver.state(source.name) == OFF:
            self._hand_over_disks()
            return
        source.record_offer()
        self.destination.expect(guest=self._for_destination(source.journal.manifest))
        sender = guest_transfer.GuestTransfer(
            source, self.destination, self.disconnect, self._report_traffic
        )
        assert self.connection
        if self.connection.has_channels and (self._uses_copier or journal.mode == VIA):
            transfer, resumed_at = sender.through_channels(self._route(), self._disk_copy)
        else:
            transfer, resumed_at = sender.directly()
        self._end_copy()
        if journal.mode == PLAIN and not self._uses_copier:
            self.statistics.disk_bytes = sum(v["size"] for v in journal.volumes.values())
        if transfer.stopped_at:
            self.statistics.downtime = resumed_at - transfer.stopped_at
        if transfer.sent:
            self.statistics.memory_bytes = transfer.sent

    def _hand_over_disks(self) -> None:
        """Give the destination a guest that is shut off."""
        source, journal = self.source, self.source.journal
        methods = {image.method for image in journal.image_list}
        if self._agreed["copied"] or not methods.isdisjoint((BY_QEMU, WITH_MEMORY)):
            raise Error(f"{source.name} has shut down, so QEMU cannot copy its disks")
        if self._disk_copy:
            source.check_unchanged()
            self._disk_copy.finish()
            self._end_copy()
        elif journal.mode != PLAIN:
            source.detach()
        guest_transfer.take(source, self.destination)

    def _report_traffic(self, traffic: Traffic | None) -> bool:
        """Report the hypervisor's progress, and return whether it should continue."""
        if traffic and traffic.total:
            self._report.progress(traffic.done, traffic.total)
        return not self._is_cancelled()

    def _recall(self) -> None:
        self.source.record_if_guest_is_gone()
        self.destination.recall()
        self.source.update_journal(sent=False)

    def _own(self) -> None:
        self.source.update_journal(surrendered=True)
        destination = self.destination
        assert self.connection
        if self.source.journal.mode == VIA and self.connection.has_channels:
            while progress := destination.wipe_next_part():
                self._report.progress(*progress)
        found = destination.own(
            **self.new_disks,
            start=self.source.journal.evicted,
            guest=self._for_destination(self.source.latest_manifest()),
        )
        self._destination_owns_disks, self.statistics.state = found["owned"], found["state"]
        self.statistics.warnings += [
            f"on {self.source.journal.peer}: {warning}" for warning in found["warnings"]
        ]

    def _clean(self) -> None:
        self.statistics.kept = self.source.remove_guest(
            keep=self.source.options.keep_source or not self._destination_owns_disks,
            has_run=self.statistics.state == RUNNING,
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
