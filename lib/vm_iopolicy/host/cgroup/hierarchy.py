"""Reads the cgroup tree, and has the knobs for a cgroup, its processes and its io.max.

Xen's kernel threads are put into plain cgroups beneath systemd's slices, because systemd refuses to
take kernel threads into a unit.
"""

from __future__ import annotations

import errno
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress

from vm_iopolicy.host import commands, disk_access, kernel
from vm_iopolicy.host.cgroup import adjustments
from vm_iopolicy.host.processes import ProcessKnob
from vm_iopolicy.util.knob import Knob, Value

TOP = "/sys/fs/cgroup"
MACHINES = "/machine.slice"
ABSENT, LEAF, BRANCH = "absent", "present", "present with the io controller"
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
TRIES = 50


def has_io() -> bool:
    return "io" in (kernel.read_optional(f"{TOP}/cgroup.controllers") or "").split()


def slice_of(group: str | None) -> str:
    """Return the group's slice, which is the one that libvirt uses for it."""
    escaped = (group or "").replace("-", r"\x2d")
    return f"{MACHINES}/machine-{escaped}.slice" if group else MACHINES


def title_of(cgroup: str) -> str:
    """Return a cgroup's name for messages, without systemd's escapes."""
    name = cgroup.rpartition(".slice/")[2].replace(r"\x2d", "-")
    stem, _, kind = name.removeprefix("machine-").rpartition(".")
    if name.startswith("machine-") and stem and kind in ("scope", "slice"):
        # A scope gets the name that machinectl lists, such as qemu-6-db1.
        return f"{'machine' if kind == 'scope' else 'group'} {stem}"
    return name


def children(cgroup: str) -> list[str]:
    try:
        with os.scandir(kernel.path(TOP + cgroup)) as entries:
            return sorted(f"{cgroup}/{each.name}" for each in entries if each.is_dir())
    except FileNotFoundError:
        return []


def counters(cgroup: str) -> dict[str, dict[str, float]]:
    """Return the cgroup's io.stat, by device number."""
    return {device: counters_in(line) for device, line in counter_lines(cgroup).items()}


def counter_lines(cgroup: str) -> dict[str, str]:
    """Return the lines of io.stat unparsed. The root cgroup has one for every volume."""
    return adjustments.lines(f"{TOP}{cgroup}/io.stat")


def counters_in(line: str) -> dict[str, float]:
    return {key: float(value) for key, _, value in _fields(line) if value[:1].isdigit()}


def limits_in(line: str) -> dict[str, int]:
    return {name: int(value) for name, _, value in _fields(line) if value != "max"}


def iops_step(device: str) -> int:
    """Return the step to which the kernel rounds IOPS limits on the device with this number."""
    series, patch = kernel.release()
    if not COARSE_SINCE <= series < COARSE_UNTIL or patch >= FINE_AGAIN.get(series, patch + 1):
        return IOPS_STEP
    is_ssd = kernel.read_optional(f"/sys/dev/block/{device}/queue/rotational") == "0"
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


def _fields(line: str) -> list[tuple[str, str, str]]:
    return [field.partition("=") for field in line.split()]


class Cgroup(Knob):
    """Address: the cgroup. Value: ABSENT, LEAF or BRANCH.

    At each reload, systemd turns off those controllers of a slice that none of its units needs. The
    kernel refuses that while a child has the controller enabled for its own children. So a guest's
    cgroup is a branch, and its threads are in leaves beneath it.
    """

    kind = "cgroup"
    undo_last = True

    def describe(self) -> str:
        return f"the cgroup {self.address[0]}"

    def exists(self) -> bool:
        return True

    def read(self) -> str:
        if not kernel.exists(TOP + self.address[0]):
            return ABSENT
        return BRANCH if _has_io_for_children(self.address[0]) else LEAF

    def write(self, value: Value) -> None:
        cgroup = self.address[0]
        if value == ABSENT:
            _retry(lambda: _remove(cgroup), errno.EBUSY)
            return
        parent = cgroup.rpartition("/")[0]
        if parent.endswith(".slice") and not kernel.exists(TOP + parent):
            commands.run("systemctl", "start", "--", parent.rpartition("/")[2])
        kernel.make_folder(TOP + cgroup)
        if value == BRANCH:
            # Until the last level is enabled, systemd may turn a higher level off again.
            _retry(lambda: _enable_io(cgroup), errno.ENOENT)


class Membership(ProcessKnob):
    """Value: the cgroup that contains the process."""

    kind = "member"

    def describe(self) -> str:
        return f"the cgroup of process {self.process.pid}"

    def read(self) -> str | None:
        return self.process.cgroup()

    def write(self, value: Value) -> None:
        cgroup = value if kernel.exists(TOP + value) else ""
        if self.exists():
            # A kernel thread cannot be moved until it has first run.
            _retry(lambda: _move(self.process.pid, cgroup), errno.EINVAL)

    def matches(self, found: Value, wanted: Value) -> bool:
        """Accept the root cgroup in place of a login session that has ended since."""
        if found == "/" and wanted and not wanted.startswith(MACHINES):
            return wanted == "/" or not kernel.exists(TOP + wanted)
        return bool(found == wanted)


class IoMax(Knob):
    """Address: the cgroup, and a device's name, number and sequence number. Value: its io.max."""

    kind = "io-max"
    may_vanish = True

    def describe(self) -> str:
        return f"the limit of {title_of(self.address[0])} on {self.address[1]}"

    def exists(self) -> bool:
        cgroup, _, number, sequence = self.address
        device = f"/sys/dev/block/{number}"
        same = (kernel.read_optional(f"{device}/diskseq") or "") == sequence
        return same and kernel.exists(device) and kernel.exists(TOP + cgroup)

    def check_access(self) -> None:
        disk_access.check(self.address[2], with_request=True)

    def read(self) -> dict[str, int]:
        return limits_in(adjustments.original_lines(self._file).get(self.address[2], ""))

    def write(self, value: Value) -> None:
        adjustments.remove([(self._file, self.address[2])])
        number = self.address[2]
        disk_access.write(number, self._file, f"{number} {limit_line(value)}")

    def format(self, value: Value) -> str:
        return " ".join(f"{name}={value[name]}" for name in LIMITS if name in value) or "none"

    @property
    def _file(self) -> str:
        return f"{TOP}{self.address[0]}/io.max"


def _has_io_for_children(cgroup: str) -> bool:
    return "io" in (kernel.read_optional(f"{TOP}{cgroup}/cgroup.subtree_control") or "").split()


def _enable_io(cgroup: str) -> None:
    parts = cgroup.split("/")
    for depth in range(1, len(parts) + 1):
        if not _has_io_for_children(level := "/".join(parts[:depth])):
            kernel.write(f"{TOP}{level}/cgroup.subtree_control", "+io")


def _move(pid: int, cgroup: str) -> None:
    kernel.write(f"{TOP}{cgroup.rstrip('/')}/cgroup.procs", str(pid))


def _remove(cgroup: str) -> None:
    """Remove a cgroup, after moving any processes that are still in it to the root cgroup."""
    for pid in (kernel.read_optional(f"{TOP}{cgroup}/cgroup.procs") or "").split():
        with suppress(ProcessLookupError):
            _move(int(pid), "")
    with suppress(FileNotFoundError):
        kernel.remove_folder(TOP + cgroup)


def _retry(step: Callable[[], None], temporary_errno: int) -> None:
    for left in reversed(range(TRIES)):
        try:
            step()
            return
        except OSError as error:
            if error.errno != temporary_errno or not left:
                raise
            time.sleep(0.01)
