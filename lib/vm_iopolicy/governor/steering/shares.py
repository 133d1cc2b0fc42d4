"""Divides a datastore among tenants and consumers, and each tenant's part among its consumers.

The *level* is the rate for each unit of weight.
"""

from __future__ import annotations

from collections import defaultdict

from vm_iopolicy.engine.qos.fair_share import Party, level
from vm_iopolicy.governor.steering.period import Period, cost
from vm_iopolicy.governor.steering.shortfalls import Shortfalls

# Minimums may take this much of what is divided, so that the other consumers never stop.
RESERVABLE = 0.9
# A consumer that is not capped gets a little less than its part, so minimums are raised by this.
MINIMUM_MARGIN = 1.02


class Shares:
    def __init__(
        self, period: Period, demands: dict[str, float], shortfalls: Shortfalls | None = None
    ) -> None:
        missed = shortfalls or Shortfalls()
        self._alone: dict[str, Party] = {}
        self._members: dict[str, dict[str, Party]] = defaultdict(dict)
        tenants = {}
        for name, each in period.consumers.items():
            floor = (MINIMUM_MARGIN + missed.of_consumers.get(name, 0)) * cost(each.minimum)
            party = Party(each.weight, demands[name], floor)
            if each.tenant:
                tenants[each.tenant.name] = each.tenant
                self._members[each.tenant.name][name] = party
            else:
                self._alone[name] = party
        self._tenants = {}
        for name, tenant in tenants.items():
            members = self._members[name].values()
            own = (MINIMUM_MARGIN + missed.of_tenants.get(name, 0)) * cost(tenant.minimum)
            floor = max(own, sum(map(_reserved, members)))
            self._tenants[name] = Party(tenant.weight, sum(each.demand for each in members), floor)

    def level_for(self, total: float) -> float:
        """Return the level at which the total is used up, or infinity."""
        return _level(total, [*self._alone.values(), *self._tenants.values()])

    def at(self, common: float) -> dict[str, float]:
        """Return the rate that each consumer is allowed at this level."""
        allowed = {name: party.allowed(common) for name, party in self._alone.items()}
        for tenant, members in self._members.items():
            part = self._tenants[tenant].allowed(common)
            inner = _level(part, list(members.values()))
            allowed |= {name: min(part, party.allowed(inner)) for name, party in members.items()}
        return allowed


def _reserved(party: Party) -> float:
    return min(party.floor, party.demand)


def _level(total: float, parties: list[Party]) -> float:
    reserved = sum(map(_reserved, parties))
    if reserved > RESERVABLE * total:
        scale = RESERVABLE * total / reserved
        parties = [party._replace(floor=scale * _reserved(party)) for party in parties]
    return level(total, parties)
