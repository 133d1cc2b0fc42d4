"""Passes the receiver's answers on to `xl migrate`, and lets the disks be checked in between.

The receiver first prints one line. It speaks again only when it has the whole guest. If xl does not
get that second answer, it resumes the guest on the source.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from vm_iopolicy.hypervisors.migration_driver import SSH, Handover
from vm_iopolicy.util import byte_streams
from vm_iopolicy.util.paths import RUN_DIR
from vm_iopolicy.util.threads import in_background

WRAPPER = os.path.join(os.path.dirname(SSH), "xl-ssh")


@contextmanager
def relayed(handover: Handover) -> Iterator[str]:
    """Yield the shell command that xl is to run in place of ssh."""
    with tempfile.TemporaryDirectory(prefix="xl-", dir=RUN_DIR) as folder:
        pipes = f"{folder}/from-receiver", f"{folder}/to-xl"
        for pipe in pipes:
            os.mkfifo(pipe, 0o600)
        in_background(_relay, *pipes, handover)
        yield f"{WRAPPER} {folder}"


def _relay(incoming: str, outgoing: str, handover: Handover) -> None:
    with suppress(OSError), open(outgoing, "wb") as xl, open(incoming, "rb") as receiver:
        xl.write(receiver.readline())
        xl.flush()
        if has_guest := receiver.read1():
            handover.when_stopped()
            xl.write(has_guest)
            xl.flush()
            handover.when_released()
            byte_streams.forward(receiver, xl)
