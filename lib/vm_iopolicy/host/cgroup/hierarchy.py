"""Reads the cgroup tree, and has the knobs for a cgroup and its processes.

Xen's kernel threads are put into plain cgroups beneath systemd's slices, because systemd refuses to
take kernel threads into a unit.
"""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Callable
from contextlib import suppress

from vm_iopolicy.host import commands, kernel_files
from vm_iopolicy.host.cgroup import adjustments
from vm_iopolicy.host.process_knobs import ProcessKnob
from vm_iopolicy.util.knob import Knob, Value

TOP = "/sys/fs/cgroup"
MACHINES = "/machine.slice"
ABSENT, LEAF, BRANCH = "absent", "present", "present with the io controller"
TRIES = 50


def has_io() -> bool:
    return "io" in (kernel_files.read_optional(f"{TOP}/cgroup.controllers") or "").split()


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
        with os.scandir(kernel_files.path(TOP + cgroup)) as entries:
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
    fields = (field.partition("=") for field in line.split())
    return {key: float(value) for key, _, value in fields if value[:1].isdigit()}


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
        if not kernel_files.exists(TOP + self.address[0]):
            return ABSENT
        return BRANCH if _has_io_for_children(self.address[0]) else LEAF

    def write(self, value: Value) -> None:
        cgroup = self.address[0]
        if value == ABSENT:
            _retry(lambda: _remove(cgroup), errno.EBUSY)
            return
        parent = cgroup.rpartition("/")[0]
        if parent.endswith(".slice") and not kernel_files.exists(TOP + parent):
            commands.run("systemctl", "start", "--", parent.rpartition("/")[2])
        kernel_files.make_folder(TOP + cgroup)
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
        cgroup = value if kernel_files.exists(TOP + value) else ""
        if self.exists():
            # A kernel thread cannot be moved until it has first run.
            _retry(lambda: _move(self.process.pid, cgroup), errno.EINVAL)

    def matches(self, found: Value, wanted: Value) -> bool:
        """Accept the root cgroup in place of a login session that has ended since."""
        if found == "/" and wanted and not wanted.startswith(MACHINES):
            return wanted == "/" or not kernel_files.exists(TOP + wanted)
        return bool(found == wanted)


def _has_io_for_children(cgroup: str) -> bool:
    return (
        "io" in (kernel_files.read_optional(f"{TOP}{cgroup}/cgroup.subtree_control") or "").split()
    )


def _enable_io(cgroup: str) -> None:
    parts = cgroup.split("/")
    for depth in range(1, len(parts) + 1):
        if not _has_io_for_children(level := "/".join(parts[:depth])):
            kernel_files.write(f"{TOP}{level}/cgroup.subtree_control", "+io")


def _move(pid: int, cgroup: str) -> None:
    kernel_files.write(f"{TOP}{cgroup.rstrip('/')}/cgroup.procs", str(pid))


def _remove(cgroup: str) -> None:
    """Remove a cgroup, after moving any processes that are still in it to the root cgroup."""
    for pid in (kernel_files.read_optional(f"{TOP}{cgroup}/cgroup.procs") or "").split():
        with suppress(ProcessLookupError):
            _move(int(pid), "")
    with suppress(FileNotFoundError):
        kernel_files.remove_folder(TOP + cgroup)


def _retry(step: Callable[[], None], temporary_errno: int) -> None:
    for left in reversed(range(TRIES)):
        try:
            step()
            return
        except OSError as error:
            if error.errno != temporary_errno or not left:
                raise
            time.sleep(0.01)
