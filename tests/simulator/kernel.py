"""The kernel's counters, and the rate control that reads them, for both simulators."""

from collections import Counter

from vm_iopolicy.governor.counter_rates import Use
from vm_iopolicy.governor.rate.competition import CompetitionMeter
from vm_iopolicy.governor.rate.congestion import LatencyTarget
from vm_iopolicy.governor.rate.controlled_disk import HEADROOM
from vm_iopolicy.governor.rate.controller import RateController
from vm_iopolicy.governor.rate.disk_meter import DiskMeter, DiskReading
from vm_iopolicy.host.block.blockstat import TIME_RANGE, Stat
from vm_iopolicy.host.block.cost_models import PAGE


def price(model, kind, size, is_sequential=False):
    """Return the seconds that iocost charges for a request."""
    if kind not in ("read", "write"):
        return 0
    page = PAGE / model[f"{kind[0]}bps"]
    pattern = "seq" if is_sequential else "rand"
    return max(1 / model[f"{kind[0]}{pattern}iops"] - page, 0) + max(1, size // PAGE) * page


class Kernel:
    def __init__(self, model, weights, target=None, vrate=1.0):
        """`weights` are by guest."""
        self.model, self.vrate = model, vrate
        self.controller = RateController(LatencyTarget(target))
        self.changes = 0
        self.in_flight = 0
        self._meter = DiskMeter(model)
        self._competition = CompetitionMeter(lambda c: weights.get(c.rpartition("/")[2], 100))
        # The time counters begin just before they wrap around.
        self._stat = Counter(read_time=TIME_RANGE - 200_000, write_time=TIME_RANGE - 200_000)
        self._usage = self._pending_usage = 0.0
        self._uses = {}

    @property
    def limit(self):
        return self.controller.rate

    def charge(self, guest, requests, cost):
        earlier = self._uses.get(guest, Use(0, 0))
        self._uses[guest] = Use(earlier.requests + requests, earlier.cost + cost)
        # The kernel's model is scaled so that it runs at the limit under its present vrate.
        self._pending_usage += cost / (self.limit or HEADROOM)

    def end_period(self):
        self._usage += self._pending_usage
        self._pending_usage = 0.0

    def complete(self, kind, requests, size, seconds):
        """`size` and `seconds` are the sums over the requests."""
        self._stat["queued_time"] += 1000 * seconds
        if kind in ("read", "write"):
            self._stat.update(
                {f"{kind}s": requests, f"{kind}_bytes": size, f"{kind}_time": 1000 * seconds}
            )

    def control(self, now):
        """Run the governor's next one-second cycle. Return whether the limit changed."""
        before = self.limit
        uses = {f"/machine.slice/{guest}": use for guest, use in self._uses.items() if use.cost}
        self._uses = {}
        competition = self._competition.measure(uses)
        if sample := self._meter.sample(self._reading(now)):
            self.controller.observe(sample, competition)
            self.last = sample, competition
        if self.limit != before:
            self.changes += 1
            self._meter.restart(self._reading(now))
        return self.limit != before

    def _reading(self, now):
        fields = {name: round(self._stat[name]) for name in Stat._fields}
        fields |= {name: fields[name] % TIME_RANGE for name in fields if name.endswith("_time")}
        scale = (self.limit or HEADROOM) / self.vrate
        model = {key: rate * scale for key, rate in self.model.items()}
        stat = Stat(**fields | {"in_flight": self.in_flight})
        return DiskReading(now, stat, self._usage, self.vrate, model)
