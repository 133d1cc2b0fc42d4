"""Reports a start that has failed after our edits, and how to take those edits back."""

from __future__ import annotations

import shlex
from contextlib import suppress

from vm_iopolicy.host import log
from vm_iopolicy.state import domain_files
from vm_iopolicy.util.paths import Paths


def report(paths: Paths, name: str, key: str, began: float, what: str) -> None:
    """Report the start in the journal and to `status`. `what` is a sentence naming the edits."""
    # A start that we refused has its cause on record already.
    if domain_files.was_refused(paths, key, since=began):
        return
    revert = shlex.join(["vm-iopolicy", "revert", *["--"] * name.startswith("-"), name])
    message = (
        f"{what}. To take our edits back, remove their settings from the policy, or run: {revert}"
    )
    log.emit("failed", message, log.ERROR, name)
    with suppress(OSError):
        domain_files.record_incident(paths, name, key, domain_files.START, message, refused=False)
