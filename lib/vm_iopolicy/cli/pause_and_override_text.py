"""Describes a pause and overrides for people, in every command that shows them."""

from __future__ import annotations

import time
from datetime import datetime
from typing import Any

from vm_iopolicy.cli.output import print_lines
from vm_iopolicy.util import times


def show(report: dict[str, Any]) -> None:
    print_lines(lines(report))


def lines(report: dict[str, Any]) -> list[str]:
    """`report` needs the keys that `status_report.interventions` returns."""
    found = [of_pause(report["paused"])] if report["paused"] else []
    found += [
        f"{override['domain']}: override {_settings(override)} {until(override['until'])}"
        for override in report["overrides"]
    ]
    return found + [
        f"{override['domain']}: override {_settings(override)} ended at {override['until']}, "
        "but is still in effect"
        for override in report["unlifted"]
    ]


def of_pause(paused: dict[str, Any]) -> str:
    end = until(paused["until"]) if paused["until"] else "until you run: vm-iopolicy resume"
    reason = f" ({' '.join(paused['reason'].split())})" if paused["reason"] else ""
    effect = "drift is not repaired and no start is refused"
    return f"paused since {paused['since']}{reason}: {effect} {end}"


def until(moment: str) -> str:
    left = datetime.fromisoformat(moment).timestamp() - time.time()
    return f"until {moment} (in {times.duration(left)})"


def _settings(override: dict[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in override["settings"].items())
