"""Checks that the settings in the policy files are in force."""

from __future__ import annotations

import json

from vm_iopolicy.doctor.checks.base import (
    NOTE,
    WARNING,
    Case,
    Checks,
    Results,
    Unchecked,
    unknown_guests,
)
from vm_iopolicy.doctor.facts import Facts, StorageFacts, Unknown, UnmetSetting, known

STEER = "controller: throttle"

CHECKS = Checks()


@CHECKS.add("uncalibrated", WARNING, "weights and minimums do not work on an uncalibrated disk")
def uncalibrated(facts: Facts) -> Results:
    yield from unknown_guests(facts)
    for setting in known(facts.unmet_settings):
        for disk in _disks_to_calibrate(facts, setting):
            remedy = (
                f"Run `vm-iopolicy calibrate {disk}`, with `--online` if guests are using the "
                f"disk. Or add `disks: {{/dev/{disk}: {{{STEER}}}}}` to host.yaml, which needs no "
                "calibration; a path in /dev/disk/by-id is safer across reboots. "
                "Then run `vm-iopolicy apply`."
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


@CHECKS.add("datastore-entry", WARNING, "an entry under `datastores` in host.yaml has no effect")
def datastore_entry(facts: Facts) -> Results:
    found = known(facts.datastores)
    for first, second, name in found.overlaps:
        detail = f"{second}: {name} already belongs to the entry {first}"
        yield Case(detail, "Merge the two entries. An entry stands for a whole datastore.")
    # A guest that could not be read may be the one that uses the entry.
    if found.unmatched and (unknown := list(unknown_guests(facts))):
        yield from unknown
        return
    remedy = (
        "Correct the path or URI under `match`, or mount the storage. `vm-iopolicy top` shows the "
        "datastores that guests use. An entry for guests that are still to come can stay."
    )
    for name, source in found.unmatched:
        yield Case(f"{name}: no guest's disk is on {source}", remedy)


@CHECKS.add("unsteered", NOTE, "guests share storage on which weights work only with steering")
def unsteered(facts: Facts) -> Results:
    yield from unknown_guests(facts)
    for name, match, guests in known(facts.datastores).unsteered:
        if match:
            entry = f"{{match: [{json.dumps(match, ensure_ascii=False)}], {STEER}}}"
            edit = f"add `datastores: {{NAME: {entry}}}` to host.yaml, with a name of your choice"
        else:
            edit = f"add `{STEER}` to the entry {name} in host.yaml"
        remedy = (
            f"Before you give these guests a weight, a minimum or a shipped profile, {edit}. "
            "See /usr/share/doc/vm-iopolicy/datastores.md."
        )
        yield from (Case(name, remedy, guest) for guest in guests if len(guests) > 1)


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
    usable = [each for each in stores if isinstance(each, StorageFacts) and each.reaches_its_disks]
    devices = {name for each in usable for name in each.devices}
    return sorted(devices & known(facts.uncalibrated))
