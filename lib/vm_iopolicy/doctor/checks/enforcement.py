"""Checks that the settings in the policy files are in force."""

from __future__ import annotations

from vm_iopolicy.doctor.checks.base import WARNING, Case, Checks, Results, Unchecked, unknown_guests
from vm_iopolicy.doctor.facts import Facts, StorageFacts, Unknown, UnmetSetting, known

CHECKS = Checks()


@CHECKS.add("uncalibrated", WARNING, "weights and minimums do not work on an uncalibrated disk")
def uncalibrated(facts: Facts) -> Results:
    yield from unknown_guests(facts)
    for setting in known(facts.unmet_settings):
        for disk in _disks_to_calibrate(facts, setting):
            remedy = (
                f"Run `vm-iopolicy calibrate {disk}`, with `--online` if guests are using the "
                "disk. Then run `vm-iopolicy apply`."
            )
            yield Case(f"{setting.key} has no effect on {disk}", remedy, setting.domain)


@CHECKS.add("not-enforced", WARNING, "a setting in the policy is not in force")
def not_enforced(facts: Facts) -> Results:
    repair = "Run `vm-iopolicy apply`. If it drifts again, look for a program that changes it."
    correct = "Remove the cause, or remove the key from the policy."
    yield from unknown_guests(facts)
    for setting in known(facts.unmet_settings):
        if setting.is_unknown:
            yield Unchecked(Unknown(f"{setting.domain}: {setting.description}"), setting.domain)
        elif not _disks_to_calibrate(facts, setting):
            yield Case(
                setting.description, repair if setting.is_drifted else correct, setting.domain
            )


def _disks_to_calibrate(facts: Facts, setting: UnmetSetting) -> list[str]:
    """Return the disks beneath the setting's guest that lack a model which the setting needs."""
    if setting.is_drifted or not setting.key.endswith((".weight", ".minimum")):
        return []
    disks = [
        disk
        for guest in facts.guests
        if guest.name == setting.domain
        for disk in guest.configs[0].disks
        if not setting.key.startswith("disks.") or setting.key == f"disks.{disk.name}.weight"
    ]
    stores = [facts.backings.get(disk.path or "") for disk in disks]
    devices = {name for each in stores if isinstance(each, StorageFacts) for name in each.devices}
    return sorted(devices & known(facts.uncalibrated))
