"""What a guest's policy asks of the host, and whether the host can give it. Changes nothing."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from vm_iopolicy.engine.findings import (
    AT_NEXT_START,
    DRIFTED,
    ENFORCED,
    NOT_APPLICABLE,
    PENDING,
    UNENFORCEABLE,
    Finding,
)
from vm_iopolicy.engine.guest import LOWEST_SAFE_WEIGHT, Guest, GuestDisk
from vm_iopolicy.host import disks, ioprio, models, queues, weights
from vm_iopolicy.host.disks import Disk, Storage
from vm_iopolicy.knob import Want
from vm_iopolicy.paths import Paths
from vm_iopolicy.policy import spelling

if TYPE_CHECKING:
    from vm_iopolicy.engine.ledger import Ledger
    from vm_iopolicy.policy.resolved import Policy
    from vm_iopolicy.policy.settings import HostDisk, HostSettings

IOCOST, BFQ = "iocost", "bfq"


class HostSetting(NamedTuple):
    key: str
    wanted: str
    wants: Sequence[Want] = ()  # The last one is the setting itself, the others its mechanism.
    state: str = ENFORCED  # How it stands once those hold.
    reason: str = ""
    read_at_open: bool = False  # A process keeps the value that it found on opening the device.

    def expectation(self) -> Finding:
        return Finding(self.key, self.wanted, self.state, self.reason)


class Control(NamedTuple):
    """How weights come to hold on one physical disk."""

    controller: str | None
    wants: Sequence[Want] = ()
    obstacle: str = ""


class Host:
    """host.yaml and the stored models, applied to this host's disks."""

    def __init__(self, settings: HostSettings, paths: Paths) -> None:
        self._paths = paths
        self._named: dict[Disk, HostDisk] = {}
        self.unmatched: list[str] = []
        for path, entry in settings.get("disks", {}).items():
            beneath = disks.locate(os.path.join("/dev", path)).disks
            if not beneath:
                self.unmatched.append(path)
            for disk in beneath:
                self._named[disk] = {**self._named.get(disk, {}), **entry}

    def choice(self, disk: Disk) -> str:
        return self._named.get(disk, {}).get("controller", "auto")

    def on_bfq(self) -> list[Disk]:
        """The disks that share by BFQ now."""
        return [
            disk
            for disk in self._named
            if self.choice(disk) in (BFQ, "off")
            and queues.Scheduler.of(disk).read() == queues.FAIR_BFQ
        ]

    def shares_by_weight(self, disk: Disk) -> bool:
        return queues.iocost_is_on(disk) or queues.Scheduler.of(disk).read() == queues.FAIR_BFQ

    def control(self, disk: Disk) -> Control:
        choice = self.choice(disk)
        if choice == BFQ:
            return Control(BFQ, [Want(queues.Scheduler.of(disk), queues.FAIR_BFQ)])
        if choice == "off":
            if queues.iocost_is_on(disk) and "ctrl=user" in queues.CostModel.of(disk).read():
                return Control(IOCOST)
            if queues.Scheduler.of(disk).read() == queues.FAIR_BFQ:
                return Control(BFQ)
            return Control(None, (), f"{disk.name} has no I/O controller, and host.yaml says off")
        if not queues.has_iocost():
            return Control(None, (), "this kernel has no iocost, or cgroup v2 is not in use")
        model = self._named.get(disk, {}).get("model") or models.load(self._paths, disk)
        if not model:
            has = "measured model" if queues.iocost_is_on(disk) else "I/O controller"
            remedy = f"run: vm-iopolicy calibrate {disk.name}"
            return Control(None, (), f"{disk.name} has no {has}; {remedy}")
        # The model first: a fixed rate on the kernel's guess would throttle the whole disk.
        model_want = Want(queues.CostModel.of(disk), queues.CostModel.line(model))
        control_want = Want(queues.CostControl.of(disk), queues.CostControl.line(model))
        return Control(IOCOST, [model_want, control_want])


def is_weighted(policy: Policy) -> bool:
    return "weight" in policy.settings.get("io", {}) or "group" in policy.settings


def wants_of(settings: Sequence[HostSetting]) -> list[Want]:
    return [want for setting in settings for want in setting.wants]


def physical_disks(guest: Guest) -> tuple[list[Disk], list[str]]:
    """The disks beneath the guest's, and why some of its disks have none."""
    found: dict[str, Disk] = {}
    obstacles = []
    for disk in guest.disks:
        if disk.removable:
            continue
        if disk.path is None:
            obstacles.append(f"{disk.name} is {disk.kind} storage, past this host's disks")
            continue
        storage = disks.locate(disk.path)
        if disk.passthrough:
            obstacles.append(f"{disk.name} is a LUN, whose commands no controller sees")
        elif storage.obstacle:
            obstacles.append(f"{disk.name}: {storage.obstacle}")
        else:
            found |= {each.number: each for each in storage.disks}
    return list(found.values()), obstacles


def assess(
    guest: Guest, policy: Policy, host: Host, check_backing: bool = True
) -> list[HostSetting]:
    """A hypervisor that can choose a disk's backing judges that itself."""
    settings = []
    if is_weighted(policy):
        settings += _weights(guest, policy, host)
    if policy.settings.get("io", {}).keys() & {"io_class", "priority"}:
        settings += _io_class(guest, policy, host)
    for disk in guest.disks:
        wished = policy.disk(disk.name, disk.removable)
        storage = disks.locate(disk.path) if disk.path else None
        if "read_ahead" in wished:
            settings.append(_read_ahead(disk, storage, wished["read_ahead"]))
        if check_backing and wished.get("backing", "auto") != "auto":
            settings.append(_backing(disk, storage, wished["backing"]))
    return settings


def judge(setting: HostSetting, guest: Guest, ledger: Ledger) -> Finding:
    """Holds the setting against what the kernel has."""
    key, wanted, wants, state, reason, read_at_open = setting
    if not guest.running:
        if state == ENFORCED:
            return Finding(key, wanted, PENDING, AT_NEXT_START)
        return Finding(key, wanted, state, reason)
    shown = None
    for want in wants:
        knob, value = want
        found = knob.read()
        shown = knob.spell(found)
        if not knob.holds(found, ledger.agreed(want)):
            return Finding(key, wanted, DRIFTED, f"{knob.describe()} is {shown}", shown)
        if not knob.holds(found, value):
            why = "another guest on the same device asks for more"
            return Finding(key, wanted, UNENFORCEABLE, why, shown)
        if read_at_open and guest.process and ledger.changed_at(knob) > guest.process.started_at():
            return Finding(key, wanted, PENDING, "the guest opened the device before", shown)
    return Finding(key, wanted, state, reason, shown)


def unwanted(guest: Guest, wants: Sequence[Want], ledger: Ledger) -> list[Finding]:
    """What is still held for a running guest that no longer asks for it."""
    keys = {want.knob.key for want in wants}
    return [
        Finding(knob.describe(), "-", DRIFTED, "not put back yet")
        for knob in (ledger.held_for(guest.uuid) if guest.running else ())
        if knob.key not in keys and not knob.host_wide and knob.exists()
    ]


def _weights(guest: Guest, policy: Policy, host: Host) -> list[HostSetting]:
    beneath, obstacles = physical_disks(guest)
    controls = {disk: host.control(disk) for disk in beneath}
    obstacles += [control.obstacle for control in controls.values() if control.obstacle]
    if guest.process and not guest.scope:
        obstacles.append("the guest has no systemd scope; run: apt install systemd-container")
    mechanism = [want for control in controls.values() for want in control.wants]
    on_bfq = [disk.number for disk, control in controls.items() if control.controller == BFQ]
    how = ", ".join(_how(disk, control) for disk, control in controls.items())

    def setting(key: str, weight: int, cgroup: str | None, bfq: list[str]) -> HostSetting:
        wants = list(mechanism)
        if cgroup:
            wants.append(Want(weights.of(cgroup), weights.value_of(weight, bfq)))
        causes = list(obstacles)
        if on_bfq and weight > weights.BFQ_HIGHEST:
            causes.append(f"BFQ's highest weight is {weights.BFQ_HIGHEST}")
        if causes:
            return HostSetting(key, str(weight), wants, UNENFORCEABLE, "; ".join(causes))
        if not beneath:
            return HostSetting(key, str(weight), wants, NOT_APPLICABLE, "the guest has no disk")
        return HostSetting(key, str(weight), wants, ENFORCED, how)

    settings = []
    if "weight" in (io := policy.settings.get("io", {})):
        weight = io["weight"]
        if guest.process and weight < LOWEST_SAFE_WEIGHT and guest.sleeps_with_requests():
            found = setting("io.weight", LOWEST_SAFE_WEIGHT, guest.scope, on_bfq)
            if found.state == ENFORCED:
                why = f"held at {LOWEST_SAFE_WEIGHT} until the next start: less would freeze it"
                found = found._replace(state=PENDING, reason=why)
            settings.append(found._replace(wanted=str(weight)))
        else:
            settings.append(setting("io.weight", weight, guest.scope, on_bfq))
    if group := policy.settings.get("group"):
        weight = policy.group_weight or weights.DEFAULT
        joined = guest.scope.rpartition("/")[0] if guest.scope and guest.group == group else None
        # Members lie on different disks, and none may take another's off their common slice.
        every_bfq = on_bfq + [disk.number for disk in host.on_bfq()]
        found = setting("group.weight", weight, joined, every_bfq)
        if guest.process and not joined and found.state == ENFORCED:
            found = found._replace(state=PENDING, reason="the guest joins at its next start")
        settings.append(found)
    return settings


def _how(disk: Disk, control: Control) -> str:
    both = control.controller == IOCOST and queues.Scheduler.of(disk).read().startswith(BFQ)
    caveat = " (its BFQ scheduler may skew the shares)" if both else ""
    return f"{control.controller} on {disk.name}{caveat}"


def _io_class(guest: Guest, policy: Policy, host: Host) -> list[HostSetting]:
    io = policy.settings["io"]
    io_class = io.get("io_class", "best-effort")
    if not ioprio.supported():
        why = f"there is no support for I/O classes on {ioprio.ARCHITECTURE}"
        return [HostSetting("io.class", io_class, (), UNENFORCEABLE, why)]
    value = [ioprio.encode(io_class, io.get("priority"))]
    on_threads = [Want(ioprio.IoPriority.of(worker), value) for worker in guest.workers]

    # Best effort is what every other guest has, so it needs nothing of the disks.
    beneath, obstacles = ([], []) if io_class == "best-effort" else physical_disks(guest)
    schedulers, by_weight = [], []
    for disk in beneath:
        scheduler = queues.Scheduler.of(disk)
        if (
            queues.iocost_is_on(disk)
            or host.choice(disk) == BFQ
            or scheduler.read().startswith(BFQ)
            or (is_weighted(policy) and host.control(disk).controller)
        ):
            by_weight.append(disk.name)
        elif host.choice(disk) != "off":
            schedulers.append(Want(scheduler, queues.DEADLINE))
        elif scheduler.read() != queues.DEADLINE:
            obstacles.append(f"{disk.name} is not on mq-deadline, and host.yaml says off")
    state, reason = ENFORCED, ""
    if by_weight:
        state = NOT_APPLICABLE
        reason = f"set on every thread, but weights rank the guests on {', '.join(by_weight)}"
        if not is_weighted(policy):
            obstacles.append(f"{reason}; give this guest an io.weight")
    if obstacles:
        state, reason = UNENFORCEABLE, "; ".join(obstacles)

    settings = []
    if "io_class" in io:
        settings.append(HostSetting("io.class", io_class, schedulers + on_threads, state, reason))
    if "priority" in io:
        why = "set on every thread, but it ranks nothing between guests"
        wanted = str(io["priority"])
        settings.append(HostSetting("io.priority", wanted, on_threads, NOT_APPLICABLE, why))
    return settings


def _read_ahead(disk: GuestDisk, storage: Storage | None, size: int) -> HostSetting:
    key, wanted = f"disks.{disk.name}.read_ahead", spelling.size(size)
    if not storage:
        return HostSetting(key, wanted, (), NOT_APPLICABLE, "it has no device on this host")
    if storage.kind == "block" and storage.device and not storage.is_partition:
        want = Want(queues.ReadAhead.of(storage.device), queues.ReadAhead.in_whole_pages(size))
        return HostSetting(key, wanted, [want], read_at_open=not disk.direct)
    if disk.direct:
        return HostSetting(key, wanted, (), NOT_APPLICABLE, "direct I/O reads nothing ahead")
    if storage.kind == "missing":
        return HostSetting(key, wanted, (), UNENFORCEABLE, storage.obstacle or "")
    whole = "disk" if storage.is_partition else "filesystem"
    why = f"read-ahead belongs to the whole {whole} beneath it; use cache: none, or an LV"
    return HostSetting(key, wanted, (), UNENFORCEABLE, why)


def _backing(disk: GuestDisk, storage: Storage | None, wanted: str) -> HostSetting:
    key = f"disks.{disk.name}.backing"
    if storage and storage.kind == "missing":
        return HostSetting(key, wanted, (), UNENFORCEABLE, storage.obstacle or "")
    if not storage and disk.removable:
        return HostSetting(key, wanted, (), NOT_APPLICABLE, "the drive is empty")
    if not storage:
        found, what = "tap", f"{disk.kind} storage"
    elif storage.kind == "file":
        found, what = "tap", "an image file"
    else:
        found, what = ("loop", "a loop device") if storage.is_loop else ("phy", "a block device")
    if found == wanted:
        return HostSetting(key, wanted, (), ENFORCED, f"it is {what}")
    return HostSetting(key, wanted, (), UNENFORCEABLE, f"it is {what}, which is {found}")
