"""The errors that are shown to the administrator. Each class has its exit status."""

from __future__ import annotations


class Error(Exception):
    """`message` names the cause, and `hint` says what to do about it."""

    status = 1

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message


class Refused(Error):
    """The input is invalid or the host cannot do it. Nothing was changed."""


class Busy(Refused):
    """The domain cannot be changed just now."""


class Gone(Refused):
    """The domain no longer exists."""


class Unreachable(Refused):
    """The hypervisor does not answer."""


class RolledBack(Error):
    """A change failed, and the changes before it were rolled back."""

    status = 4


class NeedsAdministrator(Error):
    """A change failed, and the rollback failed too."""

    status = 5


def cause(error: BaseException) -> str:
    """Return the text of an error, for use in a message."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or type(error).__name__
