"""The counters of a host at one moment, whatever its hypervisor."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from vm_iopolicy.engine import expected_shares
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.host.block.io_counters import Cap, Reading, Served

GUEST, JOBS, HOST = "guest", "jobs", "host"
NOTHING: Mapping[Any, Any] = MappingProxyType({})

# By a guest's disk, or "" for all of them, and a name for the cap.
Caps = dict[tuple[str, str], Cap]


class Drive(NamedTuple):
    """One of a guest's disks."""

    name: str
    beneath: Sequence[Disk]
    removable: bool
    served: Served
    costs: Reading | None  # Of its own cgroup, or else the guest's, on the disks beneath it.


class User(NamedTuple):
    """A guest, a group's host jobs together, or the rest of the host."""

    kind: str
    name: str
    run: str  # Differs once it has started again.
    group: str | None = None
    managed: bool = False
    weighted: bool = False
    drives: Sequence[Drive] = ()
    uses: Mapping[Disk, Reading] = NOTHING
    counted_by: str = ""  # The cgroups that `uses` come from. Without any, they are the drives'.
    spread: Collection[Disk] = ()  # Where nothing tells which of several disks a request went to.
    claims: Mapping[Disk, Sequence[expected_shares.Competitor]] = NOTHING
    caps: Mapping[tuple[str, str], Cap] = NOTHING
    limit: Mapping[str, int] = NOTHING  # The policy's, for all of its disks together.
    minimum: int = 0
    pressure: Reading | None = None
    trouble: str | None = None


class Physical(NamedTuple):
    reading: Reading | None
    controller: str | None


class Sample(NamedTuple):
    at: float
    disks: dict[Disk, Physical]
    users: list[User]
    group_limits: dict[str, dict[str, int]]
    failures: list[BaseException]  # Of whole hypervisors.


def wanted(users: Iterable[User], disk: Disk) -> dict[str, float]:
    """Percentages by run, if all of these were busy. Empty unless a policy weighs one of them."""
    rivals = [user for user in users if disk in user.claims]
    if not any(user.weighted for user in rivals):
        return {}
    claims = [(user.run, claim) for user in rivals for claim in user.claims[disk]]
    found: dict[str, float] = {}
    for (run, _), share in zip(claims, expected_shares.divide([c for _, c in claims]), strict=True):
        found[run] = found.get(run, 0) + share
    return found
