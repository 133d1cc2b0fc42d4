"""Checks that the settings in the policy files are in force."""

from __future__ import annotations

from vm_iopolicy.doctor.checks.base import (
    NOTE,
    WARNING,
    Case,
    Checks,
    Results,
    Unchecked,
    unknown_guests,
)
from vm_iopolicy.doctor.facts import Facts, StorageFacts, Unknown, known

CHECKS = Checks()


@CHECKS.add("uncalibrated", NOTE, "calibrating a steered disk makes its shares finer and faster")
def uncalibrated(facts: Facts) -> Results:
    yield from unknown_guests(facts)
    # These disks would still be steered if they had a model.
    beneath_one_writer = {
        name
        for each in facts.backings.values()
        if isinstance(each, StorageFacts) and each.has_one_writer
        for name in each.devices
    }
    for guest in facts.guests:
        stores = [facts.backings.get(disk.path or "") for disk in guest.configs[0].disks]
        usable = [s for s in stores if isinstance(s, StorageFacts) and s.reaches_its_disks]
        devices = {name for each in usable for name in each.devices} - beneath_one_writer
        for disk in sorted(devices & known(facts.uncalibrated)) if guest.has_weight else ():
            remedy = (
                f"Run `vm-iopolicy calibrate {disk}`, with `--online` if guests are using the "
                "disk. The kernel then enforces the weights there, and no guest needs a restart."
            )
            yield Case(f"{disk} has no model", remedy, guest.name)


@CHECKS.add("not-enforced", WARNING, "a setting in the policy is not in force")
def not_enforced(facts: Facts) -> Results:
    repair = "Run `vm-iopolicy apply`. If it drifts again, look for a program that changes it."
    correct = "Remove the cause, or remove the key from the policy."
    yield from unknown_guests(facts)
    for setting in known(facts.unmet_settings):
        if setting.is_unknown:
            yield Unchecked(Unknown(f"{setting.domain}: {setting.description}"), setting.domain)
        else:
            yield Case(
                setting.description, repair if setting.is_drifted else correct, setting.domain
            )


@CHECKS.add("lost-policy", WARNING, "a guest has lost its policy")
def lost_policy(facts: Facts) -> Results:
    remedy = (
        "Match the guest by a tag, which follows renames and clones: see `vm-iopolicy tag`. To "
        "accept the guest as it is, run `vm-iopolicy apply DOMAIN`."
    )
    yield from unknown_guests(facts)
    for domain, message in known(facts.matches).lost:
        yield Case(message, remedy, domain)


@CHECKS.add("unmatched", WARNING, "a policy file or a device's name matches nothing")
def unmatched(facts: Facts) -> Results:
    remedy = (
        "Correct the name, or remove it. If all hosts get the same files, write "
        "`unmatched: ignore` in host.yaml."
    )
    yield from unknown_guests(facts)
    for domain, message in known(facts.matches).unmatched:
        yield Case(message, remedy, domain)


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
