"""Pins the modules that the hooks load for an ordinary guest, since each delays every start.

If this fails on a module that such a guest does not need, import it in the function that uses it.
If it fails on `typing`, import the name from util/light_typing.py.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.bench.installation import MODEL, imitate_disk
from tests.unit.hypervisors.libvirt.test_hook_process import CHECKOUT, PROGRAM

UUID = "5b1f0c1e-8a57-4c39-9d0e-3f6a2c7b9e41"
SCOPE = "/machine.slice/machine-db.scope"
DOMAIN = """
<domain type='kvm'><name>db</name><uuid>{uuid}</uuid><memory>4096</memory><devices>
<disk type='file'><source file='{image}'/><target dev='vda' bus='virtio'/></disk>
</devices></domain>
"""
PINNED = Path(__file__).with_name("hook_imports")
SLOW = {"argparse", "ctypes", "dataclasses", "inspect", "logging", "pathlib", "socket", "typing"}


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    """The modules of each phase, in the second start of a database on a local disk."""
    folder = tmp_path_factory.mktemp("start")
    image, weight = folder / "disk.img", folder / f"root/sys/fs/cgroup{SCOPE}/io.weight"

    def write(name, text):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)

    def run(*arguments, xml=None):
        python = [sys.executable, "-I", "-X", f"pycache_prefix={folder}/cache", folder / "main.py"]
        folders = ["--config-dir", folder / "etc", "--state-dir", folder / "state"]
        done = subprocess.run(
            [*python, *folders, *arguments],
            input=xml,
            capture_output=True,
            env={"PATH": f"{folder}:{os.defpath}"},
            timeout=120,
            check=True,
        )
        assert xml is None or not done.stderr
        return done.stdout

    paths = {"modules": folder / "modules", "library": CHECKOUT / "lib", "root": folder / "root"}
    write("main.py", PROGRAM.format(**{name: str(path) for name, path in paths.items()}))
    write(image, "")
    imitate_disk(folder / "root", image)
    write("etc/host.yaml", f"disks:\n  {image}:\n    model: {MODEL}\n")
    write("etc/domains.d/db.yaml", "profile: database\ndisks: {vda: {limit: {iops: 50}}}\n")
    write("root/run/libvirt/qemu/db.pid", "7")
    write("root/proc/7/stat", "7 (qemu) S" + " 1" * 20)
    write("root/proc/7/cmdline", UUID)
    write("root/proc/7/cgroup", f"0::{SCOPE}")
    write("systemctl", f"#!/bin/sh\necho default 400 >'{weight}'\n")
    (folder / "systemctl").chmod(0o755)
    write("db.xml", DOMAIN.format(uuid=UUID, image=image))
    xml = run("render", folder / "db.xml")
    modules = {}
    for phase in ("prepare", "started") * 2:
        write(weight, "default 100")
        run("hook", "qemu", "db", phase, "begin", "-", xml=xml)
        modules[phase] = set((folder / "modules").read_text().split())
    assert weight.read_text() == "default 400\n"
    return modules


@pytest.mark.parametrize("phase", ["prepare", "started"])
def test_a_hook_loads_no_further_module_of_ours(loaded, phase):
    prefix = "vm_iopolicy."
    ours = {name.removeprefix(prefix) for name in loaded[phase] if name.startswith(prefix)}
    assert sorted(ours - set((PINNED / f"{phase}.txt").read_text().split())) == []


def test_no_hook_loads_a_slow_standard_module(loaded):
    assert not loaded["prepare"] & {*SLOW, "subprocess", "threading"}
    assert not loaded["started"] & SLOW
