"""Follows the starts of Xen's domains, on a thread of its own: a failed one is soon gone."""

from __future__ import annotations

import threading
import time

from vm_iopolicy.host import log
from vm_iopolicy.hypervisors.xen.dom0 import xenstore
from vm_iopolicy.hypervisors.xen.start_monitor import Starts
from vm_iopolicy.service import failures
from vm_iopolicy.util.errors import Unreachable
from vm_iopolicy.util.paths import Paths

POLL = 0.2
RECONNECT = 5.0


def launch(paths: Paths) -> None:
    threading.Thread(target=_run, args=[paths], daemon=True).start()


def _run(paths: Paths) -> None:
    while True:
        try:
            _follow(paths)
        except Unreachable:
            pass  # The adopter has the same trouble, and logs it.
        except Exception as error:
            log.emit("failed", failures.describe(error), log.ERROR)
        time.sleep(RECONNECT)


def _follow(paths: Paths) -> None:
    with xenstore.connect() as store:
        store.watch("@introduceDomain")
        starts = Starts(store, paths)
        while True:
            if starts.under_way():
                time.sleep(POLL)
            if store.changes(wait=not starts.under_way()):
                starts.find_new()
            starts.look()
