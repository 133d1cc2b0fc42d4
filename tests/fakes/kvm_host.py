"""A KVM host: libvirt's test driver holds the domains, and the real hook runs at their starts."""

import io
import json
import os
import sys
import uuid

import libvirt
import pytest

from tests.fakes.dom0_kernel import SERVICE
from tests.fakes.systemd import FakeSystemd
from vm_iopolicy.cli import app
from vm_iopolicy.engine import ledger
from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.hooks import qemu
from vm_iopolicy.host.block import cost_models
from vm_iopolicy.hypervisors.libvirt import connection
from vm_iopolicy.policy.compile import worker, worker_main
from vm_iopolicy.util.paths import Paths

# A disk with this model can reserve 4500 IOPS.
MODEL = {"rbps": 400_000_000, "rseqiops": 9000, "rrandiops": 8000}
MODEL |= {"wbps": 200_000_000, "wseqiops": 6000, "wrandiops": 5000}
DOMAIN = """<domain type='test'><name>{name}</name><uuid>{uuid}</uuid><memory>8192</memory>
<os><type>hvm</type></os><devices>{disks}</devices></domain>"""
DISK = """<disk type='block'><driver name='qemu' type='raw' cache='none' io='{aio}'/>
<source dev='{path}'/><target dev='vd{letter}' bus='virtio'/></disk>"""
ACME = "/machine.slice/machine-acme.slice"


class Kvm:
    """sda and sdb are calibrated, and the service runs."""

    def __init__(self, root, monkeypatch, capsys):
        self.monkeypatch, self.capsys = monkeypatch, capsys
        self.host = FakeSystemd(root / "root", monkeypatch)
        (self.host.root / "proc/xen/capabilities").unlink()
        self.host.process("vm-iopolicy", cgroup=SERVICE)
        self.etc = root / "etc"
        self.etc.mkdir()
        self.paths = Paths(str(self.etc), str(root / "state"))
        self.sda, self.sdb = map(self.host.drive, ("sda", "sdb"))
        for disk in (self.sda, self.sdb):
            cost_models.save(self.paths, disk, MODEL)
        (root / "node.xml").write_text("<node/>")
        self.libvirt = libvirt.open(f"test://{root}/node.xml")
        monkeypatch.setattr(connection.api, "open", lambda _: self.libvirt)
        self.scopes, self._pids = {}, {}

    def file(self, name, text):
        path = self.etc / name
        path.parent.mkdir(exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_text(text)

    def policy(self, name, text):
        self.file(f"domains.d/{name}.yaml", text)

    def disks(self, **entries):
        listed = ", ".join(f"{self.host.node(name)}: {each}" for name, each in entries.items())
        self.file("host.yaml", f"disks: {{{listed}}}")

    def define(self, name, policy, on=("sda",), aio="threads"):
        disks = "".join(
            DISK.format(aio=aio, path=self.host.node(device), letter=letter)
            for letter, device in zip("abcd", on, strict=False)
        )
        identity = uuid.uuid5(uuid.NAMESPACE_OID, name)
        self.libvirt.defineXML(DOMAIN.format(name=name, uuid=identity, disks=disks))
        self.policy(name, policy)

    def start(self, name, group=None):
        """Return the hook's message if it refused the start, or None."""
        domain = self.libvirt.lookupByName(name)
        if self.hook(name, "prepare"):
            errors = self.capsys.readouterr().err
            self.hook(name, "release")
            return errors
        domain.create()
        self.scopes[name] = self.host.unit(f"machine-qemu-{name}.scope", group)
        pid = self.host.process("qemu", domain.UUIDString(), cgroup=self.scopes[name])
        self._pids[name] = pid
        self.host.write(f"run/libvirt/qemu/{name}.pid", pid)
        assert self.hook(name, "started") == 0
        return None

    def boot(self, name, policy, group=None, **options):
        """Define and start a guest, and return its cgroup."""
        self.define(name, (f"group: {group}\n" if group else "") + policy, **options)
        if group:
            self.apply(name)
        assert self.start(name, group) is None
        return self.scopes[name]

    def stop(self, name):
        self.libvirt.lookupByName(name).destroy()
        self.host.exit(self._pids.pop(name))
        self.host.stop_unit(self.scopes.pop(name))
        assert self.hook(name, "release") == 0

    def hook(self, name, phase):
        xml = self.libvirt.lookupByName(name).XMLDesc(0).encode()
        self.monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(xml)))
        return qemu.main(self.paths, name, phase)

    def run(self, *words):
        """Return the exit status, standard output and standard error."""
        self.capsys.readouterr()
        folders = ["--config-dir", self.paths.config, "--state-dir", self.paths.state]
        return app.main([*folders, *words]), *self.capsys.readouterr()

    def apply(self, *names):
        status, _, errors = self.run("apply", *names)
        assert status == 0, errors
        return errors

    def report(self, *words):
        return json.loads(self.run(*words, "--json")[1])

    def findings(self, name):
        (domain,) = self.report("status", name)["domains"]
        return {each["key"]: (each["state"], each["reason"]) for each in domain["settings"]}

    def host_findings(self):
        found = self.report("status")["host"]
        return {(each["name"], each["key"]): (each["state"], each["reason"]) for each in found}

    def qos_targets(self, kind):
        return qos_targets_in(self.paths, kind)

    def reservations(self):
        return reservations_in(self.paths)

    def is_clean(self):
        current = ledger.Ledger(self.paths)
        return not (current.claims or current.knobs() or self.host.limits or self.host.traces())


def qos_targets_in(paths, kind):
    """Return the QoS targets of this kind, by the name of the disk, guest or group."""
    return {knob.name: values for knob, values in ledger.Ledger(paths).requests_of_kind(kind)}


def reservations_in(paths):
    made = qos_targets_in(paths, qos_targets.Reservation)
    return {place: {each["name"]: each["iops"] for each in made[place]} for place in made}


@pytest.fixture
def kvm(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(worker, "call", worker_main.run)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    site = Kvm(tmp_path, monkeypatch, capsys)
    yield site
    site.libvirt.close()
