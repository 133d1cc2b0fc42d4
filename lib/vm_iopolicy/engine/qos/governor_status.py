"""Tells whether the governor is working, and whether it reports that the QoS targets are met."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence

from vm_iopolicy.engine.qos.qos_targets import (
    AdaptiveRate,
    RateSettings,
    Requested,
    Reservation,
    ReservationValue,
    SharedLimit,
    iops_by_guest,
)
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.cgroup import hierarchy, io_weight
from vm_iopolicy.util import files
from vm_iopolicy.util.knob import Target
from vm_iopolicy.util.light_typing import Any
from vm_iopolicy.util.paths import RUN_DIR

SERVICE = f"{hierarchy.TOP}/system.slice/vm-iopolicy.service/cgroup.procs"
REPORT = f"{RUN_DIR}/governor.json"
REPORT_VERSION = 1
# The governor touches its report after each successful cycle. A report that is older than this
# many seconds means that the governor is not working.
LONGEST_SILENCE = 20
# When the filesystem fills up, the governor removes its adjustments. That frees a block or two,
# which is not enough for it to continue.
FEWEST_FREE_BLOCKS = 16


def is_governed() -> bool:
    """Return whether the service, and so the governor, is running."""
    return bool(kernel_files.read_optional(SERVICE))


def report() -> dict[str, Any]:
    """Return what the governor last saw, by disk number. `PerformanceReport.report` has the fields.

    The further field `unmet` has, by cgroup, the IOPS that are left for each unmet minimum.
    """
    found = files.read_record(kernel_files.path(REPORT), REPORT_VERSION) if is_governed() else None
    disks: dict[str, Any] = (found or {}).get("disks", {})
    return disks


def shortfall(requested: Requested, key: str, targets: Sequence[Target]) -> str | None:
    """Return why the setting `key` is not being met, although all its targets are applied."""
    for knob, value in targets:
        if isinstance(knob, Reservation | SharedLimit) and (why := trouble()):
            return why
        if isinstance(knob, Reservation) and (why := _unmet_minimum(requested, knob, value)):
            return why
        if not isinstance(knob, AdaptiveRate):
            continue
        if key == "latency" and (latency := report().get(knob.scope, {}).get("latency")):
            return missed_latency(latency)
        if key.endswith("weight") and _is_behind(knob, targets):
            cause = (
                "less load does not help"
                if RateSettings.of(value).adaptive
                else "adaptive is false"
            )
            return f"unmet: requests queue in {knob.name} itself, and {cause}"
    return None


def missed_latency(microseconds: int) -> str:
    return f"unmet: requests take {microseconds / 1000:.3g} ms, and less load does not help"


def trouble(report_file: str = REPORT) -> str | None:
    """Return why the governor cannot do its work although the service runs."""
    if not is_governed():
        return None
    try:
        if os.statvfs(kernel_files.path(RUN_DIR)).f_bavail < FEWEST_FREE_BLOCKS:
            return f"the filesystem of {RUN_DIR} is full, so the governor cannot work"
        silence = time.time() - os.path.getmtime(kernel_files.path(report_file))
    except FileNotFoundError:
        return None
    if silence < LONGEST_SILENCE:
        return None
    return f"the governor has done nothing for {silence:.0f} s; see: journalctl -u vm-iopolicy"


def _unmet_minimum(requested: Requested, knob: Reservation, own: ReservationValue) -> str | None:
    if (total := sum(iops_by_guest(requested(knob)).values())) > own["of"]:
        return f"unmet: {knob.name} can now reserve only {own['of']} IOPS, but {total} are reserved"
    seen = report().get(knob.scope, {})
    if (possible := seen.get("unmet", {}).get(own["cgroup"])) is None:
        return None
    speed = f"{knob.name} runs at {seen['rate']}% of its model"
    return f"unmet: {speed}, which leaves about {possible} IOPS"


def _is_behind(rate: AdaptiveRate, targets: Sequence[Target]) -> bool:
    """Return whether the governor reports that the targets' cgroup gets less than its share."""
    own = [knob.address[0] for knob, _ in targets if isinstance(knob, io_weight.UnitWeight)]
    behind = report().get(rate.scope, {}).get("behind", ())
    # A group's weight is on its slice, which is the parent of the guests' and jobs' cgroups.
    return any(cgroup in own or cgroup.rpartition("/")[0] in own for cgroup in behind)
