"""Works out what an xl config should contain under a policy."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from vm_iopolicy.engine.change_text import NEXT_START, PlanStep
from vm_iopolicy.hypervisors import redact
from vm_iopolicy.hypervisors.xen import disk_requirements, guest_devices
from vm_iopolicy.hypervisors.xen.guest_devices import LOOP, TAP
from vm_iopolicy.hypervisors.xen.xl import editing, file_replacement
from vm_iopolicy.hypervisors.xen.xl.config import Config
from vm_iopolicy.util.errors import Refused

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.xen.xl.disk_spec import DiskSpec
    from vm_iopolicy.policy.runtime.resolved import Policy


class Revision:
    """The text that one config should have under a policy.

    Our earlier edits are undone first, so the result depends only on the administrator's config.
    `here` is false if the config may be for another host, whose files cannot be checked.
    """

    def __init__(self, config: Config, policy: Policy | None, here: bool = True) -> None:
        self.config = config
        self.text = config.text
        self.obstacle: Refused | None = None  # Why the file stays as it is.
        self.required: dict[str, list[disk_requirements.DiskRequirement]] = {}
        self.warnings: list[str] = []
        self.base = guest_devices.of_config(config)
        try:
            own = editing.without_edits(config)
            self.base = guest_devices.of_config(own)
            self._find_requirements(own, policy, here)
            edits = {
                d.name: disk_requirements.spec_edit(d, self.required[d.name])
                for d in self.base.disks
            }
            self.text = editing.apply_edits(config, {name: e for name, e in edits.items() if e})
            if here and self.alters():
                file_replacement.check(config.origin)
        except Refused as error:
            self.text, self.obstacle = config.text, error
            self._find_requirements(config, policy, here)

    def alters(self) -> bool:
        return self.text != self.config.text

    @cached_property
    def shortfalls(self) -> dict[str, str]:
        """Return what the file has now, for each key whose requirement it does not meet."""
        return {
            f"disks.{disk.name}.{requirement.key}": has
            for disk in guest_devices.of_config(self.config).disks
            for requirement in self.required.get(disk.name, ())
            if (has := requirement.shortfall(disk))
        }

    def steps(self) -> list[PlanStep]:
        origin = self.config.origin
        after = Config(self.text, origin).disks if self.alters() else self.config.disks
        return [
            PlanStep(NEXT_START, f"{old.vdev} in {origin}", _shown(old), _shown(new))
            for old, new in zip(self.config.disks, after, strict=True)
            if old.text != new.text
        ]

    def _find_requirements(self, config: Config, policy: Policy | None, here: bool) -> None:
        self.warnings = []
        for spec, disk in zip(config.disks, self.base.disks, strict=True):
            settings = policy.disk(disk.name, disk.removable) if policy else {}
            found = self.required[disk.name] = disk_requirements.requirements_of(
                disk, settings, False, here
            )
            says_tap = {"tap", "tap2", "tapdisk"}.intersection(spec.prefixes)
            chosen = any(each.fields.get("backing") == TAP or each.direct for each in found)
            if says_tap and disk.backing == LOOP and not chosen:
                self.warnings.append(
                    f"{disk.name}: xl ignores {':'.join(spec.prefixes)}: and uses a loop device "
                    "through dom0's page cache; set backing: tap or loop"
                )


def _shown(spec: DiskSpec) -> str:
    return spec.text.replace(spec.target, redact.disk_target(spec.target))
