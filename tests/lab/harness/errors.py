"""The exceptions that the lab raises."""


class LabError(Exception):
    """The lab could not do what was asked."""


class CommandError(LabError):
    """A command failed or ran out of time."""


class EmulatorError(LabError):
    """An emulated host crashed. This says nothing about the product and may be retried."""


class WaitError(LabError):
    """Something that was waited for did not happen in time."""


class NoProgressError(LabError):
    """A guest's agent does not answer."""
