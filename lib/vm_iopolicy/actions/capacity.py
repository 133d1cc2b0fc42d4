"""Works out what each datastore can do, what is reserved and sold, and how many more guests fit.

The number that fit comes from the same reservations that a start is checked against.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from vm_iopolicy.actions.plan import guests_by_datastore
from vm_iopolicy.engine import expected_shares, requirements
from vm_iopolicy.engine.guest import Guest, GuestDisk
from vm_iopolicy.engine.ledger import Ledger, steered_ids
from vm_iopolicy.engine.qos.qos_targets import Reservation, iops_by_guest
from vm_iopolicy.engine.settings import guest_images, minimums, shared_limits
from vm_iopolicy.engine.settings.disk_controllers import HostDisks
from vm_iopolicy.engine.settings.guest_storage import GuestStorage
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import cost_models, disks
from vm_iopolicy.policy.runtime import config_files, limit_rates, patterns
from vm_iopolicy.policy.runtime.domain_id import DomainId
from vm_iopolicy.util.errors import Error, Gone, Refused, cause
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.host.datastores import Datastore
    from vm_iopolicy.hypervisors.base import Inspection
    from vm_iopolicy.hypervisors.inventory import Inventory
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.store import PolicySet

    Users = dict[Inspection, list[str]]  # The guests on a datastore, and their disks there.

NO_TIER = "(none)"
Row = dict[str, Any]


def report(
    inventory: Inventory, policies: PolicySet, paths: Paths, place: str | None, added: list[str]
) -> Row:
    """`place` is a datastore's name, or a path on it. `added` names tags or profiles."""
    tiers = {name: _policy_of_tier(name, policies) for name in added}
    inspections, warnings, tier_names = [], [], {}
    for tag in () if added else policies.compiled["tags"]:
        try:
            tiers[tag] = _policy_of_tier(tag, policies)
        except Refused as error:
            warnings.append(f"the tag {tag} is left out: {cause(error)}")
    for domain in inventory.domains(policies.host):
        try:
            with suppress(Gone), domain.access():
                found = domain.inspect(policies.resolve(domain.id), policies.host, paths)
                tier_names[found] = _tier_of(found.policy, domain.id.tags())
                inspections.append(found)
        except (Error, OSError) as error:
            warnings.append(f"{domain.name} is left out: {cause(error)}")
    host = HostDisks(policies.host, paths, steered_ids(paths))
    used = guests_by_datastore(inspections, host.datastores)
    users_of = {datastore.id: users for datastore, users in used}
    rows = [
        _Capacity(datastore, disk, users_of.get(datastore.id, {}), host, Ledger(paths)).row(
            tier_names, tiers
        )
        for datastore, disk in _chosen(used, host, place)
    ]
    return {"datastores": rows, "warnings": warnings}


def _policy_of_tier(name: str, policies: PolicySet) -> Policy:
    """Return the policy of a new guest with this tag, or else with this profile."""
    tags, profiles = policies.compiled["tags"], policies.compiled["profiles"]
    if name not in tags and name not in profiles:
        raise Refused(
            f"there is no tag or profile {name!r}",
            f"there are: {', '.join(sorted({*tags, *profiles}))}",
        )
    files = policies.matching(DomainId(patterns.sample_name("*"), None, lambda: [name]))
    policy = policies.combine(
        files if name in tags else files | {profiles[name]: (patterns.TAG, 0)}
    )
    assert policy
    return policy


def _chosen(
    used: list[tuple[Datastore, Users]], host: HostDisks, place: str | None
) -> list[tuple[Datastore, GuestDisk]]:
    """Return the datastores to report on, each with a disk that a new guest could have there."""
    samples = [
        disk
        for _, users in used
        for user, names in users.items()
        for disk in user.guest.disks
        if disk.name in names and not disk.removable
    ]
    calibrated = filter(host.model, disks.physical())
    samples += [_disk_at(kernel_files.path(f"/dev/{disk.name}")) for disk in calibrated]
    is_path = bool(place and place.startswith("/"))
    if place and is_path:
        os.stat(place)
        samples = [_disk_at(place)]
    found: dict[str, tuple[Datastore, GuestDisk]] = {}
    # A disk stands for the datastore that it writes to, and not for those of its backing images.
    for disk in (each._replace(backing=(), continues_in=None) for each in samples):
        for datastore in host.datastores.of_disks([disk]):
            found.setdefault(datastore.id, (datastore, disk))
    every = sorted(found.values(), key=lambda pair: pair[0].name)
    chosen = [pair for pair in every if is_path or place in (None, pair[0].name)]
    if place is not None and not chosen:
        names = ", ".join(datastore.name for datastore, _ in every)
        raise Refused(f"there is no datastore {place!r}", f"give a path, or one of: {names}")
    return chosen


def _disk_at(path: str) -> GuestDisk:
    kind = "block" if path.startswith(kernel_files.path("/dev/")) else "file"
    return GuestDisk("vda", path, kind, removable=False, direct=True)


class _Capacity:
    def __init__(
        self, datastore: Datastore, disk: GuestDisk, users: Users, host: HostDisks, ledger: Ledger
    ) -> None:
        self._datastore, self._disk, self._users = datastore, disk, users
        self._host, self._ledger = host, ledger
        self._iops = minimums.capacity_of(datastore, host) if host.is_steered(datastore) else None
        models = [host.model(each) for each in datastore.disks]
        if not self._iops and models and all(models) and not datastore.obstacle:
            self._iops = min(map(cost_models.small_requests, filter(None, models)))

    def row(self, tier_names: dict[Inspection, str], added: dict[str, Policy]) -> Row:
        limits = [_limit(user.policy, self._disks_of(user)) for user in self._users]
        own = {user: minimums.iops_of(user.policy) if user.policy else 0 for user in self._users}
        return {
            "name": self._datastore.name,
            "id": self._datastore.id,
            "guests": len(self._users),
            "capacity_iops": self._iops and round(self._iops),
            "reservable_iops": self._iops and int(minimums.RESERVABLE * self._iops),
            "reserved_iops": sum(iops for user, iops in own.items() if user.running),
            "reserved_when_all_run_iops": sum(own.values()),
            "sold_iops": self._sold(limits),
            "unlimited_guests": limits.count(None),
            "tiers": self._tiers(tier_names),
            "fit": [{"name": name, **self._fit(policy)} for name, policy in added.items()],
        }

    def _sold(self, limits: list[int | None]) -> int:
        """Add up the guests' limits. The members of a group cannot exceed its limit together."""
        sums: dict[tuple[str | None, int | None], int] = defaultdict(int)
        for user, limit in zip(self._users, limits, strict=True):
            if limit and (policy := user.policy):
                sums[policy.settings.get("group"), _iops(policy.group_limit, [])] += limit
        return sum(min(total, most or total) for (_, most), total in sums.items())

    def _disks_of(self, user: Inspection) -> list[GuestDisk]:
        return [disk for disk in user.guest.disks if disk.name in self._users[user]]

    def _worst_cases(self, new: Policy | None = None) -> list[int | None]:
        """Return each guest's IOPS when all run and all are busy. A `new` guest comes last."""
        guests = [(user.guest.name, user.policy, self._disks_of(user)) for user in self._users]
        guests += [("", new, [self._disk])] if new else []
        if not (iops := self._iops):
            return [None] * len(guests)
        shares = expected_shares.divide(
            [
                expected_shares.on_datastore(name, policy, [disk.name for disk in on], iops)
                for name, policy, on in guests
            ]
        )
        return [
            round(min(iops * share / 100, _limit(policy, on) or iops))
            for share, (_, policy, on) in zip(shares, guests, strict=True)
        ]

    def _tiers(self, names: dict[Inspection, str]) -> list[Row]:
        members: dict[str, list[tuple[Inspection, int | None]]] = {}
        for user, worst in zip(self._users, self._worst_cases(), strict=True):
            members.setdefault(names[user], []).append((user, worst))
        return [
            {
                "name": name,
                "guests": len(found),
                "running": sum(user.running for user, _ in found),
                "worst_case_iops": min(
                    (worst for _, worst in found if worst is not None), default=None
                ),
            }
            for name, found in sorted(members.items())
        ]

    def _fit(self, policy: Policy) -> Row:
        row = {
            "minimum_iops": minimums.iops_of(policy),
            "worst_case_iops": self._worst_cases(policy)[-1],
        }
        guest = Guest("", "", [self._disk])
        storage = GuestStorage(guest, policy, self._host, lambda *_: guest_images.Cap())
        needed = minimums.assess(storage, policy)
        counts = [
            max(0, value["of"] - sum(iops_by_guest(self._ledger.requested(knob)).values()))
            // value["iops"]
            for knob, value in requirements.targets_of(needed)
            if isinstance(knob, Reservation) and value["of"] < limit_rates.QEMU_MAXIMUM // 2
        ]
        why = (
            None
            if counts
            else needed[0].reason
            if needed
            else "it has no minimum, so no start is refused"
        )
        return row | {"more": min(counts, default=None), "reason": why}


def _limit(policy: Policy | None, on: list[GuestDisk]) -> int | None:
    """Return the most IOPS that the policy lets the guest have on these disks, or None."""
    if not policy:
        return None
    on = shared_limits.counted(on)
    own = [_iops(policy.disk(disk.name, False).get("limit", {}), [disk]) for disk in on]
    whole = [
        _iops(each, on)
        for each in (policy.settings.get("io", {}).get("limit", {}), policy.group_limit)
    ]
    return min(filter(None, [*whole, sum(filter(None, own)) if all(own) else None]), default=None)


def _iops(limit: dict[str, Any], of: list[GuestDisk]) -> int | None:
    rates = shared_limits.sized(limit, of)[0]
    both = "read_iops" in rates and "write_iops" in rates
    return rates["read_iops"] + rates["write_iops"] if both else rates.get("iops")


def _tier_of(policy: Policy | None, tags: Sequence[str]) -> str:
    """A tier is named after its tag, or else after the last profile."""
    layers = policy.layers if policy else []
    matched = {tag for file in layers for tag, rank in file["patterns"] if rank[0] == patterns.TAG}
    names = sorted(matched.intersection(tags))
    profiles = [f for f in layers if not f["patterns"]]
    return "+".join(names) or (config_files.stem(profiles[-1]["path"]) if profiles else NO_TIER)
