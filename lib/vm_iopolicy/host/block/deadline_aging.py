"""How long mq-deadline keeps a request waiting behind those of a higher I/O class.

The scheduler dispatches nothing of a lower class while a higher one has a single request in
flight, however idle the rest of the disk is. By default that goes on for 10 seconds.
"""

from __future__ import annotations

from vm_iopolicy.host import hung_storage, kernel_files
from vm_iopolicy.host.block.disk_knobs import DiskKnob, Scheduler
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.util.knob import Knob, Value
from vm_iopolicy.util.units import round_up

TUNABLE = "prio_aging_expire"
# In milliseconds.
KERNEL_DEFAULT, SHORTEST, LONGEST = 10_000, 100, 2500
# A lower class can dispatch one queue of requests after each wait. If the wait is as long as this
# many requests take, a guest with 16 in flight takes about 6% of the disk from the higher class.
REQUESTS_A_WAIT = 250


class ClassWait(DiskKnob):
    """Value: milliseconds.

    The ledger records this knob as a scheduler with a longer address. Release 0.4.0 fails on a kind
    that it does not know, but it drops such a record without writing anything.
    """

    kind = Scheduler.kind
    title = "the longest wait behind a higher I/O class"
    host_wide = True

    @classmethod
    def of(cls, disk: Disk) -> Knob:
        return cls(disk.name, disk.number, disk.sequence, TUNABLE)

    def describe(self) -> str:
        return f"{self.title} on {self.address[0]}"

    def exists(self) -> bool:
        return super().exists() and kernel_files.exists(self._file)

    def read(self) -> int:
        """Under another scheduler, this is the value that mq-deadline would start with."""
        hung_storage.check(self.number)
        return int(kernel_files.read_optional(self._file) or KERNEL_DEFAULT)

    def write(self, value: Value) -> None:
        hung_storage.write(self.number, self._file, str(value))

    def format(self, value: Value) -> str:
        return f"{value / 1000:g} s"

    def merge(self, latest: Value, requested: list[Value]) -> Value:
        return min(requested)

    @property
    def _file(self) -> str:
        return self.attribute(f"iosched/{TUNABLE}")


def suited_to(disk: Disk, model: dict[str, int] | None) -> int:
    """Return the shortest wait at which classes still rank the users of this disk."""
    if model:
        wait = round_up(REQUESTS_A_WAIT * 1000 // model["rrandiops"], SHORTEST)
        return max(SHORTEST, min(wait, LONGEST))
    is_ssd = kernel_files.read_optional(f"/sys/dev/block/{disk.number}/queue/rotational") == "0"
    return SHORTEST if is_ssd else LONGEST
