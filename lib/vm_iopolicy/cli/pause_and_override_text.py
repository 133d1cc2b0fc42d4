"""Describes a pause and overrides for people, in every command that shows them."""

from __future__ import annotations

import time
from datetime import datetime
from typing import Any

from vm_iopolicy.cli.output import print_lines
from vm_iopolicy.util import times

NO_SERVICE = "vm-iopolicy.service is not running, so the override will not end on time"


def show(report: dict[str, Any]) -> None:
    print_lines(lines(report))


def lines(report: dict[str, Any]) -> list[str]:
    """`report` needs the keys that `status_report.interventions` returns."""
    found = [of_pause(report["paused"])] if report["paused"] else []
    found += [
        f"{_owner(each)}: override {_settings(each)} {until(each['until'])}{_reason(each)}"
        for each in [*report.get("group_overrides", []), *report["overrides"]]
    ]
    return found + [
        f"{override['domain']}: override {_settings(override)} ended at {override['until']}, "
        "but is still in effect"
        for override in report["unlifted"]
    ]


def of_pause(paused: dict[str, Any]) -> str:
    end = until(paused["until"]) if paused["until"] else "until you run: vm-iopolicy resume"
    effect = "drift is not repaired and no start is refused"
    return f"paused since {paused['since']}{_reason(paused)}: {effect} {end}"


def until(moment: str) -> str:
    left = datetime.fromisoformat(moment).timestamp() - time.time()
    return f"until {moment} (in {times.duration(left)})"


def _reason(record: dict[str, Any]) -> str:
    return f" ({' '.join(record['reason'].split())})" if record["reason"] else ""


def _owner(override: dict[str, Any]) -> str:
    return f"group {override['group']}" if "group" in override else str(override["domain"])


def _settings(override: dict[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in override["settings"].items())
