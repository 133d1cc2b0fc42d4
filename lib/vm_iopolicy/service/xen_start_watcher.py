"""Follows the starts of Xen's domains in a thread, because a domain that fails is soon gone."""

from __future__ import annotations

import threading
import time

from vm_iopolicy.host import log
from vm_iopolicy.hypervisors.xen.dom0 import xenstore
from vm_iopolicy.hypervisors.xen.start_monitor import StartMonitor
from vm_iopolicy.service import error_text
from vm_iopolicy.util.errors import Unreachable
from vm_iopolicy.util.paths import Paths

# In seconds.
POLL_INTERVAL = 0.2
RECONNECT_INTERVAL = 5.0


def start(paths: Paths) -> None:
    threading.Thread(target=_run, args=[paths], daemon=True).start()


def _run(paths: Paths) -> None:
    while True:
        try:
            _follow(paths)
        except Unreachable:
            pass  # The thread watcher gets the same error, and logs it.
        except Exception as error:
            log.emit("failed", error_text.describe(error), log.ERROR)
        time.sleep(RECONNECT_INTERVAL)


def _follow(paths: Paths) -> None:
    with xenstore.connect() as store:
        store.watch("@introduceDomain")
        starts = StartMonitor(store, paths)
        while True:
            if starts.has_starts():
                time.sleep(POLL_INTERVAL)
            if store.changes(wait=not starts.has_starts()):
                starts.find_new()
            starts.check()
