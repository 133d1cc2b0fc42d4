"""Runs `kvm_tuning_steps.py` where libvirt is: in a lab host, or on this machine."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.lab.harness import bootstrap, domain, kernel
from tests.lab.harness.image import GUEST_INITRD, GUEST_KERNEL

STEPS = Path(__file__).with_name("kvm_tuning_steps.py")


def in_lab(host):
    host.copy(STEPS, f"/run/{STEPS.name}")
    guest = [GUEST_KERNEL, GUEST_INITRD, domain.KERNEL_ARGUMENTS]
    with host.unthrottled():
        command = ["python3", f"/run/{STEPS.name}", "lab", *guest, "--size=256", "--seconds=6"]
        subprocess.run(host.ssh_command(command), stdin=subprocess.DEVNULL, check=True)


def here(release, group):
    tree = bootstrap.tree(release)
    with tempfile.TemporaryDirectory(prefix="vm-iopolicy-", dir="/var/lib/libvirt/boot") as name:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "kernel").write_bytes(kernel.uncompressed(tree))
        initrd = kernel.initramfs(tree, "guest_agent.c", kernel.GUEST_MODULES)
        (folder / "initrd").write_bytes(initrd)
        guest = [folder / "kernel", folder / "initrd", domain.KERNEL_ARGUMENTS]
        subprocess.run([sys.executable, STEPS, group, *guest], check=True)
