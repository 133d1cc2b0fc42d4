"""Describes a migration's steps, and prints how far a step has come."""

from __future__ import annotations

import sys
from collections import deque

from vm_iopolicy.cli.output import printable, warn
from vm_iopolicy.migration import decision, events
from vm_iopolicy.migration.decision import Step
from vm_iopolicy.util.units import round_size

RATE_OVER = 20  # The rate is averaged over this many reports. There is one each second.
PLAIN_INTERVAL = 10  # Seconds between progress lines when the output is not a terminal.
STEPS: dict[str, str] = {
    Step.PREFLIGHT: "checking both hosts",
    Step.PREPARE: "writing both journals",
    Step.ALLOCATE: "making the destination's volumes",
    Step.EXPORT: "exporting the destination's volume",
    Step.ATTACH: "logging in to the LUN",
    Step.EXTEND: "adding the new volume to the guest's group",
    Step.MIRROR: "mirroring the guest's writes",
    Step.COPY: "copying the disks",
    Step.VERIFY: "comparing the two copies",
    Step.COMMIT: "switching to the new copy",
    Step.ACTIVATE: "activating the disks on the destination",
    Step.HANDOVER: "moving the guest",
    Step.DETACH: "logging out of the LUN",
    Step.OWN: "giving the destination the volumes and the definition",
    Step.CLEAN: "removing the guest from this host",
    Step.WAIT: "waiting for the destination to answer",
    Step.RECALL: "making sure that the destination will not run the guest",
    Step.SETTLE: "removing any mirror",
    Step.WAKE: "resuming the guest on this host",
    Step.EVICT: "destroying the guest's old instance on this host",
    Step.TAKE: "giving the destination the guest",
    Step.REPAIR: "activating the disks on the destination",
    Step.RESTORE: "putting the disks back on this host alone",
    Step.REINSTATE: "allowing starts on this host",
    Step.DISCARD: "deleting the destination's copy",
    Step.CLOSE: "closing the journal",
}
for steps, place in (decision.FETCH, "on the destination"), (decision.RETURN, "on the way back"):
    STEPS |= {s: f"{STEPS[first]}, {place}" for s, first in zip(steps, decision.COPY, strict=True)}


def describe(step: str) -> str:
    """A worker of another release may report a step that this release does not know."""
    return STEPS.get(step, step)


class Meter:
    """Prints the percentage, the rate and the remaining time."""

    def __init__(self, name: str | None = None) -> None:
        self._prefix = f"{name}: " if name else "  "
        self._seen: deque[tuple[float, int]] = deque(maxlen=RATE_OVER)
        self._in_place = sys.stderr.isatty() and not name
        self._due = 0.0

    def show(self, event: events.Event) -> None:
        now, done, total = event["at"], event["done"], event["total"]
        self._seen.append((now, done))
        then, before = self._seen[0]
        rate = (done - before) / (now - then) if now > then else 0
        line = f"{self._prefix}{100 * done // total}% of {round_size(total)}"
        if rate > 0:
            minutes, seconds = divmod(round((total - done) / rate), 60)
            line += f", {rate / 1e6:.1f} MB/s, {minutes}:{seconds:02} left"
        if self._in_place:
            print(f"\r{printable(line)}\x1b[K", end="", file=sys.stderr, flush=True)
        elif rate and now >= self._due:
            warn(line)
            self._due = now + PLAIN_INTERVAL

    def clear(self) -> None:
        if self._in_place and self._seen:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
        self._seen.clear()
        self._due = 0
