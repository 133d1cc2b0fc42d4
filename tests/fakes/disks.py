"""An imitation of the block devices in /sys, /proc and /dev."""

import os
import stat
from pathlib import Path

from vm_iopolicy.host import disk_access, kernel
from vm_iopolicy.host.block import disks

PCI = "pci0000:00/0000:00:05.0"


class FakeDisks:
    def __init__(self, root, monkeypatch):
        self.root = Path(os.path.realpath(root))
        self.nodes = {}
        self.filesystems = {}
        self.real_stat = os.stat
        monkeypatch.setattr(kernel, "ROOT", str(self.root))
        monkeypatch.setattr(os, "stat", self._stat)
        # The fakes keep their state in this process.
        monkeypatch.setattr(disk_access, "_run_in_child", lambda number, action: action())
        monkeypatch.setattr(disk_access, "_answered", {})
        monkeypatch.setattr(disk_access, "_left_behind", {})
        self.write("proc/sys/kernel/random/boot_id", "first-boot")
        self.write("proc/self/mountinfo", "")

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")

    def link(self, name, target):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(self.root / target)

    def set(self, name, attribute, value):
        self.write(f"sys/class/block/{name}/{attribute}", value)

    def disk(self, name, attributes=(), parent=None):
        parent = f"sys/devices/{parent or f'{PCI}/{name}-port'}"
        self._add(name, f"{parent}/block/{name}", {"mq/0/cpu_list": "0", **dict(attributes)})
        self.link(f"{parent}/block/{name}/device", parent)
        return disks.describe(name)

    def partition(self, name, disk):
        self._add(name, f"sys/class/block/{disk}/{name}", {"partition": "1"})

    def virtual(self, name, members=(), attributes=()):
        self._add(name, f"sys/devices/virtual/block/{name}", dict(attributes))
        for member in members:
            self.link(f"sys/class/block/{name}/slaves/{member}", f"sys/class/block/{member}")
            self.link(f"sys/class/block/{member}/holders/{name}", f"sys/class/block/{name}")

    def loop(self, name, backing):
        self.virtual(name, (), {"mq/0/cpu_list": "0", "loop/backing_file": backing})

    def node(self, name):
        return f"{self.root}/dev/{name}"

    def mount(self, point, filesystem, source):
        """Return the new folder. As in the kernel, btrfs has a device number of its own."""
        folder = self.root / point
        folder.mkdir(parents=True, exist_ok=True)
        has_device = filesystem != "btrfs" and self.node(source) in self.nodes
        self.filesystems[f"{folder}/"] = self.nodes[self.node(source)] if has_device else 99
        escaped = str(folder).replace("\\", "\\134").replace(" ", "\\040")
        with open(self.root / "proc/self/mountinfo", "a") as table:
            table.write(f"30 1 0:99 / {escaped} rw shared:1 - {filesystem} /dev/{source} rw\n")
        return folder

    def _add(self, name, folder, attributes):
        minor = len(self.nodes)
        self.nodes[self.node(name)] = os.makedev(240, minor)
        self.write(f"dev/{name}", "")
        basics = {"dev": f"240:{minor}", "diskseq": minor + 1, "size": 2048, "stat": "0 " * 17}
        for attribute, value in {**basics, **attributes}.items():
            self.write(f"{folder}/{attribute}", value)
        self.link(f"sys/class/block/{name}", folder)
        self.link(f"sys/dev/block/240:{minor}", folder)

    def _stat(self, path, **options):
        """Only root may make device nodes and mounts, so their numbers are supplied here."""
        found = self.real_stat(path, **options)
        if isinstance(path, int) or options.get("follow_symlinks") is False:
            return found
        real = os.path.realpath(os.fsdecode(path))
        if real in self.nodes:
            return os.stat_result((stat.S_IFBLK, *found[1:]), {"st_rdev": self.nodes[real]})
        if points := [point for point in self.filesystems if f"{real}/".startswith(point)]:
            return os.stat_result((*found[:2], self.filesystems[max(points, key=len)], *found[3:]))
        return found
