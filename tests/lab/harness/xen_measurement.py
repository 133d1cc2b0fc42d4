"""Rates of Xen guests: dom0 counts for disks on volumes, and the guest for files and NICs."""

import ast
from collections.abc import Iterator, Sequence

from tests.lab.harness.agent import Counters, Progress
from tests.lab.harness.measurement import Measurement, Rates
from tests.lab.harness.system import System
from tests.lab.harness.xen_guest import XenGuest

IDLE = ""


def measure(host: System, guests: Sequence[XenGuest], seconds: float, settle: float) -> Measurement:
    sources = [guest.name for guest in guests if _self_counted(guest)]
    sources += [disk.path for guest in guests for disk in guest.disks if disk.is_volume]
    command = ["lab-probe", "measure", str(settle), str(seconds), *sources]
    before, after = ast.literal_eval(host.run(command, timeout=settle + seconds + 120).stdout)

    def readings(source: str):
        (first, start), (last, end) = before[source], after[source]
        return first, last, end - start

    def parts(guest: XenGuest) -> Iterator[Sequence[float]]:
        """Return the fields of `Rates` for each device."""
        yield [0] * 6
        for disk in guest.disks:
            if disk.is_volume:
                first, last, elapsed = readings(disk.path)
                yield [*((new - old) / elapsed for old, new in zip(first, last, strict=True)), 0, 0]
        for device in _self_counted(guest):
            *answers, elapsed = readings(guest.name)
            old, new = (Progress.parse(each).devices.get(device, Counters()) for each in answers)
            iops, bps = (new.requests - old.requests) / elapsed, (new.bytes - old.bytes) / elapsed
            yield {
                "read": [iops, 0, bps, 0, 0, 0],
                "write": [0, iops, 0, bps, 0, 0],
                "send": [0, 0, 0, 0, bps, 0],
                "receive": [0, 0, 0, 0, 0, bps],
            }[guest.workload(device).removeprefix("rand")]

    first, last, elapsed = readings(IDLE)
    rates = {guest.name: Rates(*map(sum, zip(*parts(guest), strict=True))) for guest in guests}
    return Measurement(100 * (last - first) / elapsed, rates)


def _self_counted(guest: XenGuest) -> list[str]:
    devices = [disk.vdev for disk in guest.disks if not disk.is_volume]
    devices += [f"eth{index}" for index in range(guest.nics)]
    return [device for device in devices if guest.workload(device) != "idle"]
