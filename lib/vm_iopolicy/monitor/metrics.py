"""Collects the metrics for one run of `metrics`.

A part that cannot be collected is left out, and `collection_success` reports that.
"""

from __future__ import annotations

import time
from typing import Any

from vm_iopolicy.engine.qos import governor_status
from vm_iopolicy.hypervisors.detect import refuse_to_start_libvirtd
from vm_iopolicy.hypervisors.inventory import Inventory
from vm_iopolicy.monitor import prometheus, status_report
from vm_iopolicy.monitor.prometheus import Exposition
from vm_iopolicy.monitor.sample import Sample
from vm_iopolicy.monitor.sampler import Sampler
from vm_iopolicy.monitor.timed_calls import TimedCalls
from vm_iopolicy.util.errors import cause
from vm_iopolicy.util.paths import Paths


def collect(paths: Paths, timeout: float, may_start: bool) -> tuple[Exposition, list[str]]:
    """Return the metrics and the cause of each failure.

    `may_start` says whether connecting to libvirt may start a libvirtd that is stopped.
    """
    out, calls, causes = Exposition(), TimedCalls(timeout), []

    def take_sample() -> Sample:
        if not may_start:
            refuse_to_start_libvirtd()
        return Sampler(paths).take()

    def report() -> dict[str, Any]:
        if not may_start:
            refuse_to_start_libvirtd()
        inventory = Inventory.connect().unless_congested()
        return status_report.report(inventory, paths, [], with_datastores=False)

    out.add("collected_timestamp_seconds", round(time.time(), 3))
    out.add("service_up", governor_status.is_governed() and not governor_status.trouble())
    # The two parts run one after the other, because both need each guest's QEMU monitor.
    (sample,) = calls.run({"counters": take_sample}).values()
    if not isinstance(sample, BaseException):
        prometheus.add_sample(out, sample)
    failures = [sample] if isinstance(sample, BaseException) else sample.failures
    out.add("collection_success", not failures, part="counters")
    causes += [f"no counters: {cause(each)}" for each in failures]

    (status,) = calls.run({"settings": report}).values()
    out.add("collection_success", not isinstance(status, BaseException), part="settings")
    if not isinstance(status, BaseException):
        prometheus.add_status(out, status)
    elif cause(status) not in map(cause, failures):
        causes.append(f"no settings: {cause(status)}")
    return out, causes
