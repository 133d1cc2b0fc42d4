"""Computes a physical disk's rates and shares from two samples. It does no I/O."""

from __future__ import annotations

from vm_iopolicy.engine.settings.disk_controllers import IOCOST
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.host.block.io_counters import Counts, rates
from vm_iopolicy.monitor import io_figures
from vm_iopolicy.monitor.sample import (
    GUEST,
    HOST,
    Consumer,
    Sample,
    expected_percentages,
)

BY_COST, BY_TRAFFIC = "iocost", "traffic"
# Guests' requests are counted when they begin and a disk's when they end, so the sums differ.
# A difference below this fraction of the disk's bytes is not reported as the host's I/O.
IN_FLIGHT = 0.02


class DiskShares:
    """How one physical disk was shared between two samples.

    `used` has each consumer's rates and `fractions` its fraction of the disk, both by `instance`.
    """

    def __init__(self, disk: Disk, before: Sample, after: Sample) -> None:
        self.disk, self.name = disk, disk.name
        earlier = {
            (consumer.instance, consumer.counted_by): consumer.uses.get(disk)
            for consumer in before.consumers
        }
        previous = before.disks.get(disk)
        reading, self.controller = after.disks[disk]
        self.total = rates(previous.reading if previous else None, reading)
        self.used: dict[str, Counts] = {}
        for consumer in after.consumers:
            if found := rates(
                earlier.get((consumer.instance, consumer.counted_by)), consumer.uses.get(disk)
            ):
                self.used[consumer.instance] = found
        of_host = self.used.pop(HOST, {})
        on_disk = [consumer for consumer in after.consumers if disk in consumer.competitors]
        busy = [
            consumer
            for consumer in on_disk
            if io_figures.requests(self.used.get(consumer.instance, {}))
        ]
        self.is_shown = bool(busy) or any(consumer.kind == GUEST for consumer in on_disk)
        self.wanted = expected_percentages(busy, disk)

        # The host's I/O is what remains of the total. That is known only if every guest is counted.
        is_known = all(
            self._is_accounted_for(consumer)
            for consumer in after.consumers
            if consumer.kind != HOST
        )
        rest: Counts = {}
        if self.total and is_known and not after.failures:
            for key in ("read_bytes", "write_bytes"):
                rest[key] = max(0, self.total[key] - sum(each[key] for each in self.used.values()))

        # iocost's charges show the disk's time, but only if every consumer has a cgroup.
        charges = {instance: each.get("charged", 0) for instance, each in self.used.items()}
        is_charged = all(consumer.counted_by for consumer in on_disk) and any(charges.values())
        if self.controller == IOCOST and is_charged:
            self.measure, self.fractions = (
                BY_COST,
                io_figures.fractions(charges | {HOST: of_host.get("charged", 0)}),
            )
        else:
            self.measure, self.fractions = BY_TRAFFIC, self._by_traffic(io_figures.size(rest))
        # A disk can look idle while iocost holds its guests back, so charged time counts as busy.
        self._charged = sum(charges.values()) + of_host.get("charged", 0)

        # The host gets a row only if it did I/O, and a share only if that can be measured.
        if any(of_host.values()) or io_figures.size(rest) > IN_FLIGHT * io_figures.size(
            self.total or {}
        ):
            self.used[HOST] = of_host | rest
        if HOST not in self.used or not (rest or self.measure == BY_COST):
            del self.fractions[HOST]

    @property
    def busy(self) -> float | None:
        return min(1, max(self.total["busy"], self._charged)) if self.total else None

    def _is_accounted_for(self, consumer: Consumer) -> bool:
        if self.disk in consumer.uses:
            return consumer.instance in self.used and self.disk not in consumer.spread
        return not (consumer.trouble and (self.disk in consumer.competitors or not consumer.drives))

    def _by_traffic(self, of_host: float) -> dict[str, float]:
        """Return each consumer's fraction where iocost does not account for the disk.

        The kernel splits and merges requests, so the host's fraction is based on bytes alone.
        """
        host = of_host / (of_host + sum(map(io_figures.size, self.used.values())) or 1)
        others = {
            instance: (1 - host) * part for instance, part in io_figures.shares(self.used).items()
        }
        return others | {HOST: host}
