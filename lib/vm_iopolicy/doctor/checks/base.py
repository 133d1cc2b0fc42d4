"""Defines a check and its results, and has the loop over guests that many checks share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from vm_iopolicy.doctor.facts import Facts, GuestConfig, GuestFacts, Unknown

ERROR, WARNING, ADVICE, NOTE = SEVERITIES = ("error", "warning", "advice", "note")

NEXT_START = "It takes effect once the guest is shut down and started; a reboot is not enough."


class Case(NamedTuple):
    """One place where a check has found its problem."""

    detail: str
    remedy: str  # Cases with the same remedy are reported as one finding.
    domain: str | None = None
    is_note: bool = False  # Report it as a note, whatever the check's severity.


class Unchecked(NamedTuple):
    """Something that a check should have examined, but could not."""

    unknown: Unknown
    domain: str | None = None


class NothingToCheck(Exception):
    """This host has nothing for the check to look at."""


Results = Iterator[Case | Unchecked]
Function = Callable[[Facts], Results]


class Check(NamedTuple):
    id: str
    severity: str
    summary: str
    run: Function


class Checks(list[Check]):
    """The checks of one module, in the order of their definitions."""

    def add(self, name: str, severity: str, summary: str) -> Callable[[Function], Function]:
        """Return a decorator that adds a function to the list, as the check with this id."""

        def register(run: Function) -> Function:
            self.append(Check(name, severity, summary, run))
            return run

        return register


def unknown_guests(facts: Facts, only: str | None = None) -> Iterator[Unchecked]:
    """Yield the reasons why guests are missing from the facts. `only` selects one hypervisor."""
    if only and only not in facts.hypervisors:
        raise NothingToCheck(f"it concerns only {only}'s guests")
    for name, each in facts.hypervisors.items():
        if only not in (None, name):
            continue
        if isinstance(each, Unknown):
            yield Unchecked(Unknown(f"{name}'s guests are unknown: {each.reason}", each.hint))
        else:
            yield from (Unchecked(Unknown(reason)) for reason in each.unreadable)


def check_each_guest(
    facts: Facts,
    examine: Callable[[GuestFacts, GuestConfig], Iterable[str | Unknown]],
    remedy: str | dict[str, str],
    only: str | None = None,
) -> Results:
    """Yield one case for each guest, with the details that `examine` finds in its configurations.

    `remedy` is one text, or a text for each hypervisor.
    """
    yield from unknown_guests(facts, only)
    for guest in facts.guests:
        if only not in (None, guest.hypervisor):
            continue
        results = [list(examine(guest, config)) for config in guest.configs]
        now, later = results[0], results[-1]
        details = []
        for each in dict.fromkeys(now + later):
            if isinstance(each, Unknown):
                yield Unchecked(each, guest.name)
            elif each in now and each in later:
                details.append(each)
            else:
                details.append(f"{each} {'until' if each in now else 'from'} its next start")
        if details:
            text = remedy if isinstance(remedy, str) else remedy[guest.hypervisor]
            yield Case(", ".join(details), text, guest.name)
