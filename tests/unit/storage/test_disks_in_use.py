"""On a Xen dom0, no command deletes or converts a disk that a shut-off libvirt domain uses."""

import os
from types import SimpleNamespace

import pytest

from vm_iopolicy.cli import app
from vm_iopolicy.host import kernel_files
from vm_iopolicy.hypervisors import detect
from vm_iopolicy.hypervisors.migration_driver import OFF, Drive, Manifest
from vm_iopolicy.hypervisors.xen.migrate.driver import XenMigrationDriver
from vm_iopolicy.migration import preflight
from vm_iopolicy.migration.options import Options
from vm_iopolicy.policy import store
from vm_iopolicy.storage import lvm, volumes
from vm_iopolicy.util.errors import Refused


def volume(group, name, *tags):
    return lvm.Volume(group, name, name, 1 << 30, list(tags), "-wi-a-", "", "")


OUTER = volume("vg0", "vm-db", volumes.OWNED)
OLD = volume("vg0", "vm-db.old-12345678", volumes.OLD)
DISK = volume("vm-db", "root")
BLOCK = "<disk type='block'><source dev='%s'/><target dev='xvda'/></disk>"


class Dom0:
    def __init__(self, root, paths, monkeypatch, capsys):
        self.root, self.paths, self.capsys, self.commands = root, paths, capsys, []
        self.write("proc/xen/capabilities", "control_d")
        drives = [Drive("xvda", DISK.path), Drive("xvdb", "/dev/vg0/plain")]
        guest = Manifest("xen", "db", None, OFF, 0, drives, [], {})
        monkeypatch.setattr(os, "geteuid", lambda: 0)
        monkeypatch.setattr(kernel_files, "boot_id", lambda: "boot")
        monkeypatch.setattr(store, "load", store.last_loaded)
        monkeypatch.setattr(XenMigrationDriver, "describe_guest", lambda *_: guest)
        monkeypatch.setattr(lvm.Lvm, "volumes", lambda _: [OUTER, OLD])
        monkeypatch.setattr(lvm.InnerLvm, "volumes", lambda _: [DISK])
        monkeypatch.setattr(lvm.Lvm, "run", lambda _, *words: self.commands.append(words))
        monkeypatch.setattr(volumes, "discard", lambda _, disk: self.commands.append(disk.path))

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def define(self, driver, disk, name="web"):
        xml = f"<domain><name>{name}</name><devices>{disk}</devices></domain>"
        self.write(f"etc/libvirt/{driver}/{name}.xml", xml)

    def run(self, line):
        folders = ["--config-dir", self.paths.config, "--state-dir", self.paths.state]
        return app.main([*folders, "volume", *line.split()]), self.capsys.readouterr().err


@pytest.fixture
def dom0(root, paths, monkeypatch, capsys):
    return Dom0(root, paths, monkeypatch, capsys)


@pytest.mark.parametrize("driver", ["libxl", "qemu"])
@pytest.mark.parametrize(
    ("line", "path"),
    [
        ("remove db root --yes", DISK.path),
        ("remove db root --yes", "/dev/mapper/vm--db-root"),
        ("remove db --old --yes", OLD.path),
        ("release db", DISK.path),
        ("adopt db --vg vg0", "/dev/vg0/plain"),
    ],
)
def test_the_command_is_refused_and_changes_nothing(dom0, driver, line, path):
    dom0.define(driver, BLOCK % path)
    status, errors = dom0.run(line)
    assert status == 1 and "libvirt's domain web" in errors and path in errors
    assert dom0.commands == []


@pytest.mark.parametrize(
    "disk",
    [
        "<disk type='volume'><source pool='db' volume='root'/><target dev='vda'/></disk>",
        "<disk type='file'><source file='/srv/top.qcow2'/><target dev='vda'/>"
        f"<backingStore type='block'><source dev='{DISK.path}'/></backingStore></disk>",
    ],
)
def test_a_volume_of_a_stopped_pool_and_a_backing_image_count_too(dom0, disk):
    dom0.write(
        "etc/libvirt/storage/db.xml", "<pool><target><path>/dev/vm-db</path></target></pool>"
    )
    dom0.define("qemu", disk)
    status, errors = dom0.run("remove db root --yes")
    assert (status, dom0.commands) == (1, []) and "libvirt's domain web" in errors


def test_a_definition_that_cannot_be_read_may_use_the_disk(dom0):
    dom0.write("etc/libvirt/libxl/web.xml", "<domain>")
    status, errors = dom0.run("remove db root --yes")
    assert (status, dom0.commands) == (1, []) and "/etc/libvirt/libxl/web.xml" in errors


@pytest.mark.parametrize(
    ("disk", "is_refused"),
    [
        (f"'phy:{DISK.path},xvda,w'", True),
        ('"vdev=xvda, target=/dev/mapper/vm--db-root"', True),
        (f"'{DISK.path}2,,xvda'", False),
    ],
)
def test_an_xl_config_that_cannot_be_parsed_keeps_the_disks_that_it_names(
    dom0, monkeypatch, disk, is_refused
):
    monkeypatch.setattr(XenMigrationDriver, "_folders", lambda _: [str(dom0.root / "etc/xen")])
    dom0.write("etc/xen/web.cfg", f"name = 'web'\nmemory = = 1\ndisk = [{disk}]\n")
    status, errors = dom0.run("remove db root --yes")
    assert (status, dom0.commands) == ((1, []) if is_refused else (0, [DISK.path]))
    assert ("invalid xl config" in errors and "web.cfg" in errors) == is_refused


def test_a_disk_that_no_domain_uses_is_removed(dom0):
    dom0.define("libxl", BLOCK % "/dev/vm-web/root")
    assert dom0.run("remove db root --yes") == (0, "")
    assert dom0.commands == [DISK.path]


def test_a_migration_is_refused_even_if_the_libvirt_domain_has_the_same_name(dom0, monkeypatch):
    def refuse(*_):
        raise Refused("this check is not under test")

    dom0.define("libxl", BLOCK % DISK.path, name="db")
    monkeypatch.setattr(XenMigrationDriver, "obstacles", refuse)
    monkeypatch.setattr(preflight.preflight_disks, "_inspect_two_tier", refuse)
    monkeypatch.setattr(preflight, "_ask_destination", refuse)
    driver = detect.connect_for_migration(dom0.paths)
    connection = SimpleNamespace(has_channels=True)
    found = preflight.propose(dom0.paths, driver, connection, "db", Options("host2"))
    assert f"{DISK.path} is also a disk of libvirt's domain db" in found.reasons
