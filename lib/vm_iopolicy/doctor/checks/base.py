"""What a check is, and the loops that many share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from vm_iopolicy.doctor.facts import Facts, Guest, Shape, Unknown

ERROR, WARNING, ADVICE, NOTE = SEVERITIES = ("error", "warning", "advice", "note")

NEXT_START = "It takes effect once the guest is shut down and started; a reboot is not enough."


class Hit(NamedTuple):
    detail: str
    remedy: str  # Hits that have the same one make one finding.
    domain: str | None = None
    is_note: bool = False  # A lesser case than the check's severity is for.


class Gap(NamedTuple):
    """Part of what a check should have seen."""

    unknown: Unknown
    domain: str | None = None


class NotApplicable(Exception):
    """This host has nothing for the check to look at."""


Results = Iterator[Hit | Gap]


class Check(NamedTuple):
    id: str
    severity: str
    summary: str
    run: Callable[[Facts], Results]


def check(name: str, severity: str, summary: str) -> Callable[[Callable[[Facts], Results]], Check]:
    return lambda run: Check(name, severity, summary, run)


def unseen(facts: Facts, only: str | None = None) -> Iterator[Gap]:
    """Why some guests are not among the facts. `only` names the one hypervisor that matters."""
    if only and only not in facts.hypervisors:
        raise NotApplicable(f"it concerns only {only}'s guests")
    for name, each in facts.hypervisors.items():
        if only not in (None, name):
            continue
        if isinstance(each, Unknown):
            yield Gap(Unknown(f"{name}'s guests are unknown: {each.reason}", each.hint))
        else:
            yield from (Gap(Unknown(reason)) for reason in each.unreadable)


def of_guests(
    facts: Facts,
    look: Callable[[Guest, Shape], Iterable[str | Unknown]],
    remedy: str | dict[str, str],
    only: str | None = None,
) -> Results:
    """One hit a guest, of all that `look` finds. A remedy may differ by hypervisor."""
    yield from unseen(facts, only)
    for guest in facts.guests:
        if only not in (None, guest.hypervisor):
            continue
        results = [list(look(guest, shape)) for shape in guest.shapes]
        now, later = results[0], results[-1]
        details = []
        for each in dict.fromkeys(now + later):
            if isinstance(each, Unknown):
                yield Gap(each, guest.name)
            elif each in now and each in later:
                details.append(each)
            else:
                details.append(f"{each} {'until' if each in now else 'from'} its next start")
        if details:
            text = remedy if isinstance(remedy, str) else remedy[guest.hypervisor]
            yield Hit(", ".join(details), text, guest.name)
