"""One report an interval, for as long as they are asked for."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from vm_iopolicy.engine.transaction import cause
from vm_iopolicy.monitor import activity
from vm_iopolicy.monitor.sample import Sample, User
from vm_iopolicy.monitor.sampler import Sampler
from vm_iopolicy.monitor.time_at_limit import Stopwatch
from vm_iopolicy.util import times
from vm_iopolicy.util.errors import Error, Unreachable

# Over less than this, the kernel's and QEMU's limits let requests through too unevenly to tell.
SECONDS_A_LOOK = 1.0


def reports(sampler: Sampler, interval: float) -> Iterator[dict[str, Any]]:
    """Raises at once if the hypervisor cannot be reached. Later, that is part of a report."""
    first = sampler.take()
    for failure in first.failures:
        raise failure if isinstance(failure, Error) else Unreachable(cause(failure))
    return _following(sampler, first, interval)


def _following(sampler: Sampler, before: Sample, interval: float) -> Iterator[dict[str, Any]]:
    looks = max(1, int(interval / SECONDS_A_LOOK))
    while True:
        watches: dict[str, Stopwatch] = defaultdict(Stopwatch)
        drives = {user.run: _drives(user) for user in before.users}
        for user in before.users:
            watches[user.run].look(user.caps, drives[user.run])
        for _ in range(looks - 1):
            time.sleep(interval / looks)
            for run, caps in sampler.take_caps().items():
                watches[run].look(caps, drives[run])
        time.sleep(interval / looks)
        after = sampler.take()
        for user in after.users:
            watches[user.run].look(user.caps, _drives(user))
        now = times.moment(time.time())
        yield {"time": now, **activity.between(before, after, watches)}
        before = after


def _drives(user: User) -> list[str]:
    return [drive.name for drive in user.drives] or [""]
