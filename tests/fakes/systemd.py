"""A kernel with iocost's rule for a device's weight, under a systemd that runs jobs in slices."""

import errno
from contextlib import suppress

from tests.fakes.dom0_kernel import SERVICE, FakeKernel, failure
from tests.fakes.host import CGROUP
from vm_iopolicy.engine.qos import governor_status
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.cgroup import adjustments, hierarchy
from vm_iopolicy.util import files


class FakeSystemd(FakeKernel):
    def __init__(self, root, monkeypatch):
        super().__init__(root, monkeypatch)
        self.commands = []
        self.accounting = {}  # The IOAccounting of each unit for which it has been set.

    def unit(self, name, group=None, with_io=True):
        """Start a scope or a service, and return its cgroup."""
        parent = hierarchy.slice_of(group)
        self._make_folder(CGROUP + parent)
        self._make_folder(f"{CGROUP}{parent}/{name}")
        if with_io:
            self._account(f"{parent}/{name}")
        return f"{parent}/{name}"

    def stop_unit(self, cgroup):
        self._remove_folder(CGROUP + cgroup)

    def traces(self):
        return [each for each in super().traces() if not each.endswith(".service")]

    def stop_service(self):
        (pid,) = (pid for pid, home in self.cgroup_of.items() if home == SERVICE)
        self.exit(pid)

    def governor_saw(self, disk, **seen):
        report = {"disks": {disk.number: {"rate": 100, **seen}}}
        files.write_record(
            kernel_files.path(governor_status.REPORT), governor_status.REPORT_VERSION, report
        )

    def weights(self, cgroup, file="io.weight"):
        """By the disks' names."""
        names = {self.number(name): name for name in kernel_files.entries("/sys/class/block")}
        lines = adjustments.lines(f"{CGROUP}{cgroup}/{file}")
        return {names.get(device, device): int(weight) for device, weight in lines.items()}

    def io_max(self, cgroup):
        """By the disks' names."""
        names = {self.number(name): name for name in kernel_files.entries("/sys/class/block")}
        return {names[n]: each for (owner, n), each in self.limits.items() if owner == cgroup}

    def cost(self, file, disk):
        line = self._costs[f"io.cost.{file}"].get(disk.number, "")
        return dict(field.split("=") for field in line.split())

    def _account(self, cgroup):
        parts = cgroup.split("/")
        for depth in range(1, len(parts)):
            if "io" not in self.controllers[level := "/".join(parts[:depth])]:
                self._enable_controllers(level, "+io")

    def _weigh(self, name, device, weight):
        """As in blkg_conf_prep, a device accepts a weight only once iocost is set up on it."""
        known = {"default", *self._costs["io.cost.model"], *self._costs["io.cost.qos"]}
        if name.endswith("/io.weight") and device not in known:
            raise failure(errno.EOPNOTSUPP, name)
        super()._weigh(name, device, weight)

    def _run(self, *argv, **options):
        self.commands.append(argv)
        if argv[0] == "busctl":
            parent = f"{hierarchy.MACHINES}/{argv[argv.index('Slice') + 2]}"
            for cgroup in (parent, f"{parent}/{argv[8]}"):
                self._make_folder(CGROUP + cgroup)
            self._account(cgroup)
            self.write("proc/self/cgroup", f"0::{cgroup}")
            return ""
        if argv[:2] == ("systemctl", "show"):
            return self.accounting.get(argv[-1], "no") + "\n"
        if argv[:2] != ("systemctl", "set-property"):
            return super()._run(*argv, **options)
        (cgroup,) = (each for each in self.controllers if each.endswith(f"/{argv[4]}"))
        self._account(cgroup)
        if argv[5].startswith("IOAccounting="):
            self.accounting[argv[4]] = argv[5].partition("=")[2]
            return ""
        super()._run(*argv)
        for each in argv[5:]:
            if (line := each.removeprefix("IODeviceWeight=/dev/block/")) != each:
                number, weight = line.split()
                # systemd follows a device that has only one other beneath it.
                while len(below := kernel_files.entries(f"/sys/dev/block/{number}/slaves")) == 1:
                    number = self.number(below[0])
                with suppress(OSError):
                    self._weigh(f"{CGROUP}{cgroup}/io.weight", number, weight)
        return ""
