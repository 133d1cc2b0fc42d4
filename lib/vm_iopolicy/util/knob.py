"""Something on the host or in a hypervisor that can be read and written."""

from __future__ import annotations

from typing import Any, NamedTuple

# Whatever JSON can hold, since values go into journals.
Value = Any


class Knob:
    """`kind` and `address` are all that another process needs to find the same knob again."""

    kind = ""
    host_wide = False  # Whether it affects more than the domains that want it.
    may_vanish = False  # Whether it can go at any moment, which is then no failure.
    undo_last = False  # Whether others lie inside it, so that it is the last to be put back.
    ledger_only = False  # Whether it is only an entry in the ledger, on which the governor acts.

    def __init__(self, *address: str) -> None:
        self.address = address

    @property
    def key(self) -> str:
        return " ".join((self.kind, *self.address))

    def as_record(self) -> list[str]:
        return [self.kind, *self.address]

    def describe(self) -> str:
        raise NotImplementedError

    def exists(self) -> bool:
        """False once the disk, process or domain is gone, even if another has its name."""
        raise NotImplementedError

    def check_access(self) -> None:
        """Raises Busy while a write would hang, or an earlier write may still take effect."""

    def read(self) -> Value:
        raise NotImplementedError

    def prepare(self) -> None:
        """Slow work that shortens a write, for a caller that holds no lock."""

    def write(self, value: Value) -> None:
        raise NotImplementedError

    def matches(self, found: Value, wanted: Value) -> bool:
        return bool(found == wanted)

    def format(self, value: Value) -> str:
        return "unset" if value is None else str(value)

    def merge(self, latest: Value, wishes: list[Value]) -> Value:
        """The value to write when several domains share the knob."""
        return latest


class Target(NamedTuple):
    knob: Knob
    value: Value
