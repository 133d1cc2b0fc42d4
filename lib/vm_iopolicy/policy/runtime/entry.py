"""The value of one policy key, together with the file or override that set it."""

from __future__ import annotations

from vm_iopolicy.policy.runtime.problems import Problem

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from vm_iopolicy.policy.runtime.compiled_types import File, Position

# Lines and columns in files start at 1, so these positions mark the values of overrides. Those of
# the override `profile=NAME` replace lower values, as a file's do. Others are merged with them.
OVERRIDE_POSITION, PROFILE_POSITION = (0, 0), (0, 1)


class Entry:
    """The value is None if the key was removed. A higher `depth` means a higher precedence."""

    def __init__(self, value: Any, file: File, position: Position, depth: int) -> None:
        self.value = value
        self.file = file
        self.position = position
        self.depth = depth
        self.is_override = position in (OVERRIDE_POSITION, PROFILE_POSITION)
        # If an override changed only a part of a file's value, this is the file's entry.
        self.beneath: Entry | None = None
        self.replaced: Entry | None = None  # The entry of a lower file that this one replaces.

    @property
    def origin(self) -> str:
        if not self.is_override:
            return f"{self.file['path']}:{self.position[0]}"
        return self.file["path"] + (f", over {self.beneath.origin}" if self.beneath else "")

    def merged(self, lower: Entry | None, value: Any) -> Entry:
        """Return the entry for `value`, which is the result of this override applied to `lower`."""
        entry = Entry(value, self.file, self.position, self.depth)
        if lower and lower.value is not None:
            entry.beneath = lower.beneath if lower.is_override else lower
        return entry

    def problem(self, cause: str, hint: str | None) -> Problem:
        if self.is_override:
            return Problem.of_file(self.file["text"], cause, hint)
        return Problem.at(self.file["path"], self.file["text"], self.position, cause, hint)
