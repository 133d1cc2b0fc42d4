"""Works out what a Xen guest's policy requires of dom0, and whether dom0 can provide it.

Nothing here changes the host.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from vm_iopolicy.engine import requirements
from vm_iopolicy.engine.findings import ENFORCED, NOT_APPLICABLE, PENDING, UNENFORCEABLE, ReasonCode
from vm_iopolicy.engine.guest import LOWEST_SAFE_WEIGHT, Guest
from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.engine.settings import disk_controllers, guest_images, shared_limits
from vm_iopolicy.engine.settings.guest_images import Cap, Image
from vm_iopolicy.engine.settings.requirement import Requirement
from vm_iopolicy.host import cpus, kernel_files
from vm_iopolicy.host.affinity import Affinity
from vm_iopolicy.host.block import disk_knobs, disks
from vm_iopolicy.host.cgroup import hierarchy, io_weight
from vm_iopolicy.host.net import open_vswitch, shaping
from vm_iopolicy.hypervisors import redact, unhandled_keys
from vm_iopolicy.hypervisors.xen import disk_requirements
from vm_iopolicy.hypervisors.xen.dom0 import guest_cgroups
from vm_iopolicy.hypervisors.xen.dom0.disk_limits import DiskLimits
from vm_iopolicy.hypervisors.xen.guest_devices import (
    LOOP,
    PHY,
    TAP,
    GuestDevices,
    XenDisk,
    XenNic,
    as_guest_disk,
)
from vm_iopolicy.policy import spelling
from vm_iopolicy.util import cpulist
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.knob import Knob, Target
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.engine.ledger import Ledger
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.setting_types import HostSettings

AT_NEXT_CREATE = "takes effect at the next xl create"
KEYS_ON_THREADS = ("io.minimum", "group", "io.class", "iothreads.cpus")


class Requirements:
    """All the requirements of one guest, and the target values that meet them."""

    def __init__(
        self,
        machine: GuestDevices,
        policy: Policy | None,
        host: HostSettings,
        paths: Paths,
        ledger: Ledger | None = None,
    ) -> None:
        """Without the `ledger`, the weights of other guests are not considered."""
        self.machine = machine
        self.paths = paths
        self.policy = policy
        self.is_strict = bool(policy and policy.settings.get("strict"))
        self._qemu_answers: bool | None = None
        self.settings: list[Requirement] = []
        self.warnings: list[str] = []
        # What the running guest has instead, for each key that needs a new backend.
        self.current_backends: dict[str, str] = {}
        self.refusal: str | None = None  # Set if the policy names CPUs that dom0 does not have.
        steered_ids = ledger.steered_ids(machine.claim) if ledger else ()
        self._host = disk_controllers.HostDisks(host, paths, steered_ids)
        group = policy.settings.get("group") if policy else None
        self._placement = guest_cgroups.CgroupPlacement(
            machine, guest_cgroups.cgroup_of(machine, group)
        )
        self._direct = {disk.name: self._is_direct(disk) for disk in machine.disks}
        self.guest = _guest_of(machine, self._direct, self._placement.cgroup, group)
        limited = False
        shared = self._shared_with_libvirt(policy)
        self._shared_targets = requirements.targets_of(shared)
        if policy:
            limits = DiskLimits(machine, self._placement).requirements(policy, self._direct)
            self.settings += shared + limits + self._domain(policy, host)
            limited = any(each.targets for each in self.settings if each.key.endswith(".limit"))
            for disk in machine.disks:
                self.settings += self._backing(disk, policy)
            for nic in machine.nics:
                self.settings += self._rates(nic, policy)
            self.settings = list(map(self._if_reachable, self.settings))
        # iocost does not limit the root cgroup. A guest that stayed there would take precedence
        # over all guests with weights, so it gets a cgroup even without a weight of its own.
        self.is_adopted = (
            limited
            or any(isinstance(knob, qos_targets.Steering) for knob, _ in self._shared_targets)
            or bool(policy and policy.is_weighted)
            or (
                bool(ledger and ledger.has_weights())
                and any(
                    map(self._host.shares_by_weight, guest_images.physical_disks(self.guest)[0])
                )
            )
        )

    def check(self) -> None:
        """Raise Refused if the policy names CPUs that dom0 does not have."""
        if self.refusal:
            raise Refused(self.refusal)

    def targets(self) -> list[Target]:
        """Return all target values. A thread is moved first, because a move can reset its CPUs."""
        if self.guest.running and not (self.machine.disks or self.machine.nics):
            return []
        # A guest without a policy has no settings to report, but may be steered.
        needed = requirements.targets_of(self.settings) if self.policy else self._shared_targets
        return self.placed() + needed

    def placed(self) -> list[Target]:
        """Return the targets that put the guest's I/O threads in its cgroup, if it needs one."""
        return self._placement.targets() if self.is_adopted else []

    def is_of_threads(self, setting: Requirement) -> bool:
        """Return whether the setting is enforced through the threads that do the guest's I/O."""
        return bool(self.machine.disks) and (
            setting.key in KEYS_ON_THREADS
            or setting.key.endswith(".weight")
            or (setting.key.endswith(".limit") and setting.wanted != "none")
        )

    def needs_threads(self) -> bool:
        """Return whether the policy holds only while the service handles new blkback threads."""
        by_blkback = any(disk.backing in (PHY, LOOP) for disk in self.machine.disks)
        return by_blkback and any(map(self.is_of_threads, self.settings))

    def _if_reachable(self, setting: Requirement) -> Requirement:
        """Make a setting unenforceable if the threads or the cgroup that it needs are missing."""
        served = any(disk.backing == TAP and disk.connected for disk in self.machine.disks)
        if setting.state != ENFORCED or not self.is_of_threads(setting):
            return setting
        if served and not self.machine.qemu:
            return setting._replace(state=UNENFORCEABLE, reason="xenstore names no QEMU of its own")
        if setting.key == "group" and not hierarchy.has_io():
            return setting._replace(state=UNENFORCEABLE, reason=shared_limits.NO_CONTROLLER)
        return setting

    def _shared_with_libvirt(self, policy: Policy | None) -> list[Requirement]:
        """Return the engine's requirements, with the guest's cgroup added where they need it."""
        found = []
        for setting in requirements.assess(
            self.guest, policy, self._host, self._find_cap, check_backing=False
        ):
            if setting.key.endswith(".weight"):
                found.append(self._weight(setting))
            elif setting.key in ("io.minimum", "io.limit", "group.limit") and setting.targets:
                found.append(
                    setting._replace(targets=[*self._placement.targets(), *setting.targets])
                )
            else:
                found.append(setting)
        return found

    def _find_cap(self, image: Image, device: disks.Disk | None) -> Cap:
        """Choose where steering caps a disk. Under Xen that is always io.max."""
        disk = next(each for each in self.machine.disks if each.name == image.disk.name)
        if not hierarchy.has_io():
            return Cap(obstacle=shared_limits.NO_CONTROLLER)
        if disk.backing == LOOP and not self.guest.running:
            return Cap()
        if disk.backing in (PHY, LOOP):
            served = disks.locate_device(disk.device).device if disk.device else None
            return Cap(served or device)
        if device:
            return Cap(device)
        return Cap(obstacle="no block device of dom0 serves it; use a raw image with backing: loop")

    def _weight(self, setting: Requirement) -> Requirement:
        if not hierarchy.has_io():
            return setting._replace(
                targets=(), state=UNENFORCEABLE, reason=shared_limits.NO_CONTROLLER
            )
        targets = [*self._placement.targets(), *setting.targets]
        # With native AIO, the weight puts one of QEMU's own threads to sleep.
        stalls = any(disk.backing == TAP and disk.direct for disk in self.machine.disks)
        stalls = stalls and setting.key != "group.weight"
        if stalls and targets and isinstance(targets[-1].knob, io_weight.UnitWeight):
            knob, value = targets[-1]
            targets[-1] = Target(knob, io_weight.at_least(LOWEST_SAFE_WEIGHT, value))
        # A cap only queues requests, so a weight that is held by steering alone may be lower.
        by_kernel = any(knob.host_wide for knob, _ in setting.targets)
        is_steered = any(isinstance(knob, qos_targets.Steering) for knob, _ in setting.targets)
        if stalls and int(setting.wanted) < LOWEST_SAFE_WEIGHT and (by_kernel or not is_steered):
            why = f"held at {LOWEST_SAFE_WEIGHT}: less could freeze its QEMU; drop direct-io-safe"
            setting = setting._replace(state=UNENFORCEABLE, reason=why)
        return setting._replace(targets=targets)

    def _domain(self, policy: Policy, host: HostSettings) -> list[Requirement]:
        """Return the requirements for the domain's keys that the engine does not handle."""
        found = []
        if group := policy.settings.get("group"):
            found.append(Requirement("group", group, self._placement.targets()))
        nics = [nic.names for nic in self.machine.nics]
        for finding in unhandled_keys.of_domain("xen", policy, nics):
            found.append(
                Requirement(finding.key, finding.wanted, (), finding.state, finding.reason)
            )
        iothreads = policy.settings.get("iothreads", {})
        if (listed := iothreads.get("cpus")) == "emulator":
            why = "Xen has no <emulatorpin>"
            found.append(Requirement("iothreads.cpus", listed, (), NOT_APPLICABLE, why))
        elif listed:
            if listed == "auto":
                beneath = guest_images.physical_disks(self.guest, with_backing=False)[0]
                nodes = {disk.numa_node for disk in beneath}
                listed = cpus.choose(host.get("io_cpus"), nodes, set())
            self.refusal = cpus.offline_reason(listed)
            wanted = cpulist.to_text(listed)
            pins = [Target(Affinity.of(worker), [wanted]) for worker in self.guest.workers]
            setting = Requirement("iothreads.cpus", wanted, pins, ENFORCED, "dom0's vCPUs")
            if self.refusal:
                setting = setting._replace(targets=(), state=UNENFORCEABLE, reason=self.refusal)
            found.append(setting)
        return found

    def _backing(self, disk: XenDisk, policy: Policy) -> list[Requirement]:
        found = []
        running = self.machine.has_fixed_backends
        for requirement in disk_requirements.requirements_of(
            disk, policy.disk(disk.name, disk.removable), running
        ):
            targets, state, reason = [], requirement.state, requirement.reason
            if requirement.direct is not None and (knob := self._direct_knob(disk)):
                if delay := self._delay(disk, requirement.direct):
                    state, reason = PENDING, delay
                else:
                    targets.append(Target(knob, requirement.direct))
            elif requirement.direct and self._cannot_switch(disk):
                state = UNENFORCEABLE
                reason = f"QEMU cannot open {redact.disk_target(disk.target)} again"
            setting = Requirement(
                f"disks.{disk.name}.{requirement.key}", requirement.wanted, targets, state, reason
            )
            if running and state == ENFORCED and (has := requirement.shortfall(disk)):
                self.current_backends[setting.key] = has
                why = f"the guest has {has}; {AT_NEXT_CREATE}"
                setting = setting.with_state(PENDING, why, ReasonCode.NEEDS_NEW_BACKEND)
            found.append(setting)
        return found

    def _is_direct(self, disk: XenDisk) -> bool:
        """Return whether the disk will bypass dom0's page cache once the policy is applied."""
        final = self.machine.has_fixed_backends
        settings = self.policy.disk(disk.name, disk.removable) if self.policy else {}
        for requirement in disk_requirements.requirements_of(disk, settings, final):
            if requirement.direct is not None and not self._cannot_switch(disk):
                if self._delay(disk, requirement.direct):
                    return not requirement.direct
                return requirement.direct or (final and disk.backing == PHY)
            if not final and (
                "direct" in requirement.fields or requirement.fields.get("backing") == PHY
            ):
                return "direct" not in requirement.fields
        if disk.backing == LOOP:
            return disks.is_direct_loop(disk.device)
        return disk.backing != TAP or disk.direct

    def _delay(self, disk: XenDisk, direct: bool) -> str | None:
        """Return why QEMU must not be asked to turn direct I/O on or off at this moment."""
        knob = self._direct_knob(disk) if disk.backing == TAP else None
        if not (knob and self.machine.qemu) or knob.read() == direct:
            return None
        from vm_iopolicy.host.block import qdisk

        if direct and disk.connected and qdisk.would_stall(self.machine.qemu):
            return "direct I/O waits until dom0's cache has been written"
        if self._qemu_answers is None:
            self._qemu_answers = qdisk.answers(str(self.machine.domid))
        return None if self._qemu_answers else qdisk.SILENT

    def _cannot_switch(self, disk: XenDisk) -> bool:
        """Return whether QEMU serves the disk and cannot reopen it with direct I/O."""
        if disk.backing != TAP or disk.direct or self._direct_knob(disk):
            return False
        from vm_iopolicy.host.block import qdisk

        return disk.connected or bool(self.machine.qemu and qdisk.is_confined(self.machine.qemu))

    def _direct_knob(self, disk: XenDisk) -> Knob | None:
        """Return the knob that turns direct I/O on or off while the guest runs, if there is one."""
        qemu = self.machine.qemu
        if disk.backing == LOOP and disk.device:
            return disk_knobs.LoopDirect.of(disks.describe(disk.device))
        if disk.backing != TAP or disk.direct or not qemu:
            return None
        from vm_iopolicy.host.block import qdisk

        knob = qdisk.Direct.of(qemu, str(self.machine.domid), disk.target)
        return knob if knob.exists() and not qdisk.is_confined(qemu) else None

    def _rates(self, nic: XenNic, policy: Policy) -> list[Requirement]:
        found = []
        rates = policy.nic(nic.names)
        for direction, bits in ("egress", rates.get("egress")), ("ingress", rates.get("ingress")):
            if bits is None:
                continue
            knobs = [_rate_knob(device, direction) for device in reversed(nic.devices)]
            obstacles = ["its backend is in a driver domain"] if nic.remote else []
            obstacles += [obstacle for knob in knobs if (obstacle := knob.obstacle())]
            setting = Requirement(f"network.{nic.names[0]}.{direction}", spelling.rate(bits))
            if obstacles:
                found.append(setting._replace(state=UNENFORCEABLE, reason="; ".join(obstacles)))
            else:
                targets = [Target(knob, knob.value_of(bits, rates.get("burst"))) for knob in knobs]
                found.append(setting._replace(targets=targets))
        if burst := rates.get("burst"):
            found.append(_network_burst(f"network.{nic.names[0]}.burst", burst, found))
        if nic.own_rate and "egress" in rates:
            self.warnings.append(f"{nic.names[0]} has xl's rate= as well, and the lower one holds")
        return found


def _network_burst(key: str, size: int, rates: list[Requirement]) -> Requirement:
    """The burst is a part of each rate's value."""
    targets = [target for rate in rates for target in rate.targets]
    setting = Requirement(key, spelling.size(size), targets)
    if not rates:
        return setting.with_state(NOT_APPLICABLE, "the interface has no egress or ingress")
    if unmet := [rate for rate in rates if rate.state == UNENFORCEABLE]:
        return setting.with_state(UNENFORCEABLE, unmet[0].reason)
    if any(isinstance(value, int) for _, value in targets):
        return setting.with_state(UNENFORCEABLE, "it is not supported on Open vSwitch")
    return setting


def _rate_knob(device: str, direction: str) -> shaping.RateKnob:
    index = kernel_files.read_optional(f"/sys/class/net/{device}/ifindex") or ""
    if open_vswitch.has_port(device):
        return (open_vswitch.PortToGuest if direction == "ingress" else open_vswitch.PortFromGuest)(
            device, index
        )
    return (shaping.ToGuest if direction == "ingress" else shaping.FromGuest)(device, index)


def _guest_of(
    machine: GuestDevices, direct: dict[str, bool], cgroup: str | None, group: str | None
) -> Guest:
    described = [
        as_guest_disk(disk, direct[disk.name])
        for disk in machine.disks
        # The device behind another script's disk is unknown until that script has run.
        if disk.device or not disk.script
    ]
    io_processes = [thread for disk in machine.disks for thread in disk.threads]
    io_processes += [machine.qemu] if machine.qemu else []
    running = None if machine.domid is None else tuple(io_processes)
    return Guest(machine.name, machine.claim, described, None, cgroup, group, io_processes=running)
