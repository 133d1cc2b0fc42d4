"""A pause and overrides in words, for the commands that show them."""

from __future__ import annotations

import time
from datetime import datetime
from typing import Any

from vm_iopolicy.cli.output import printable
from vm_iopolicy.util import times


def show(report: dict[str, Any]) -> None:
    for line in lines(report):
        print(printable(line))


def lines(report: dict[str, Any]) -> list[str]:
    """Of a report that has the members of `standing.interventions`."""
    found = [of_pause(report["paused"])] if report["paused"] else []
    found += [
        f"{each['domain']}: override {_settings(each)} {until(each['until'])}"
        for each in report["overrides"]
    ]
    return found + [
        f"{each['domain']}: override {_settings(each)} ended at {each['until']}, "
        "and is not lifted yet"
        for each in report["unlifted"]
    ]


def of_pause(paused: dict[str, Any]) -> str:
    end = until(paused["until"]) if paused["until"] else "until: vm-iopolicy resume"
    reason = f" ({' '.join(paused['reason'].split())})" if paused["reason"] else ""
    return f"paused since {paused['since']}{reason}: no repairs and no refusals {end}"


def until(moment: str) -> str:
    left = datetime.fromisoformat(moment).timestamp() - time.time()
    return f"until {moment} (in {times.period(left)})"


def _settings(override: dict[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in override["settings"].items())
