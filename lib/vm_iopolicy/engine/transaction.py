"""Makes a list of changes so that either all of them happen or none does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from vm_iopolicy.host import log
from vm_iopolicy.util.errors import Error, NeedsAdministrator, RolledBack, cause
from vm_iopolicy.util.knob import Knob, Value
from vm_iopolicy.util.light_typing import Any, NamedTuple


class Change(NamedTuple):
    knob: Knob
    before: Value
    after: Value
    # Given the value found, returns the error message for a read-back that failed.
    describe_failure: Callable[[Value], str] | None = None

    def describe(self) -> str:
        knob = self.knob
        return f"{knob.describe()}: {knob.format(self.before)} -> {knob.format(self.after)}"

    def as_record(self) -> dict[str, Any]:
        return {"knob": self.knob.as_record(), "before": self.before, "after": self.after}

    def make(self) -> None:
        """Write the value, and read it back. Raise Error if it has not taken effect."""
        knob = self.knob
        try:
            knob.write(self.after)
            found = knob.read()
        except Exception as error:
            if knob.may_vanish and not knob.exists():
                return
            raise Error(f"cannot set {knob.describe()}: {cause(error)}") from error
        if knob.matches(found, self.after) or (knob.may_vanish and not knob.exists()):
            return
        if self.describe_failure:
            raise Error(self.describe_failure(found))
        raise Error(
            f"{knob.describe()} did not take effect: "
            f"wanted {knob.format(self.after)}, found {knob.format(found)}"
        )


class Stuck(NamedTuple):
    """A change that could not be undone."""

    change: Change
    cause: str


def log_changes(name: str, changes: Sequence[Change]) -> None:
    for change in changes:
        log.emit("changed", change.describe(), domain=name)


def run_transaction(
    changes: Sequence[Change],
    record_undo: Callable[[list[Change]], None],
    commit: Callable[[], None],
    abandon: Callable[[list[Stuck]], None],
) -> None:
    """Make the changes in order, or leave everything as it was.

    `record_undo` stores the undo records before each change. Either `commit` or `abandon` then
    clears them.
    """
    begun: list[Change] = []
    try:
        for change in changes:
            record_undo([*begun, change])
            begun.append(change)
            change.make()
        commit()
    except BaseException as error:
        if not begun:
            raise
        stuck = undo(begun)
        try:
            abandon(stuck)
        except OSError as second:
            # The undo records stay, and the next run finds that there is nothing left to undo.
            error.add_note(cause(second))
        if stuck:
            left = "; ".join(each.cause for each in stuck)
            raise NeedsAdministrator(
                f"{cause(error)}; and the rollback failed too: {left}",
                "remove the cause, then run: vm-iopolicy apply",
            ) from error
        if isinstance(error, RolledBack | NeedsAdministrator) or not isinstance(error, Exception):
            raise
        if isinstance(error, Error):
            raise RolledBack(f"{error.message}; rolled back", error.hint) from error
        raise RolledBack(f"{cause(error)}; rolled back") from error


def must_outlast(earlier: Knob, later: Knob) -> bool:
    """Return whether `earlier` must not be restored before `later` is.

    For example, a fixed iocost rate that is left without its model throttles the whole disk.
    """
    return earlier.host_wide and later.host_wide and earlier.address == later.address


def undo(
    begun: Sequence[Change], record_undo: Callable[[list[Change]], None] | None = None
) -> list[Stuck]:
    """Undo the changes, last first, and return those that could not be undone.

    A knob that someone else has changed since is left alone.
    """
    stuck: list[Stuck] = []
    for position, change in reversed(list(enumerate(begun))):
        knob = change.knob
        if any(must_outlast(knob, each.change.knob) for each in stuck):
            stuck.append(
                Stuck(change, f"{knob.describe()} is kept, because another setting depends on it")
            )
            continue
        try:
            if not knob.exists():
                continue
            knob.check_access()
            found = knob.read()
            # Only the last change can have stopped half way, at neither its old nor its new value.
            ours = change is begun[-1] or knob.matches(found, change.after)
            if ours and not knob.matches(found, change.before):
                # A kill can stop this write half way too, so first make it the last one recorded.
                if record_undo and not stuck and change is not begun[-1]:
                    with contextlib.suppress(OSError):
                        record_undo(list(begun[: position + 1]))
                Change(knob, found, change.before).make()
        except Exception as error:
            stuck.append(Stuck(change, cause(error)))
    return stuck
