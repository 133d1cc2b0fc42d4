"""Chooses which consumers get a cap, once it is known what each is allowed."""

from __future__ import annotations

import math

from vm_iopolicy.governor.steering.cap_sum import corrected
from vm_iopolicy.governor.steering.period import Period
from vm_iopolicy.host.cgroup.io_max import LOWEST_LIMIT

# A consumer gets a cap when it uses EXCEEDED times its part, and loses it below UNUSED of it.
EXCEEDED, UNUSED = 1.05, 0.3
# It has to do so in two periods in a row, or to use this many times its part.
FAR_EXCEEDED = 1.5
# A consumer is crowded out if it uses less than UNFILLED of its cap in so many periods in a row.
UNFILLED, UNFILLED_PERIODS = 0.85, 3
# A cap is written again when it is wrong by this fraction, and by a third of the noise.
WORTH_WRITING = 0.025


class CapChoice:
    def __init__(self) -> None:
        self.caps: dict[str, float] = {}
        self._before: dict[str, float] = {}
        self._parts: dict[str, float] = {}
        self._exceeded: set[str] = set()
        self._needless: set[str] = set()
        self._unfilled_for: dict[str, int] = {}

    def choose(
        self, period: Period, allowed: dict[str, float], noise: float, is_strict: bool
    ) -> None:
        """With `is_strict`, a consumer may not exceed its part even by a little."""
        self._parts = {name: max(LOWEST_LIMIT, rate) for name, rate in allowed.items()}
        self._before, self.caps = self.caps, {}
        exceeded, needless, unfilled_for = set(), set(), {}
        for name, part in self._parts.items():
            used, cap = period.used[name], self._before.get(name)
            if cap is None:
                if used > (1 if is_strict else EXCEEDED + noise) * part:
                    exceeded.add(name)
                    # A short burst is left alone, unless it is large and others are already capped.
                    if name in self._exceeded or (self._before and used > FAR_EXCEEDED * part):
                        self.caps[name] = part
            elif part < math.inf and used >= UNUSED * min(part, cap):
                is_wrong = abs(part - cap) > max(WORTH_WRITING, noise / 3) * cap
                self.caps[name] = part if is_wrong else cap
                if used < UNFILLED * min(part, cap):
                    unfilled_for[name] = self._unfilled_for.get(name, 0) + 1
            elif name not in period.held and name not in self._needless:
                # The storage may only have paused, and a cap that holds nothing back costs nothing.
                self.caps[name] = cap
                needless.add(name)
        self._exceeded, self._needless, self._unfilled_for = exceeded, needless, unfilled_for

    def make_sum_exact(self) -> None:
        written = {name: self._before.get(name, round(cap)) for name, cap in self.caps.items()}
        self.caps = corrected(
            written, self._parts | {name: written[name] for name in self._needless}
        )

    def leave_one_uncapped(self, wanting: set[str]) -> None:
        """With a cap on all that want more, each pause of the storage would lower the budget.

        The one that had no cap stays without, unless another is crowded out.
        """

        def claim(name: str) -> tuple[bool, bool, float, str]:
            is_crowded_out = self._unfilled_for.get(name, 0) >= UNFILLED_PERIODS
            return is_crowded_out, name not in self._before, self._parts[name], name

        if wanting and wanting <= self.caps.keys():
            del self.caps[max(wanting, key=claim)]
