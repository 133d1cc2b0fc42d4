"""What the service's governor is to see to. These are entries in the ledger, and nothing more."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from vm_iopolicy.host import kernel
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.host.cgroup import hierarchy, io_weight
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.knob import Knob, Target, Value
from vm_iopolicy.util.paths import RUN_DIR

SERVICE = f"{hierarchy.TOP}/system.slice/vm-iopolicy.service/cgroup.procs"
REPORT = f"{RUN_DIR}/governor.json"
REPORT_VERSION = 1
# The governor touches its report in each round that goes well. In seconds.
LONGEST_SILENCE = 20
# Lifting its adjustments frees a block or two, which is too little for the governor to go on.
FEWEST_FREE_BLOCKS = 16


class QosTarget(Knob):
    """Address: a name for people, then a disk's number and sequence number, or a cgroup."""

    ledger_only = True
    title = ""

    @classmethod
    def of(cls, disk: Disk) -> Knob:
        return cls(disk.name, disk.number, disk.sequence)

    def describe(self) -> str:
        return f"{self.title} {self.address[0]}"

    def exists(self) -> bool:
        return True

    def read(self) -> None:
        return None

    def matches(self, found: Value, wanted: Value) -> bool:
        return True


class Pacing(NamedTuple):
    adaptive: bool = True  # Otherwise the governor only watches the disk.
    latency: int | None = None  # The configured target, in microseconds.

    @classmethod
    def of(cls, value: Value) -> Pacing:
        """Version 0.4.0 stored `True`."""
        fields = value if isinstance(value, dict) else {}
        return cls(fields.get("adaptive", True), fields.get("latency"))


class AdaptiveRate(QosTarget):
    """iocost's rate on the disk is to follow its real speed. Value: the fields of `Pacing`."""

    kind = "pace"
    title = "the rate control of"


class SharedLimit(QosTarget):
    """A limit on a cgroup, to be divided among those in it.

    Value: the `limit`, a `member` (a cgroup, or None), that member's `devices`, and the
    physical `disks` on which any other member is counted.
    """

    kind = "allowance"
    title = "the division of the limit of"


class Reservation(QosTarget):
    """Value: the guest's `name` and `cgroup`, its `iops`, and what there is to promise, `of`."""

    kind = "promise"
    title = "the minimum on"


KINDS = (AdaptiveRate, SharedLimit, Reservation)


def is_governed() -> bool:
    return bool(kernel.read_optional(SERVICE))


def overbooking(holdings: dict[str, Any], wants: Sequence[Target]) -> str | None:
    """Why these promises cannot be added to those in the ledger's holdings."""
    for knob, value in wants:
        if not isinstance(knob, Reservation):
            continue
        others = _promised(holdings, knob)
        if others.pop(value["name"], 0) >= value["iops"]:
            continue
        if sum(others.values()) + value["iops"] > value["of"]:
            taken = ", ".join(f"{iops} to {name}" for name, iops in sorted(others.items()))
            return (
                f"{knob.address[0]} cannot keep a minimum of {value['iops']} iops: "
                f"it has {value['of']} to promise" + (taken and f", and has promised {taken}")
            )
    return None


def refuse_overbooking(holdings: dict[str, Any], wants: Sequence[Target]) -> None:
    if why := overbooking(holdings, wants):
        raise Refused(why, "lower io.minimum, here or for another guest")


def report() -> dict[str, Any]:
    """What the governor last saw, by disk number. `DiskHealth.report` describes the fields.

    In addition, `unmet` has the requests a second that are left for each unmet minimum.
    """
    found = files.read_record(kernel.path(REPORT), REPORT_VERSION) if is_governed() else None
    disks: dict[str, Any] = (found or {}).get("disks", {})
    return disks


def shortfall(holdings: dict[str, Any], key: str, wants: Sequence[Target]) -> str | None:
    """Of a setting that is in place, and that is not being kept all the same."""
    for knob, value in wants:
        if isinstance(knob, Reservation | SharedLimit) and (why := trouble()):
            return why
        if isinstance(knob, Reservation):
            if (total := sum(_promised(holdings, knob).values())) > value["of"]:
                return f"unmet: {knob.address[0]} now has {value['of']} iops for {total} promised"
            seen = report().get(knob.address[1], {})
            if (possible := seen.get("unmet", {}).get(value["cgroup"])) is not None:
                speed = f"{knob.address[0]} runs at {seen['rate']}% of its model"
                return f"unmet: {speed}, which leaves about {possible} iops"
        elif isinstance(knob, AdaptiveRate) and key == "latency":
            if latency := report().get(knob.address[1], {}).get("latency"):
                return f"unmet: requests take {latency / 1000:.3g} ms, and less load does not help"
        elif isinstance(knob, AdaptiveRate) and key.endswith("weight") and _is_behind(knob, wants):
            cause = "less load does not help" if Pacing.of(value).adaptive else "adaptive is false"
            return f"unmet: requests queue in {knob.address[0]} itself, and {cause}"
    return None


def trouble() -> str | None:
    """Why the governor cannot do its work, although the service runs."""
    if not is_governed():
        return None
    try:
        if os.statvfs(kernel.path(RUN_DIR)).f_bavail < FEWEST_FREE_BLOCKS:
            return f"the filesystem of {RUN_DIR} is full, so the governor cannot work"
        silence = time.time() - os.path.getmtime(kernel.path(REPORT))
    except FileNotFoundError:
        return None
    if silence < LONGEST_SILENCE:
        return None
    return f"the governor has done nothing for {silence:.0f} s; see: journalctl -u vm-iopolicy"


def _is_behind(disk: AdaptiveRate, wants: Sequence[Target]) -> bool:
    own = [knob.address[0] for knob, _ in wants if isinstance(knob, io_weight.UnitWeight)]
    behind = report().get(disk.address[1], {}).get("behind", ())
    # A group's weight is on its slice, and the guests and jobs are beneath that.
    return any(cgroup in own or cgroup.rpartition("/")[0] in own for cgroup in behind)


def _promised(holdings: dict[str, Any], knob: Knob) -> dict[str, int]:
    """By name, since a Xen guest that reboots is two domains for a moment."""
    made = holdings.get(knob.key, {}).get("wants", {}).values()
    return {each["name"]: each["iops"] for each in made}
