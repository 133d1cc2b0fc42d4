"""A dom0 with its policy files, as an administrator and xl use it."""

import json
import os
import socket
import threading
from types import SimpleNamespace

from tests.fakes.dom0_kernel import SERVICE, FakeKernel
from tests.fakes.qemu import FakeSocket
from tests.fakes.xenstore import Closed, FakeXenstore
from tests.fakes.xl import STOCK, Disk, Domain
from vm_iopolicy.cli import app
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import cost_models
from vm_iopolicy.hypervisors.xen.dom0 import xenstore
from vm_iopolicy.service import xen_thread_watcher
from vm_iopolicy.util.paths import Paths

QEMU = "usr/libexec/xen-qemu-system-i386"
WEIGHT = "io: {weight: 400}\n"
LIMIT = "disks: {xvda: {limit: {read_iops: 500}}}\n"
# The files are valid, but this host has no such CPU.
IMPOSSIBLE = "iothreads: {cpus: 9}\n"


class Site:
    """sda is calibrated, and holds the volume dm-0 and the folder of images."""

    def __init__(self, root, monkeypatch, capsys):
        self.monkeypatch, self.capsys = monkeypatch, capsys
        self.host = FakeKernel(root / "root", monkeypatch)
        self.store = FakeXenstore()
        self.paths = Paths(str(root / "etc"), str(root / "state"))
        self.etc = root / "etc"
        self.sda = self.host.drive("sda")
        self.host.partition("sda1", "sda")
        self.volume = self.add_volume("dm-0")
        self.images = self.host.mount("srv", "ext4", "sda1")
        self.image = self.add_image("db.img")
        self.service = self.host.process("vm-iopolicy", cgroup=SERVICE)
        self.during_stock = lambda: None
        self.stock_children = []
        self.qemus = []
        self.stock_command = None  # A shell command to run in place of the stock script's exit.
        self.started = []  # The keys of the domains that the thread watcher has queued.
        self.while_watcher_sleeps = lambda now: None
        self._watcher = None
        self._spawn = os.posix_spawn
        self.host.write(QEMU, "")
        cost_models.save(self.paths, self.sda, dict.fromkeys(cost_models.KEYS, 5000))
        monkeypatch.setattr(xenstore, "connect", lambda: self.store)
        monkeypatch.setattr(socket, "socket", lambda *_: FakeSocket(self.qemus))
        monkeypatch.setattr(os, "posix_spawn", self._spawn_stock)

    def add_volume(self, name, disk="sda"):
        self.host.virtual(name, [disk], {"queue/read_ahead_kb": 128})
        return self.host.node(name)

    def add_image(self, name):
        (self.images / name).touch()
        return str(self.images / name)

    def file(self, name, text):
        path = self.etc / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_text(text)
        return path

    def policy(self, text, name="db"):
        return self.file(f"domains.d/{name}.yaml", text)

    def config(self, *specs, name="db", more=""):
        disks = "".join(f"    '{spec}',  # a disk\n" for spec in specs)
        self.host.write(f"etc/xen/{name}.cfg", f"name = '{name}'\n{more}disk = [\n{disks}]")
        return self.host.root / f"etc/xen/{name}.cfg"

    def create(self, *disks, name="db", domid=7, nics=(), rings=1, **options):
        """Do what `xl create` does, and connect the disks. A failure destroys the guest."""
        disks = disks or [Disk(self.volume)]
        domain = Domain(self, name, domid, **options)
        for disk in disks:
            domain.describe(disk)
        added = [domain.add(disk) for disk in disks]
        if all(added) and (domain.hvm or any(disk.qdisk for disk in disks)):
            domain.start_qemu(disks)
        if not (all(added) and all(domain.add_nic(n, **nic) for n, nic in enumerate(nics))):
            domain.destroy()
        elif rings:
            for disk in disks:
                domain.connect(disk.vdev, rings)
        return domain

    def stock_add(self, node):
        target = self.store.read(f"{node}/params")
        if target in self.host.loops.values():
            self.store.update(node, {"hotplug-error": "in use", "hotplug-status": "busy"})
            return 1
        if os.path.isfile(target):
            loop = self.host.attach_loop(target)
            self.store.write(f"{node}/node", f"/dev/{loop}")
            target = self.host.node(loop)
        if number := self.host.nodes.get(target):
            self.store.write(
                f"{node}/physical-device", f"{os.major(number):x}:{os.minor(number):x}"
            )
        self.store.write(f"{node}/hotplug-status", "connected")
        return 0

    def run(self, *words):
        """Return the exit status, standard output and standard error."""
        self.capsys.readouterr()
        status = app.main(
            ["--config-dir", self.paths.config, "--state-dir", self.paths.state, *words]
        )
        return status, *self.capsys.readouterr()

    def apply(self, *names):
        status, _, errors = self.run("apply", *names)
        assert status == 0, errors

    def report(self, *words):
        return json.loads(self.run(*words, "--json")[1])

    def findings(self, name="db"):
        (domain,) = self.report("status", name)["domains"]
        return {each["key"]: (each["state"], each["reason"]) for each in domain["settings"]}

    def states(self, name="db"):
        return {key: state for key, (state, _) in self.findings(name).items()}

    def leftovers(self):
        """List what the product has left behind. Call it when no guest runs."""
        return self.host.traces() + list(self.host.loops)

    def run_watcher(self):
        """Run the service's thread watcher until it is idle. Its clock moves only as it sleeps."""
        self.store.deliver(self._start_watcher)

    def stop_watcher(self):
        if self._watcher:
            self.store.end_watcher(self._watcher)
        self._watcher = None

    def _start_watcher(self):
        if self._watcher:
            return
        clock = SimpleNamespace(now=0.0)

        def sleep(seconds):
            clock.now += max(seconds, 0.05)
            self.while_watcher_sleeps(clock.now)

        def thread(target, daemon):
            self._watcher = threading.Thread(target=_until_closed, args=[target], daemon=daemon)
            return self._watcher

        fake_time = SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep)
        self.monkeypatch.setattr(xen_thread_watcher, "time", fake_time)
        fake_threading = SimpleNamespace(**{**vars(threading), "Thread": thread})
        self.monkeypatch.setattr(xen_thread_watcher, "threading", fake_threading)
        xen_thread_watcher.ThreadWatcher(self.paths, self.started.append)

    def _spawn_stock(self, path, argv, environment, **options):
        assert (path, argv[1:]) == (kernel_files.path(STOCK), ["add"])
        node = environment["XENBUS_PATH"]
        self.during_stock()
        command = self.stock_command or "exit $0"
        argv = ["sh", "-c", command, str(self.stock_add(node))]
        self.stock_children.append(self._spawn("/bin/sh", argv, {"PATH": os.defpath}, **options))
        return self.stock_children[-1]


def _until_closed(target):
    try:
        target()
    except Closed:
        return
