"""The host's own jobs, inside a group's slice."""

from __future__ import annotations

import os
import time

from vm_iopolicy.errors import Error
from vm_iopolicy.host import cgroups, commands, kernel
from vm_iopolicy.knob import Knob, Value

SYSTEMD = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1")
PATIENCE = 60.0


class Accounting(Knob):
    """Address: a slice. Without a guest in it, nothing else gives it the io controller."""

    kind = "io-accounting"
    lingers = True

    def describe(self) -> str:
        return f"the io controller of {self._unit}"

    def exists(self) -> bool:
        return kernel.exists(cgroups.TOP + self.address[0])

    def read(self) -> bool:
        return kernel.exists(f"{cgroups.TOP}{self.address[0]}/io.max")

    def write(self, value: Value) -> None:
        setting = f"IOAccounting={self.spell(value)}"
        commands.run("systemctl", "set-property", "--runtime", "--", self._unit, setting)

    def holds(self, found: Value, wanted: Value) -> bool:
        """Other units may need the controller, so its absence cannot be insisted on."""
        return bool(found or not wanted)

    def spell(self, value: Value) -> str:
        return "on" if value else "off"

    @property
    def _unit(self) -> str:
        return self.address[0].rpartition("/")[2]


def of_group(group: str) -> list[str]:
    """The units in its slice that are no guests."""
    names = (each.rpartition("/")[2] for each in cgroups.children(cgroups.slice_of(group)))
    return [name for name in names if not name.startswith(("machine-qemu", "xen-"))]


def join(group: str, description: str) -> None:
    """Moves this process into a new scope in the group's slice."""
    parent, scope = cgroups.slice_of(group), f"vm-iopolicy-run-{os.urandom(6).hex()}.scope"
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
    give_up = time.monotonic() + PATIENCE
    while not kernel.read("/proc/self/cgroup").endswith(f"{parent}/{scope}"):
        if time.monotonic() > give_up:
            raise Error(f"systemd has not started {scope}", f"journalctl -u {scope}")
        time.sleep(0.02)
