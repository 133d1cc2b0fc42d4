"""Imitates xl, its stock scripts and the backends, from a guest's start to its end."""

import os
from dataclasses import dataclass

from tests.fakes.qemu import FakeQemu
from vm_iopolicy.hooks import run_hook

OURS, STOCK = "/etc/xen/scripts/block-iopolicy", "/etc/xen/scripts/block"


@dataclass
class Disk:
    target: str
    vdev: str = "xvda"
    script: str = OURS
    qdisk: str = ""  # The image's format, if QEMU serves the disk.
    direct: bool = False
    discard: bool = True
    mode: str = "w"
    kind: str = "disk"


class Domain:
    """`error` is what xl showed when a device failed."""

    def __init__(self, site, name, domid, hvm=False, uuid=None):
        self.site, self.store, self.host = site, site.store, site.host
        self.domid = domid
        self.uuid = uuid or f"00000000-0000-4000-8000-{domid:012}"
        self.hvm = hvm
        self.nodes = {}  # The xenstore path of each backend, by vdev or by NIC device name.
        self.rings = {}  # The pids of blkback's threads, by vdev.
        self.qemu = None
        self.error = None
        self._devids = iter(range(51712, 60000, 16))
        if domid:
            self.store.update(f"/local/domain/{domid}", {"name": name, "vm": f"/vm/{self.uuid}"})
            self.store.write(f"/libxl/{domid}/type", "hvm" if hvm else "pv")

    @property
    def threads(self):
        return [pid for pids in self.rings.values() for pid in pids]

    def cgroups(self):
        return {self.host.cgroup_of[pid] for pid in self.threads}

    def cgroup(self):
        """Return the cgroup that contains all of the guest's threads, or None."""
        pids = self.threads + ([self.qemu] if self.qemu else [])
        (parent, *others) = {self.host.cgroup_of[pid].rpartition("/")[0] for pid in pids}
        return parent if parent.startswith("/machine.slice/") and not others else None

    def weight(self):
        """Return the weight, or None if the guest has no cgroup and so escapes iocost."""
        return self.cgroup() and self.host.weight(self.cgroup())

    def limit(self, device, vdev="xvda"):
        (first, *others) = (self.host.limit(pid, device) for pid in self.rings[vdev])
        assert all(each == first for each in others)
        return first

    def loop(self, vdev="xvda"):
        return self.store.read(f"{self.nodes[vdev]}/node").removeprefix("/dev/")

    def describe(self, disk):
        """xl writes the nodes of all disks before it runs a script."""
        kind, devid = "qdisk" if disk.qdisk else "vbd", next(self._devids)
        node = self.nodes[disk.vdev] = f"backend/{kind}/{self.domid}/{devid}"
        form = "aio" if disk.qdisk == "raw" else disk.qdisk
        values = {"params": f"{form}:{disk.target}" if form else disk.target, "dev": disk.vdev}
        values |= {"online": 1, "state": 2, "mode": disk.mode, "device-type": disk.kind}
        values |= {"discard-enable": int(disk.discard)}
        values |= {"direct-io-safe": 1} if disk.direct else {}
        values |= {} if disk.qdisk else {"script": disk.script}
        self.store.update(node, values)
        self.store.write(
            f"/libxl/{self.domid}/device/vbd/{devid}/backend", f"/local/domain/0/{node}"
        )

    def add(self, disk):
        """Add a disk as the shell stub does. The stub has tests of its own."""
        node = self.nodes[disk.vdev]
        if disk.qdisk:
            return True
        status, said = self.hook("block", "add", node) if disk.script == OURS else (0, "")
        if not status and "S" not in said:
            status = self.site.stock_add(node)
        return self._check_status(node, status)

    def plug(self, disk):
        """After a failed hot-plug xl runs no `remove`."""
        self.describe(disk)
        if added := self.add(disk):
            self.connect(disk.vdev)
        return added

    def start_qemu(self, disks):
        qemu = FakeQemu(self.host, self.domid, "-no-shutdown")
        self.site.qemus.append(qemu)
        self.qemu = qemu.pid
        for disk in disks:
            if disk.qdisk or self.hvm:
                qemu.open(disk.target, disk.direct)
        self.store.write(f"/local/domain/{self.domid}/image/device-model-pid", self.qemu)
        self.store.write(f"device-model/{self.domid}/state", "running")

    def add_nic(self, devid=0, switch=False, **values):
        name = values.get("vifname", f"vif{self.domid}.{devid}")
        node = self.nodes[name] = f"backend/vif/{self.domid}/{devid}"
        basics = {"online": 1, "state": 2, "mac": f"00:16:3e:00:00:0{devid}", "bridge": "xenbr0"}
        self.store.update(node, basics | values)
        self.host.network.add(name, f"vif-{self.domid}-{devid}")
        if self.hvm:
            self.host.network.add(f"{name}-emu")
        if switch:
            self.host.network.join_switch(name)
        return self._check_status(node, self.hook("vif", "online", node)[0])

    def connect(self, vdev, rings=1):
        self.store.write(f"{self.nodes[vdev]}/state", 4)
        if "/vbd/" in self.nodes[vdev]:
            for _ in range(rings):
                self.start_ring(vdev)

    def start_ring(self, vdev):
        pids = self.rings.setdefault(vdev, [])
        pids.append(self.host.kernel_thread(f"{self.domid}.{vdev}"[:15] + f"-{len(pids)}"))

    def disconnect(self, vdev):
        for pid in self.rings.pop(vdev, ()):
            self.host.exit(pid)
        self.store.write(f"{self.nodes[vdev]}/state", 6)

    def reconnect(self, vdev="xvda", rings=1):
        self.disconnect(vdev)
        self.connect(vdev, rings)

    def unplug(self, name):
        self.store.write(f"{self.nodes[name]}/online", 0)
        self.disconnect(name)
        node = self.nodes.pop(name)
        if "/vif/" in node:
            for device in {name, f"{name}-emu"} & self.host.network.devices.keys():
                self.host.network.remove(device)
            assert self.hook("vif", "offline", node)[0] == 0
        elif self.store.read(f"{node}/script") == OURS:
            assert self.hook("block", "remove", node)[0] == 0
        if loop := self.store.read(f"{node}/node"):
            self.host.detach_loop(loop.removeprefix("/dev/"))
        self.store.remove(node)

    def rename(self, name):
        self.store.write(f"/local/domain/{self.domid}/name", name)

    def destroy(self):
        if self.qemu:
            self.host.exit(self.qemu)
        for node in self.nodes.values():
            self.store.update(node, {"online": 0, "state": 5})
        for name in list(self.nodes):
            self.unplug(name)
        for folder in ("/local/domain", "/libxl", "device-model"):
            self.store.remove(f"{folder}/{self.domid}")
        self.store.fire("@releaseDomain")

    def hook(self, kind, command, node):
        """Return the exit status, and what the program wrote for the stub on its descriptor."""
        reader, writer = os.pipe()
        self.site.monkeypatch.setenv("XENBUS_PATH", node)
        self.site.monkeypatch.setenv("VM_IOPOLICY_GUARD_FD", str(writer))
        with open(reader) as told:
            with open(writer, "w"):
                status = run_hook(self.site.paths, "xen", kind, command)
            said = told.read()
        assert not status or "1" in said, "the stub would not pass this failure on"
        return status, said

    def _check_status(self, node, status):
        if status:
            self.error = self.store.read(f"{node}/hotplug-error") or "xl shows no cause"
        return not status
