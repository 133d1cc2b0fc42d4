"""Checks whether udev or tuned sets a scheduler or read-ahead that a policy also sets.

The service then repairs the value, and the other program changes it again, without end.
"""

from __future__ import annotations

from vm_iopolicy.doctor.checks.base import WARNING, Case, Checks, Results, unknown_guests
from vm_iopolicy.doctor.facts import READ_AHEAD, ExternalSetting, Facts, PolicySetting, known

HARMLESS = "Nothing needs to be done, unless a policy later sets a different value there."

CHECKS = Checks()


@CHECKS.add("udev-rule", WARNING, "a udev rule sets a scheduler or read-ahead beneath guests")
def udev_rule(facts: Facts) -> Results:
    remedy = (
        "Remove the rule or narrow it to other devices; to change a file outside /etc, copy it to "
        "/etc/udev/rules.d. Then run `udevadm control --reload` and `vm-iopolicy apply`. Or keep "
        "the rule, and take the key out of the policy."
    )
    return _conflicts(facts, known(facts.udev), "{}", remedy)


@CHECKS.add("tuned", WARNING, "tuned sets a scheduler or read-ahead beneath guests")
def tuned(facts: Facts) -> Results:
    remedy = (
        "Make a profile that includes the present one and has `enabled=false` in the section that "
        "sets this, usually `[disk]`; see tuned.conf(5). Switch to it with `tuned-adm profile`, "
        "then run `vm-iopolicy apply`. Or take the key out of the policy."
    )
    return _conflicts(facts, known(facts.tuned), "the profile {}", remedy)


def _conflicts(
    facts: Facts, external_settings: list[ExternalSetting], source_format: str, remedy: str
) -> Results:
    yield from unknown_guests(facts)
    policy_settings = known(facts.policy_settings) if external_settings else []
    harmless: dict[str, list[str]] = {}
    for external in external_settings:
        action = f"{source_format.format(external.source)} sets the {external.setting}"
        action += f" to {_format_value(external.setting, external.value)}" if external.value else ""
        ours = [
            each
            for each in policy_settings
            if (each.device, each.setting) == (external.device, external.setting)
        ]
        for own in ours:
            if not _is_compatible(external, own):
                wanted = _format_value(own.setting, own.value)
                yield Case(f"{action}, and the policy to {wanted}", remedy, own.domain)
        if not ours:
            harmless.setdefault(action, []).append(external.title)
    for action, titles in harmless.items():
        where = ", ".join(titles) if len(titles) <= 3 else f"{len(titles)} devices"
        yield Case(f"{action} on {where}", HARMLESS, is_note=True)


def _is_compatible(external: ExternalSetting, own: PolicySetting) -> bool:
    value = external.value or ""
    if value.startswith(">") and value[1:].isdecimal() and own.value.isdecimal():
        return int(own.value) >= int(value[1:])
    return value == own.value


def _format_value(setting: str, value: str) -> str:
    return f"{value.replace('>', 'at least ')} KiB" if setting == READ_AHEAD else value
