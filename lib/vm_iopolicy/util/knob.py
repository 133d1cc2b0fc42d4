"""A knob is one value on the host, or in a hypervisor, that can be read and written."""

from __future__ import annotations

from vm_iopolicy.util.light_typing import Any, NamedTuple

# A knob's value is stored in journals, so it must be something that JSON can hold.
Value = Any


class Knob:
    """The base class of all knobs.

    `kind` and `address` are stored in the ledger. They are all that another process needs to find
    the same knob again.
    """

    kind = ""
    host_wide = False  # Whether it affects more than the domains that ask for it.
    may_vanish = False  # Whether it can disappear at any moment, which is not a failure.
    undo_last = False  # Whether it contains other knobs, and so is restored after them.

    def __init__(self, *address: str) -> None:
        self.address = address

    @property
    def key(self) -> str:
        return " ".join((self.kind, *self.address))

    def as_record(self) -> list[str]:
        return [self.kind, *self.address]

    def describe(self) -> str:
        """Return the knob's name for messages, such as "the scheduler of sda"."""
        raise NotImplementedError

    def exists(self) -> bool:
        """Return False once the disk, process or domain is gone, even if another has its name."""
        raise NotImplementedError

    def check_access(self) -> None:
        """Raise Busy while a write would hang, or while an earlier write may still take effect."""

    def read(self) -> Value:
        raise NotImplementedError

    def prepare(self) -> None:
        """Do slow work in advance, so that `write` is quick. The caller holds no lock."""

    def write(self, value: Value) -> None:
        raise NotImplementedError

    def matches(self, found: Value, wanted: Value) -> bool:
        return bool(found == wanted)

    def format(self, value: Value) -> str:
        return "unset" if value is None else str(value)

    def merge(self, latest: Value, requested: list[Value]) -> Value:
        """Return the value to write when several domains have target values for this knob."""
        return latest


class Target(NamedTuple):
    """A knob and the value that it should have."""

    knob: Knob
    value: Value
