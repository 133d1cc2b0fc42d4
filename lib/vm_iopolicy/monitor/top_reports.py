"""Produces the reports of `top`, one for each interval."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from vm_iopolicy.monitor import activity_report
from vm_iopolicy.monitor.sample import Consumer, Sample
from vm_iopolicy.monitor.sampler import Sampler
from vm_iopolicy.monitor.time_at_limit import LimitTimer
from vm_iopolicy.util import times
from vm_iopolicy.util.errors import Error, Unreachable, cause

# How often the use of each limit is read. Over a shorter time, the kernel and QEMU let requests
# through too unevenly to show whether a guest is at its limit.
SECONDS_PER_READING = 1.0


def reports(sampler: Sampler, interval: float) -> Iterator[dict[str, Any]]:
    """Return an endless series of reports.

    Raises if the hypervisor cannot be reached now. A later failure is listed in the report.
    """
    first = sampler.take()
    for failure in first.failures:
        raise failure if isinstance(failure, Error) else Unreachable(cause(failure))
    return _reports_after(sampler, first, interval)


def _reports_after(sampler: Sampler, before: Sample, interval: float) -> Iterator[dict[str, Any]]:
    readings = max(1, int(interval / SECONDS_PER_READING))
    while True:
        timers: dict[str, LimitTimer] = defaultdict(LimitTimer)
        drives = {consumer.instance: _drive_names(consumer) for consumer in before.consumers}
        for consumer in before.consumers:
            timers[consumer.instance].observe(consumer.max_rates, drives[consumer.instance])
        for _ in range(readings - 1):
            time.sleep(interval / readings)
            for instance, max_rates in sampler.take_max_rates().items():
                timers[instance].observe(max_rates, drives[instance])
        time.sleep(interval / readings)
        after = sampler.take()
        for consumer in after.consumers:
            timers[consumer.instance].observe(consumer.max_rates, _drive_names(consumer))
        now = times.timestamp(time.time())
        yield {"time": now, **activity_report.between(before, after, timers)}
        before = after


def timers_between(before: Sample, after: Sample) -> dict[str, LimitTimer]:
    """Judge the use of each limit by the whole time between two samples."""
    timers: dict[str, LimitTimer] = defaultdict(LimitTimer)
    for consumer in (*before.consumers, *after.consumers):
        timers[consumer.instance].observe(consumer.max_rates, _drive_names(consumer))
    return timers


def _drive_names(consumer: Consumer) -> list[str]:
    """Host jobs have no disks of their own. The empty name stands for all of their I/O."""
    return [drive.name for drive in consumer.drives] or [""]
