"""Finds and starts host jobs: units other than guests that run in a group's slice."""

from __future__ import annotations

import os
import time

from vm_iopolicy.host import commands, kernel_files
from vm_iopolicy.host.cgroup import hierarchy
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.knob import Knob, Target, Value

SYSTEMD = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1")
OWN_PREFIX = "vm-iopolicy-run-"
UNIT_SUFFIXES = (".service", ".scope")
START_TIMEOUT = 60.0


class Accounting(Knob):
    """A unit's IOAccounting property. Address: the unit's cgroup.

    Without accounting, the unit and even its slice may have no io files.
    """

    kind = "io-accounting"
    may_vanish = True
    undo_last = True

    def describe(self) -> str:
        return f"the I/O accounting of {self._unit}"

    def exists(self) -> bool:
        return kernel_files.exists(hierarchy.TOP + self.address[0])

    def read(self) -> str:
        show = ("systemctl", "show", "--value", "--property=IOAccounting")
        return commands.run(*show, "--", self._unit).strip()

    def write(self, value: Value) -> None:
        setting = f"IOAccounting={value}"
        commands.run("systemctl", "set-property", "--runtime", "--", self._unit, setting)

    @property
    def _unit(self) -> str:
        """The unit's name. systemd prefixes the cgroup with _ if it could be a kernel file."""
        return self.address[0].rpartition("/")[2].removeprefix("_")


def accounted(group: str) -> list[Target]:
    """Return the targets that turn accounting on for the jobs that `join` did not start."""
    units = (name for name in of_group(group) if not name.startswith(OWN_PREFIX))
    return [Target(Accounting(f"{hierarchy.slice_of(group)}/{name}"), "yes") for name in units]


def of_group(group: str) -> list[str]:
    """Return the units in the group's slice that are not guests."""
    names = (each.rpartition("/")[2] for each in hierarchy.children(hierarchy.slice_of(group)))
    return [
        name
        for name in names
        if name.endswith(UNIT_SUFFIXES) and not name.startswith("machine-qemu")
    ]


def join(group: str, description: str) -> None:
    """Move this process into a new scope in the group's slice."""
    parent, scope = hierarchy.slice_of(group), f"{OWN_PREFIX}{os.urandom(6).hex()}.scope"
    properties = [
        ("Description", "s", description),
        ("Slice", "s", parent.rpartition("/")[2]),
        ("PIDs", "au", "1", str(os.getpid())),
        ("IOAccounting", "b", "true"),
        ("CollectMode", "s", "inactive-or-failed"),
    ]
    commands.run(
        *("busctl", "call", "--", *SYSTEMD, f"{SYSTEMD[0]}.Manager", "StartTransientUnit"),
        *("ssa(sv)a(sa(sv))", scope, "fail", str(len(properties))),
        *(word for each in properties for word in each),
        "0",
        package="systemd",
    )
    give_up = time.monotonic() + START_TIMEOUT
    while not kernel_files.read("/proc/self/cgroup").endswith(f"{parent}/{scope}"):
        if time.monotonic() > give_up:
            raise Error(f"systemd has not started {scope}", f"see: journalctl -u {scope}")
        time.sleep(0.02)
