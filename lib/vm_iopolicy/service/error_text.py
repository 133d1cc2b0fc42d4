"""Formats an error for the journal, when the service continues after it."""

import traceback

from vm_iopolicy.util.errors import Error, cause


def describe(error: Exception) -> str:
    """Return the cause of an expected error, and the traceback of any other."""
    is_expected = isinstance(error, Error | OSError)
    return cause(error) if is_expected else "".join(traceback.format_exception(error))
