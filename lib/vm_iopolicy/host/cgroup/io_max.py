"""The knob for a cgroup's io.max, the format of its lines, and how the kernel rounds IOPS."""

from __future__ import annotations

import math

from vm_iopolicy.host import hung_storage, kernel_files
from vm_iopolicy.host.cgroup import adjustments
from vm_iopolicy.host.cgroup.hierarchy import TOP, title_of
from vm_iopolicy.util.knob import Knob, Value

LIMITS = ("rbps", "wbps", "riops", "wiops")
LOWEST_LIMIT = 2
# The kernel rounds a limit on requests down to a whole number in each tenth of a second.
IOPS_STEP = 10
# From Linux 6.10 the kernel used a fiftieth of a second on SSDs. That ended with 6.19, and with the
# stable releases in FINE_AGAIN.
COARSE_IOPS_STEP = 50
COARSE_SINCE, COARSE_UNTIL = (6, 10), (6, 19)
FINE_AGAIN = {(6, 12): 63, (6, 17): 13, (6, 18): 2}
UNLIMITED_IOPS = (1 << 32) - 1


def limits_in(line: str) -> dict[str, int]:
    fields = (field.partition("=") for field in line.split())
    return {name: int(value) for name, _, value in fields if value != "max"}


def iops_step(device: str) -> int:
    """Return the step to which the kernel rounds IOPS limits on the device with this number."""
    series, patch = kernel_files.release()
    if not COARSE_SINCE <= series < COARSE_UNTIL or patch >= FINE_AGAIN.get(series, patch + 1):
        return IOPS_STEP
    is_ssd = kernel_files.read_optional(f"/sys/dev/block/{device}/queue/rotational") == "0"
    return COARSE_IOPS_STEP if is_ssd else IOPS_STEP


def effective_iops(limit: int, step: int) -> int:
    """Return the IOPS that the kernel really allows under this limit.

    Below one step, the kernel lets one request through in a whole number of its periods.
    """
    return limit - limit % step if limit >= step else round(step / math.ceil(step / max(limit, 1)))


def iops_around(rate: float, step: int) -> tuple[int, int]:
    """Return the nearest limits below and above this rate that the kernel enforces exactly."""
    if rate >= step:
        return step * math.floor(rate / step), step * math.ceil(rate / step)
    exact = [n for n in range(LOWEST_LIMIT, step + 1) if step % n == 0]
    return max(n for n in exact if n <= max(rate, LOWEST_LIMIT)), min(n for n in exact if n >= rate)


def limit_line(limits: dict[str, int]) -> str:
    return " ".join(f"{name}={limits.get(name, 'max')}" for name in LIMITS)


class IoMax(Knob):
    """Address: the cgroup, and a device's name, number and sequence number. Value: its io.max."""

    kind = "io-max"
    may_vanish = True

    def describe(self) -> str:
        return f"the limit of {title_of(self.address[0])} on {self.address[1]}"

    def exists(self) -> bool:
        cgroup, _, number, sequence = self.address
        device = f"/sys/dev/block/{number}"
        same = (kernel_files.read_optional(f"{device}/diskseq") or "") == sequence
        return same and kernel_files.exists(device) and kernel_files.exists(TOP + cgroup)

    def check_access(self) -> None:
        hung_storage.check(self.address[2], with_request=True)

    def read(self) -> dict[str, int]:
        return limits_in(adjustments.original_lines(self._file).get(self.address[2], ""))

    def write(self, value: Value) -> None:
        adjustments.remove([(self._file, self.address[2])])
        number = self.address[2]
        hung_storage.write(number, self._file, f"{number} {limit_line(value)}")

    def format(self, value: Value) -> str:
        return " ".join(f"{name}={value[name]}" for name in LIMITS if name in value) or "none"

    @property
    def _file(self) -> str:
        return f"{TOP}{self.address[0]}/io.max"
