"""An imitation of the block devices in /sys, /proc and /dev."""

import os
import stat
from pathlib import Path

from vm_iopolicy.host import hung_storage, kernel_files
from vm_iopolicy.host.block import disks

PCI = "pci0000:00/0000:00:05.0"


class FakeDisks:
    def __init__(self, root, monkeypatch):
        self.root = Path(os.path.realpath(root))
        self.nodes = {}
        self.filesystems = {}
        self._exports = {}
        self.real_stat = os.stat
        monkeypatch.setattr(kernel_files, "ROOT", str(self.root))
        monkeypatch.setattr(os, "stat", self._stat)
        # The fakes keep their state in this process.
        monkeypatch.setattr(hung_storage, "_run_in_child", lambda number, action: action())
        monkeypatch.setattr(hung_storage, "_answered", {})
        monkeypatch.setattr(hung_storage, "_left_behind", {})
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

    def raid5(self, name="md0", members=("sdx", "sdy", "sdz")):
        """Make an array and its disks, and return its path."""
        for member in members:
            self.disk(member, {"wwid": member, "queue/scheduler": "[none] mq-deadline bfq"})
        self.virtual(name, members, {"md/level": "raid5", "md/uuid": f"uuid-of-{name}"})
        return self.node(name)

    def mapped(self, title, members, uuid):
        """Make a device-mapper device, and return the kernel's name for it."""
        name = f"dm-{len(self.nodes)}"
        self.virtual(name, members, {"dm/name": title, "dm/uuid": uuid})
        return name

    def luks(self, title, member):
        return self.mapped(title, [member], f"CRYPT-LUKS2-0123-{title}")

    def logical_volume(self, title, *members):
        """Make an LV on these devices, and return its path."""
        return self.node(self.mapped(title, members, f"LVM-{title}"))

    def iscsi_lun(self, name, portal="192.0.2.20", session=1):
        self.disk(name, {"wwid": name}, f"platform/host{session}/session{session}/{name}-lun")
        self.write(f"sys/class/iscsi_connection/connection{session}:0/persistent_address", portal)
        return self.node(name)

    def nfs(self, point="mnt/vms", source="filer:/vms", address="192.0.2.10"):
        """Mount an export, and return its folder. Mounts of one export share their counters."""
        minor = 100 + list(self._exports | {source: None}).index(source)
        folder = self.mount(point, "nfs4", source, f"rw,vers=4.2,addr={address}", minor)
        self._exports.setdefault(source, {"points": [], "READ": [0] * 3, "WRITE": [0] * 3})
        self._exports[source]["points"].append(str(folder).replace(" ", "\\040"))
        self.complete_on_nfs(0, 0, source)
        return folder

    def complete_on_nfs(self, requests, milliseconds, source="filer:/vms", operation="READ"):
        """Count requests of 4 KiB that took this long each."""
        counts = self._exports[source][operation]
        for column, amount in enumerate((1, 4096, milliseconds)):
            counts[column] += requests * amount
        lines = ["device proc mounted on /proc with fstype proc"]
        for name, export in self._exports.items():
            (reads, read, read_ms), (writes, written, write_ms) = export["READ"], export["WRITE"]
            for point in export["points"]:
                lines += [
                    f"device {name} mounted on {point} with fstype nfs4 statvers=1.1",
                    "\tper-op statistics",
                    f"\t        READ: {reads} {reads} 0 0 {read} 0 {read_ms} {read_ms} 0",
                    f"\t       WRITE: {writes} {writes} 0 {written} 0 0 {write_ms} {write_ms} 0",
                    "\t    READLINK: 7 7 0 7 7 7 7 7 0",
                ]
        self.write("proc/self/mountstats", "\n".join(lines))

    def mount(self, point, filesystem, source, options=None, minor=99):
        """Return the new folder. As in the kernel, btrfs has a device number of its own.

        With `options`, the source is not a device's name, and is shown as it is.
        """
        folder = self.root / point
        folder.mkdir(parents=True, exist_ok=True)
        has_device = filesystem != "btrfs" and self.node(source) in self.nodes
        self.filesystems[f"{folder}/"] = self.nodes[self.node(source)] if has_device else 99
        escaped = str(folder).replace("\\", "\\134").replace(" ", "\\040")
        with open(self.root / "proc/self/mountinfo", "a") as table:
            shown = f"{source} {options}" if options else f"/dev/{source} rw"
            table.write(f"30 1 0:{minor} / {escaped} rw shared:1 - {filesystem} {shown}\n")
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
