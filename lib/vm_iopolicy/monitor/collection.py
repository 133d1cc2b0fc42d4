"""One run of `metrics`. What cannot be collected is left out, and said to be."""

from __future__ import annotations

import os
import stat
import tempfile
import time
from typing import Any

from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.engine.transaction import cause
from vm_iopolicy.hypervisors.detect import Inventory, refuse_to_start_libvirtd
from vm_iopolicy.monitor import prometheus, status_report
from vm_iopolicy.monitor.prometheus import Exposition
from vm_iopolicy.monitor.sample import Sample
from vm_iopolicy.monitor.sampler import Sampler
from vm_iopolicy.monitor.timeouts import TimedCalls
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths


def collect(paths: Paths, patience: float, may_start: bool) -> tuple[Exposition, list[str]]:
    """With the cause of each failure. `may_start` is about a libvirtd that is stopped."""
    out, errands, causes = Exposition(), TimedCalls(patience), []

    def count() -> Sample:
        if not may_start:
            refuse_to_start_libvirtd()
        return Sampler(paths).take()

    def report() -> dict[str, Any]:
        if not may_start:
            refuse_to_start_libvirtd()
        return status_report.report(Inventory.connect().unless_congested(), paths, [])

    out.add("collected_timestamp_seconds", round(time.time(), 3))
    out.add("service_up", qos_targets.is_governed() and not qos_targets.trouble())
    # One after the other: each would find the monitors taken by the other.
    (sample,) = errands.run({"counters": count}).values()
    if not isinstance(sample, BaseException):
        prometheus.add_sample(out, sample)
    failures = [sample] if isinstance(sample, BaseException) else sample.failures
    out.add("collection_success", not failures, part="counters")
    causes += [f"no counters: {cause(each)}" for each in failures]

    (found,) = errands.run({"settings": report}).values()
    out.add("collection_success", not isinstance(found, BaseException), part="settings")
    if not isinstance(found, BaseException):
        prometheus.add_standing(out, found)
    elif cause(found) not in map(cause, failures):
        causes.append(f"no settings: {cause(found)}")
    return out, causes


def check_destination(path: str) -> None:
    if not os.path.isdir(folder := os.path.dirname(os.path.abspath(path))):
        raise Refused(f"{folder} is no directory")
    if not os.path.basename(path) or (
        os.path.lexists(path) and not stat.S_ISREG(os.lstat(path).st_mode)
    ):
        raise Refused(f"{path!r} is no plain file, and would be replaced")


def publish(path: str, text: bytes) -> None:
    """The folder may be node_exporter's user's, so the draft's name must not be foreseeable."""
    folder, name = os.path.split(os.path.abspath(path))
    try:
        descriptor, draft = tempfile.mkstemp(prefix=f".{name}.", dir=folder)
    except OSError as error:
        raise OSError(error.errno, error.strerror, folder) from None
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, 0o644)
            file.write(text)
        os.replace(draft, path)
    except BaseException:
        files.remove(draft)
        raise
