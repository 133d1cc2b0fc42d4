"""Keeps count of how much of their bursts one guest's throttles have used.

QEMU forgets that whenever a throttle is written. A burst that was written again and again would
therefore never end.
"""

from __future__ import annotations

from vm_iopolicy.governor.limit_usage import counted_towards
from vm_iopolicy.host.block import io_counters
from vm_iopolicy.host.block.io_counters import Counts, Reading
from vm_iopolicy.hypervisors.libvirt.settings.iotune import REQUEST_SIZE, Iotune, bursts_in
from vm_iopolicy.service.steering.rate_sums import total_of

# A debt of this many seconds at the limit is no reason to withhold a burst. It still counts.
TOLERATED = 1.0


class BurstDebt:
    def __init__(self) -> None:
        # By the throttle, the policy's key and the limit: the last counters, and how much has been
        # used above the limit and not made up for by using less.
        self._debts: dict[tuple[str, str, int], tuple[Reading, float]] = {}

    def in_debt(
        self, throttles: dict[str, str], limits: dict[str, Iotune], readings: dict[str, Reading]
    ) -> frozenset[str]:
        """Count these readings, and return the throttles that must not be given a new burst."""
        earlier, self._debts = self._debts, {}
        for throttle in {throttles[disk] for disk in readings if limits.get(disk)}:
            for key, burst in bursts_in(limits[throttle]).items():
                now = io_counters.together(
                    each for disk, each in readings.items() if throttles.get(disk) == throttle
                )
                before, debt = earlier.get((throttle, key, burst.limit), (now, 0.0))
                if used := io_counters.rates(before, now):
                    rate = counted_towards(used, key) * qemu_factor(limits[throttle], used, key)
                    debt = max(0, debt + (rate - burst.limit) * (now.at - before.at))
                elif now.at > before.at:
                    # The counters have started again, so this is another QEMU or another disk.
                    debt = 0
                self._debts[throttle, key, burst.limit] = now, debt
        return frozenset(
            throttle
            for (throttle, _, limit), (_, debt) in self._debts.items()
            if debt > TOLERATED * limit
        )


def qemu_factor(limit: Iotune, used: Counts, key: str) -> float:
    """Return how many times QEMU counts this use. A request above the stated size is several."""
    if "iops" not in key or REQUEST_SIZE not in limit or not (total := total_of(used)).iops:
        return 1
    return max(1, total.bps / total.iops / int(limit[REQUEST_SIZE]))
