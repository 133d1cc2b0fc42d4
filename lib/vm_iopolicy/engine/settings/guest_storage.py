"""Finds what a guest's disks compete for, whichever controller shares it."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Sequence

from vm_iopolicy.engine.findings import ReasonCode
from vm_iopolicy.engine.guest import Guest, GuestDisk
from vm_iopolicy.engine.qos import governor_status
from vm_iopolicy.engine.settings.disk_controllers import (
    INSTEAD_OF_IOCOST,
    THROTTLE,
    Control,
    HostDisks,
    SharedStorage,
)
from vm_iopolicy.engine.settings.guest_images import Cap, CapFinder, Image, images_of
from vm_iopolicy.host.block import disk_knobs
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.util.knob import Target
from vm_iopolicy.util.light_typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy

STEER = f"controller: {THROTTLE}"
NO_SCOPE = "the guest has no systemd scope; run: apt install systemd-container"
CACHED_WRITES = "the host may charge its writes to another cgroup; cache: none prevents that"
UNWEIGHTED_WRITES = "weights do not hold its writes while the page cache has room"
NOT_STEERED = "vm-iopolicy.service is not running, and only it steers a datastore"


class Beneath(NamedTuple):
    """What some of a guest's disks compete for."""

    shared: list[SharedStorage]
    obstacles: list[str]  # Why weights do not hold.
    caveats: list[str]  # What escapes them although they hold.
    # What only backing images are on. Many guests may read one image, so weights apply there where
    # they can, but nothing is reserved there, and nothing there makes a setting unenforceable.
    backing: Sequence[SharedStorage] = ()
    code: ReasonCode = ReasonCode.OTHER  # That of a weight that does not hold here.

    @property
    def disks(self) -> list[Disk]:
        return [each.disk for each in self.shared if each.disk]

    @property
    def with_backing(self) -> list[SharedStorage]:
        return [*self.shared, *self.backing]

    def targets(self) -> list[Target]:
        return [target for each in self.with_backing for target in each.control.targets]

    def describe(self) -> str:
        return "; ".join([", ".join(each.describe() for each in self.with_backing), *self.caveats])


class GuestStorage:
    """Matches one guest's images to the storage beneath them, and to its controllers."""

    def __init__(
        self,
        guest: Guest,
        policy: Policy | None,
        host: HostDisks,
        find_cap: CapFinder,
        has_shared_limit: bool = False,
    ) -> None:
        """`has_shared_limit` says that the host, and not QEMU, is to enforce a limit."""
        self._has_shared_limit = has_shared_limit
        self.guest = guest
        self.host = host
        self._policy = policy
        self._find_cap = find_cap

    @functools.cached_property
    def images(self) -> list[Image]:
        """Finding them can read the images' headers, which most policies do not need."""
        found = images_of(self.guest.disks)
        tops = (image for image in found if not image.depth)
        if not self.host.has_datastore_entries and not any(map(self._may_be_steered, tops)):
            return found
        from vm_iopolicy.engine.settings import steering_participants

        return steering_participants.steer(
            found, self.guest, self._policy, self.host, self._find_cap, self._needs_steering
        )

    def _may_be_steered(self, image: Image) -> bool:
        is_needed = self._needs_steering(image)
        if (self.host.steered_ids or is_needed) and image.lacks_controller(self.host):
            return True
        return image.may_leave_iocost(self.host, is_needed)

    def _needs_steering(self, image: Image) -> bool:
        """Return whether the policy has a setting that needs steering if no controller works."""
        if not self._policy:
            return False
        if self._policy.has_weight_for(image.disk.name):
            return True
        # On a block device, io.max holds a limit without steering.
        has_device = image.storage and image.storage.device
        return self._has_shared_limit and not (has_device or image.depth)

    def beneath(self, disk: GuestDisk | None = None) -> Beneath:
        """Return what one disk competes for, or all the guest's disks."""
        shared: dict[str, SharedStorage] = {}
        backing: dict[str, SharedStorage] = {}
        obstacles, caveats, remedies = [], [], []
        images = [each for each in self.images if not disk or each.disk is disk]
        for image in (each for each in images if not each.depth):
            found, causes = self._sharing(image)
            shared |= {each.reservations.key: each for each in found}
            if causes := causes + [
                each.control.obstacle for each in found if each.control.obstacle
            ]:
                obstacles += causes
                remedies.append(self.how_to_steer(image))
            if may_escape(image):
                caveats.append(f"{image.title} is cached: {UNWEIGHTED_WRITES}, and {CACHED_WRITES}")
        for image in (each for each in images if each.depth):
            found, causes = self._sharing(image)
            for each in (each for each in found if each.reservations.key not in shared):
                control = self._control_for_backing(each)
                if control.obstacle:
                    causes.append(control.obstacle)
                else:
                    backing[each.reservations.key] = each._replace(control=control)
            caveats += [f"reads from {image.title} are not weighted: {why}" for why in causes[:1]]
        steered = [each.steered for each in (shared | backing).values() if each.steered]
        if steered and not governor_status.is_governed():
            obstacles.append(NOT_STEERED)
        obstacles += filter(None, remedies[:1])
        if self.guest.process and not self.guest.scope:
            obstacles.append(NO_SCOPE)
        obstacles, caveats = [*dict.fromkeys(obstacles)], [*dict.fromkeys(caveats)]
        has_left_iocost = (
            steered
            and set(obstacles) <= {NOT_STEERED}
            and all(self.host.when_steered(each) == INSTEAD_OF_IOCOST for each in steered)
        )
        code = ReasonCode.CALIBRATED if has_left_iocost else ReasonCode.OTHER
        return Beneath([*shared.values()], obstacles, caveats, [*backing.values()], code)

    def _control_for_backing(self, shared: SharedStorage) -> Control:
        """Do not turn iocost on unasked, which would end the I/O classes of the disk's guests."""
        if not shared.disk or shared.control.obstacle or self.host.choice(shared.disk) != "auto":
            return shared.control
        if disk_knobs.iocost_is_on(shared.disk):
            return Control(shared.control.controller)
        remedy = f"add to host.yaml: disks: {{/dev/{shared.name}: {{controller: iocost}}}}"
        return Control(None, (), f"{shared.name} has no I/O controller; {remedy}")

    def caps(self, disk: GuestDisk) -> set[Cap]:
        """Return the caps with which a disk is steered."""
        found = {each.steering.cap for each in self.images if each.steering and each.disk is disk}
        return {cap for cap in found if cap.device or cap.throttle}

    def steered(self) -> Beneath:
        """Return the steered datastores on which the guest can be capped."""
        may_join = self.host.has_datastore_entries or self.host.steered_ids
        images = self.images if may_join or self._has_shared_limit else ()
        on = (image.steering for image in images if image.steering)
        found = {each.name: each for at in on if not at.cap.obstacle for each in at.shared}
        return Beneath([*found.values()], [], [])

    def how_to_steer(self, image: Image) -> str | None:
        """Return the line of host.yaml that would have the image steered, if that could work."""
        storage, source = image.storage, image.layer.source
        if image.steering or not source or (storage and storage.kind == "missing"):
            return None
        if self._find_cap(image, storage and storage.device).obstacle:
            return None
        if not self.host.allows_steering:
            return "to have the service steer it, remove from host.yaml: steering: off"
        if image.lacks_controller(self.host) and not self._needs_steering(image):
            return None
        if storage and not image.obstacle:
            if any(self.host.choice(disk) == "off" for disk in storage.disks):
                return None
            if len(storage.disks) == 1:
                return f"or add to host.yaml: disks: {{/dev/{storage.disks[0].name}: {{{STEER}}}}}"
        match = os.path.dirname(source) if storage and storage.kind == "file" else source
        entry = f"{{match: [{json.dumps(match)}], {STEER}}}"
        return f"to have the service steer it, add to host.yaml: datastores: {{NAME: {entry}}}"

    def _sharing(self, image: Image) -> tuple[list[SharedStorage], list[str]]:
        if steered := image.steering:
            if steered.cap.obstacle:
                return [], [f"{image.title} cannot be steered: {steered.cap.obstacle}"]
            causes = [each.obstacle for each in steered.others if each.obstacle]
            others = [disk for each in steered.others if not each.obstacle for disk in each.disks]
            return [*steered.shared, *map(self.host.shared, others)], causes
        if image.obstacle:
            return [], [image.obstacle]
        return list(map(self.host.shared, image.storage.disks if image.storage else ())), []


def may_escape(image: Image) -> bool:
    """The kernel charges a file's writeback to the cgroup that first wrote it, such as a copy job.

    QEMU's throttle counts the guest's requests before they reach the cache.
    """
    is_cached = not (image.depth or image.disk.direct or image.disk.read_only)
    return is_cached and not (image.steering and image.steering.cap.throttle)
