"""What the journal is told of an error that the service outlives."""

import traceback

from vm_iopolicy.engine.transaction import cause
from vm_iopolicy.util.errors import Error


def describe(error: Exception) -> str:
    """With its traceback, if nobody foresaw it."""
    is_foreseen = isinstance(error, Error | OSError)
    return cause(error) if is_foreseen else "".join(traceback.format_exception(error))
