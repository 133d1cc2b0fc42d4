"""Raises a minimum for as long as it has been missed lately.

A consumer with a minimum often has no cap, and gets what the capped ones leave. Each pause of the
storage and each error in the budget then comes out of its part alone.
"""

from __future__ import annotations

from collections import defaultdict

from vm_iopolicy.governor.steering.period import Period, cost

# What was missed is made up for within about this many seconds.
SECONDS = 6.0
# A minimum is raised by at most this fraction, since a guest may be unable to use it at all.
MOST = 0.3


class Shortfalls:
    """The fraction by which the minimum of each consumer, and of each tenant, is raised."""

    def __init__(self) -> None:
        self.of_consumers: dict[str, float] = {}
        self.of_tenants: dict[str, float] = {}

    def follow(self, period: Period, wanting: set[str]) -> None:
        """Only those that want more than they get can miss a minimum."""
        used_by_tenant: dict[str, float] = defaultdict(float)
        minimums, tenant_minimums = {}, {}
        for name, each in period.consumers.items():
            if name in wanting:
                minimums[name] = cost(each.minimum)
            if each.tenant:
                used_by_tenant[each.tenant.name] += period.used[name]
                if name in wanting:
                    tenant_minimums[each.tenant.name] = cost(each.tenant.minimum)
        seconds = period.seconds
        self.of_consumers = _updated(self.of_consumers, minimums, period.used, seconds)
        self.of_tenants = _updated(self.of_tenants, tenant_minimums, used_by_tenant, seconds)


def _updated(
    before: dict[str, float], minimums: dict[str, float], used: dict[str, float], seconds: float
) -> dict[str, float]:
    return {
        name: min(MOST, max(0, before.get(name, 0) + (1 - used[name] / wanted) * seconds / SECONDS))
        for name, wanted in minimums.items()
        if wanted
    }
