"""Removes the caps that are left in QEMU when the service has ended."""

from __future__ import annotations

import time

from vm_iopolicy.host import log
from vm_iopolicy.service.own_events import OwnEvents
from vm_iopolicy.service.steering.qemu import QemuThrottles
from vm_iopolicy.state import capped_domains
from vm_iopolicy.util.paths import Paths

# In seconds, for each of the two passes. systemd ends ExecStopPost after 90.
LONGEST_PASS, INTERVAL = 10.0, 0.2
TIME_PER_GUEST = 0.1


def remove_caps(paths: Paths) -> None:
    """A domain whose cap cannot be removed keeps its mark, for the service's next run."""
    uuids, unknown = capped_domains.uuids(), frozenset({"unknown"})
    throttles = QemuThrottles(paths, OwnEvents())
    throttles.follow(dict.fromkeys(uuids, unknown))
    # Turning a throttle off can hang, so every cap is first raised out of reach.
    for unsure in (unknown, frozenset()):
        give_up = time.monotonic() + LONGEST_PASS + TIME_PER_GUEST * len(uuids)
        while time.monotonic() < give_up:
            throttles.set_caps([], unsure)
            throttles.wait(INTERVAL)
            if throttles.is_in_line():
                break
            time.sleep(INTERVAL)
    for uuid in capped_domains.uuids():
        message = f"the domain {uuid} may keep a cap until vm-iopolicy.service runs again"
        log.emit("failed", f"{message}: {throttles.failure(uuid)}", log.ERROR)
