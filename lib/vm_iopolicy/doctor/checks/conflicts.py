"""Others that set a scheduler or read-ahead. The service puts ours back, and so it goes on."""

from __future__ import annotations

from vm_iopolicy.doctor.checks.base import WARNING, Hit, Results, check, unseen
from vm_iopolicy.doctor.facts import READ_AHEAD, Facts, Rival, Wish, known

HARMLESS = "None is needed, unless a policy comes to set another value there."


@check("udev-rule", WARNING, "a udev rule sets a scheduler or read-ahead beneath guests")
def udev_rule(facts: Facts) -> Results:
    remedy = (
        "Remove the rule or narrow it to other devices; to change a file outside /etc, copy it to "
        "/etc/udev/rules.d. Then run `udevadm control --reload` and `vm-iopolicy apply`. Or keep "
        "the rule, and take the key out of the policy."
    )
    return _contest(facts, known(facts.udev), "{}", remedy)


@check("tuned", WARNING, "tuned sets a scheduler or read-ahead beneath guests")
def tuned(facts: Facts) -> Results:
    remedy = (
        "Make a profile that includes the present one and has `enabled=false` in the section that "
        "sets this, usually `[disk]`; see tuned.conf(5). Switch to it with `tuned-adm profile`, "
        "then run `vm-iopolicy apply`. Or take the key out of the policy."
    )
    return _contest(facts, known(facts.tuned), "the profile {}", remedy)


def _contest(facts: Facts, rivals: list[Rival], form: str, remedy: str) -> Results:
    yield from unseen(facts)
    wishes = known(facts.wishes) if rivals else []
    unopposed: dict[str, list[str]] = {}
    for rival in rivals:
        deed = f"{form.format(rival.source)} sets the {rival.setting}"
        deed += f" to {_spell(rival.setting, rival.value)}" if rival.value else ""
        ours = [w for w in wishes if (w.device, w.setting) == (rival.device, rival.setting)]
        for wish in ours:
            if not _agree(rival, wish):
                wanted = _spell(wish.setting, wish.value)
                yield Hit(f"{deed}, and the policy to {wanted}", remedy, wish.domain)
        if not ours:
            unopposed.setdefault(deed, []).append(rival.title)
    for deed, titles in unopposed.items():
        where = ", ".join(titles) if len(titles) <= 3 else f"{len(titles)} devices"
        yield Hit(f"{deed} on {where}", HARMLESS, is_note=True)


def _agree(rival: Rival, wish: Wish) -> bool:
    value = rival.value or ""
    if value.startswith(">") and value[1:].isdecimal() and wish.value.isdecimal():
        return int(wish.value) >= int(value[1:])
    return value == wish.value


def _spell(setting: str, value: str) -> str:
    return f"{value.replace('>', 'at least ')} KiB" if setting == READ_AHEAD else value
