"""Showing what a migration's worker does. Ctrl-C ends only that."""

from __future__ import annotations

import sys
from collections import deque
from typing import Any

from vm_iopolicy.cli.output import printable, warn
from vm_iopolicy.migration import events, summary, unit
from vm_iopolicy.migration import journal as journals
from vm_iopolicy.migration.options import Options
from vm_iopolicy.util.errors import NeedsAdministrator
from vm_iopolicy.util.paths import Paths
from vm_iopolicy.util.units import round_size

INTERRUPTED = 130
RATE_OVER = 20  # Reports, of which there is one a second.
PLAIN_INTERVAL = 10  # Seconds between lines, where they cannot replace one another.
STEPS = {
    "preflight": "checking both hosts",
    "prepare": "writing both journals",
    "allocate": "making the destination's volumes",
    "export": "exporting the destination's volume",
    "attach": "logging in to the LUN",
    "extend": "adding the new volume to the guest's group",
    "copy": "copying the disks",
    "verify": "comparing the two copies",
    "commit": "switching to the new copy",
    "activate": "activating the disks on the destination",
    "handover": "moving the guest",
    "detach": "logging out of the LUN",
    "own": "giving the destination the volumes and the definition",
    "clean": "clearing this host",
    "wait": "waiting for the destination to answer",
    "recall": "making sure that the destination will not run the guest",
    "settle": "taking down any mirror",
    "wake": "letting the guest run on",
    "evict": "ending what is left of the guest here",
    "take": "giving the destination the guest",
    "repair": "activating the disks on the destination",
    "restore": "putting the disks back on this host alone",
    "reinstate": "allowing starts on this host",
    "discard": "deleting the destination's copy",
    "close": "closing the journal",
}
WAYS = {"": "", "there": ", on the destination", "back": ", on the way back"}


def describe(step: str) -> str:
    verb, _, way = step.partition("-")
    return STEPS.get(verb, verb) + WAYS.get(way, "")


def migrate(
    paths: Paths, name: str, options: Options | None, abort: bool = False
) -> dict[str, Any]:
    try:
        unit.launch(paths, name, options._asdict() if options else None, abort)
    except KeyboardInterrupt:
        return _left_running(name)
    return follow(paths, name)


def follow(paths: Paths, name: str) -> dict[str, Any]:
    meter, said = Meter(), set()
    try:
        for event in events.follow(name):
            if event["kind"] == "progress":
                meter.show(event)
                continue
            meter.clear()
            if event["kind"] == "step":
                warn(f"{name}: {describe(event['step'])}")
            elif event["kind"] == "warning":
                warn(f"{name}: warning: {event['message']}")
                said.add(event["message"])
            elif event["kind"] == "result":
                result: dict[str, Any] = event["result"]
                for warning in result["warnings"]:
                    if warning not in said:
                        warn(f"{name}: warning: {warning}")
                return result
    except KeyboardInterrupt:
        return _left_running(name)
    finally:
        meter.clear()
    lines = [
        "the migration's worker has ended without a result; journalctl -t vm-iopolicy may say why"
    ]
    if journal := journals.load(paths, name):
        lines += [summary.situation(journal), f"hint: {journal.advice()}"]
    return summary.result(name, summary.UNRESOLVED, NeedsAdministrator.status, "\n".join(lines))


class Meter:
    def __init__(self) -> None:
        self._seen: deque[tuple[float, int]] = deque(maxlen=RATE_OVER)
        self._in_place = sys.stderr.isatty()
        self._due = 0.0

    def show(self, event: events.Event) -> None:
        now, done, total = event["at"], event["done"], event["total"]
        self._seen.append((now, done))
        then, before = self._seen[0]
        rate = (done - before) / (now - then) if now > then else 0
        line = f"  {100 * done // total}% of {round_size(total)}"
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


def _left_running(name: str) -> dict[str, Any]:
    message = (
        f"the migration of {name} goes on in the background\n"
        f"to follow it: vm-iopolicy migrate --resume {name}\n"
        f"to end it, with the guest on this host: vm-iopolicy migrate --abort {name}"
    )
    return summary.result(name, summary.UNRESOLVED, INTERRUPTED, message)
