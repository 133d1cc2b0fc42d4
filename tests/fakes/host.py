"""A host under kernel_files.ROOT whose files answer writes as Linux and systemd do."""

import errno
import html
import os
import shutil
from collections import Counter

from tests.fakes.disks import FakeDisks
from vm_iopolicy.host import commands, ioprio, kernel_files, log
from vm_iopolicy.host.processes import Process

PAGE = 2 << 20
POOL = "hugepages/hugepages-2048kB"
CGROUP = "/sys/fs/cgroup"
SCHEDULERS = ("none", "mq-deadline", "bfq")
AUTO_QOS = "rpct=0.00 rlat=250000 wpct=0.00 wlat=250000 min=1.00 max=10000.00"
AUTO_MODEL = "model=linear rbps=174019176 rseqiops=41708 rrandiops=370"


class Node:
    """One NUMA node's pool. `most` is the largest number of pages that it can allocate."""

    def __init__(self, total):
        self.total, self.surplus, self.used, self.most = total, 0, 0, 10_000

    @property
    def size(self):
        return self.total - self.surplus

    @property
    def free(self):
        return self.total - self.used


class FakeHost(FakeDisks):
    def __init__(self, root, monkeypatch):
        super().__init__(root, monkeypatch)
        self.before_write = lambda name, text: None
        self.after_write = lambda name, text: None
        self.journal = []
        self.priorities = {}
        self.pages = {}
        self.reserved = 0
        self._last_pid = 1000
        self._published = {}
        self._costs = {"io.cost.model": {}, "io.cost.qos": {}}
        for name in self._costs:
            self.write(f"sys/fs/cgroup/{name}", "")
        self.boot_with(0)
        monkeypatch.setattr(kernel_files, "write", self.kernel_write)
        monkeypatch.setattr(commands, "run", self._run)
        monkeypatch.setattr(ioprio, "_call", self._ioprio)
        monkeypatch.setattr(ioprio, "ARCHITECTURE", "x86_64")
        monkeypatch.setattr(log, "emit", lambda *entry, **_: self.journal.append(entry[:2]))

    def write(self, name, text):
        """Write in place, because ext4 is slow to flush a file that is truncated and rewritten."""
        path = f"{self.root}/{name}"
        if not os.access(path, os.F_OK):
            super().write(name, text)
            return
        with open(path, "r+b") as file:
            file.truncate(file.write(f"{text}\n".encode()))

    def boot_with(self, *pools, spare_pages=4096):
        self.numa = [Node(total) for total in pools]
        self.write("sys/devices/system/node/has_memory", f"0-{len(pools) - 1}")
        self.write("sys/devices/system/cpu/online", "0-3")
        available = spare_pages * len(pools) * 2048 + (128 << 10)
        lines = [f"MemTotal: {available} kB", f"MemAvailable: {available} kB"]
        self.write("proc/meminfo", "\n".join([*lines, "Hugepagesize: 2048 kB"]))
        for n in range(len(pools)):
            memory = f"Node {n} MemFree: {spare_pages * 2048} kB"
            self.write(f"sys/devices/system/node/node{n}/meminfo", memory)
        self.publish()

    def drive(self, name):
        queue = {"queue/scheduler": "[none] mq-deadline bfq", "queue/read_ahead_kb": 128}
        return self.disk(name, {"wwid": name, **queue})

    def cgroup(self, name):
        for file in ("io.weight", "io.bfq.weight"):
            if not kernel_files.exists(f"{CGROUP}{name}/{file}"):
                self.write(f"sys/fs/cgroup{name}/{file}", "default 100")
        return name

    def spawn(self, name="other", uuid=""):
        """Start a QEMU with two threads in a scope of its own, and write its pid file."""
        pid = self._last_pid = self._last_pid + 2
        self.write(f"proc/{pid}/stat", f"{pid} (qemu) x) S {'0 ' * 18}{pid} 0")
        self.write(f"proc/{pid}/cmdline", f"qemu\0-uuid\0{uuid}")
        self.write(f"proc/{pid}/cgroup", f"0::{self.cgroup(self.scope(pid))}/libvirt/emulator")
        escaped = html.escape(name).replace("&#x27;", "&apos;")
        self.write(f"run/libvirt/qemu/{escaped}.pid", pid)
        for thread in (pid, pid + 1):
            self.write(f"proc/{pid}/task/{thread}/comm", "qemu")
            self.priorities[thread] = 0
        return Process(pid, pid)

    def scope(self, pid):
        return f"/machine.slice/machine-qemu-{pid}.scope"

    def end(self, process):
        self.hand_back(process, self.pages.get(process.pid, {}))
        shutil.rmtree(self.root / f"proc/{process.pid}")
        shutil.rmtree(kernel_files.path(CGROUP + self.scope(process.pid)))
        del self.priorities[process.pid], self.priorities[process.pid + 1]

    def reserve(self, count):
        """Reserve hugepages as mmap does. The reservation belongs to no node."""
        assert sum(node.free for node in self.numa) - self.reserved >= count, "mmap: ENOMEM"
        self.reserved += count
        self.publish()

    def map_pages(self, process, count):
        self.reserve(count)
        self._show_map(process)

    def touch(self, process, count, nodes=None):
        for _ in range(count):
            usable = [n for n in nodes or range(len(self.numa)) if self.numa[n].free]
            assert usable, "SIGBUS"
            self.numa[usable[0]].used += 1
            self.pages[process.pid][usable[0]] += 1
        self.reserved -= count
        self._show_map(process)

    def take(self, process, count, nodes=None):
        self.map_pages(process, count)
        self.touch(process, count, nodes)

    def hand_back(self, process, by_node):
        for n, count in dict(by_node).items():
            node = self.numa[n]
            gone = min(count, node.surplus)
            node.used, node.total, node.surplus = (
                node.used - count,
                node.total - gone,
                node.surplus - gone,
            )
            self.pages[process.pid][n] -= count
        self._show_map(process)

    def sizes(self):
        return [node.size for node in self.numa]

    def publish(self):
        values = {f"sys/kernel/mm/{POOL}/resv_hugepages": self.reserved}
        for n, node in enumerate(self.numa):
            for name, value in (("nr", node.total), ("surplus", node.surplus), ("free", node.free)):
                values[f"sys/devices/system/node/node{n}/{POOL}/{name}_hugepages"] = value
        for name, value in values.items() - self._published.items():
            self.write(name, value)
        self._published = values

    def snapshot(self):
        """Return all that the product can change. Default io.cost lines are left out."""
        names = ("scheduler", "read_ahead_kb", "low_latency", "io.weight", "io.bfq.weight")
        names += ("prio_aging_expire",)
        found = {
            os.path.join(folder, name): (self.root / folder / name).read_text()
            for folder, _, files in os.walk(self.root / "sys")
            for name in files
            if name in names
        }
        for name, lines in self._costs.items():
            for number, line in lines.items():
                if not line.startswith(("ctrl=auto", "enable=0 ctrl=auto")):
                    found[name, number] = line
        return found, self.sizes(), dict(self.priorities)

    def kernel_write(self, name, text):
        self.before_write(name, text)
        if not kernel_files.exists(name):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
        folder, _, file = name[1:].rpartition("/")
        if file == "nr_hugepages":
            self._resize(self.numa[int(folder.split("/")[4].removeprefix("node"))], int(text))
        elif file == "scheduler":
            self._schedule(folder, text)
        elif file in self._costs:
            number, _, line = text.partition(" ")
            guess = AUTO_QOS if file == "io.cost.qos" else AUTO_MODEL
            self._costs[file][number] = f"{line} {guess}" if line.endswith("auto") else line
            self.write(name[1:], "\n".join(map(" ".join, self._costs[file].items())))
        elif file.endswith(".weight"):
            self._weigh(name, *text.split())
        else:
            self.write(name[1:], text)
        self.after_write(name, text)

    def _resize(self, node, count):
        """Like set_max_huge_pages, never fail. Pages that cannot be freed become surplus."""
        if count > node.size:
            node.surplus -= min(node.surplus, count - node.size)
            node.total += max(0, min(count - node.size, node.most - node.total))
        else:
            unreserved = sum(each.free for each in self.numa) - self.reserved
            node.total -= min(node.size - count, node.free, unreserved)
            node.surplus = node.total - count
        self.publish()

    def _schedule(self, queue, chosen):
        if f"[{chosen}]" in kernel_files.read(f"/{queue}/scheduler"):
            return
        shown = (f"[{name}]" if name == chosen else name for name in SCHEDULERS)
        self.write(f"{queue}/scheduler", " ".join(shown))
        shutil.rmtree(self.root / queue / "iosched", ignore_errors=True)
        if chosen == "bfq":
            self.write(f"{queue}/iosched/low_latency", 1)
        elif chosen == "mq-deadline":
            self.write(f"{queue}/iosched/prio_aging_expire", 10000)

    def _weigh(self, name, device, weight):
        lines = dict(line.split() for line in kernel_files.read(name).splitlines()) | {
            device: weight
        }
        self.write(name[1:], "\n".join(f"{k} {v}" for k, v in lines.items() if v != "default"))

    def _run(self, *argv, **_):
        """Like systemd, scale BFQ's weights down, and report no error for a disk without BFQ."""
        assert argv[:4] == ("systemctl", "set-property", "--runtime", "--")
        self.before_write("systemctl", argv[4:])
        (unit,) = (self.root / "sys/fs/cgroup").rglob(argv[4])
        folder = str(unit).removeprefix(str(self.root))
        for name, _, value in (each.partition("=") for each in argv[5:]):
            device, _, number = value.removeprefix("/dev/block/").rpartition(" ")
            weight = int(number or 100)
            squeezed = weight if weight <= 100 else 100 + (weight - 100) // 11
            if name == "IOWeight":
                self._weigh(f"{folder}/io.weight", "default", weight)
                self._weigh(f"{folder}/io.bfq.weight", "default", squeezed)
            elif device and "[bfq]" in kernel_files.read(
                f"/sys/dev/block/{device}/queue/scheduler"
            ):
                self._weigh(f"{folder}/io.bfq.weight", device, squeezed)
        self.after_write("systemctl", argv[4:])
        return ""

    def _ioprio(self, is_get, thread, value=0):
        if is_get:
            return self.priorities.get(thread)
        self.before_write("ioprio", value)
        self.priorities[thread] = value
        self.after_write("ioprio", value)
        return 0

    def _show_map(self, process):
        held = +self.pages.setdefault(process.pid, Counter())
        counts = "".join(f" N{node}={count}" for node, count in held.items())
        huge = f"7f00 default file=/dev/hugepages/ram huge{counts}"
        plain = "5500 default heap anon=9 N0=9 kernelpagesize_kB=4"
        size = " kernelpagesize_kB=2048" if held else ""
        self.write(f"proc/{process.pid}/numa_maps", f"{plain}\n{huge}{size}")
        self.publish()


def refuse(when):
    """For `before_write`: the kernel refuses each write of which `when(name, text)` is true."""

    def check(name, text):
        if when(name, text):
            raise OSError(errno.EIO, os.strerror(errno.EIO), name)

    return check
