"""A libvirt host that runs on this machine's own CPU and kernel, in namespaces of its own.

It is for timing commands without emulation. It has no systemd, no cgroups, no block devices and no
network, and can write to neither /sys nor /proc/sys. QEMU emulates its guests.
"""

import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.lab.harness import debs, process, workspace
from tests.lab.harness.errors import LabError
from tests.lab.harness.image import image
from tests.lab.harness.machine import Command
from tests.lab.harness.system import System

NAMESPACES = ["--mount", "--net", "--ipc", "--uts"]
PATH = "PATH=/usr/local/bin:/usr/sbin:/usr/bin"

# The first process ends with its input. It then takes every other process and mount with it.
FIRST_PROCESS = """
mount --bind root root
cd root
mount -t proc proc proc
mount --bind -o ro proc/sys proc/sys
mount -t sysfs -o ro sysfs sys
for folder in dev run; do mount -t tmpfs -o mode=755 tmpfs $folder; done
for name in null zero random urandom; do cp --archive /dev/$name dev; done
ln -s /proc/self/fd/0 dev/stdin
exec chroot . sh -c 'echo ready; cat'
"""
QEMU_CONF = 'cgroup_controllers = []\nnamespaces = []\nsecurity_driver = "none"\n'
DAEMONS = """
dpkg --install /tmp/package.deb
virtlogd --daemon
libvirtd --daemon
vm-iopolicy service </dev/null >/var/log/vm-iopolicy.log 2>&1 &
"""


class Container(System):
    name = "container"

    def __init__(self, directory: Path, unshare: subprocess.Popen[bytes]) -> None:
        self.directory = directory
        self._unshare = unshare

    def ssh_command(self, command: Command, terminal: bool = False) -> list[str]:
        script = command if isinstance(command, str) else shlex.join(map(str, command))
        pid = self._unshare.pid
        enter = ["nsenter", "--target", pid, *NAMESPACES, f"--pid=/proc/{pid}/ns/pid_for_children"]
        root = ["chroot", self.directory / "root", "env", "-i", PATH]
        return process.tethered([*enter, *root, "sh", "-c", script])

    def check_alive(self) -> None:
        if self._unshare.poll() is not None:
            raise LabError("the container has ended")


@contextmanager
def container(release: int) -> Iterator[Container]:
    """Yield a host with the files of the lab's image, where libvirtd and the service run."""
    with workspace.temporary() as directory:
        (root := directory / "root").mkdir()
        process.run(["debugfs", "-R", f"rdump / {root}", image(release) / "root.img"])
        unshare = ["unshare", *NAMESPACES, "--pid", "--kill-child", "sh", "-ec", FIRST_PROCESS]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(process.tethered(unshare), cwd=directory, **pipes) as first:
            if first.stdout.readline() != b"ready\n":
                raise LabError("cannot make the container's namespaces; that needs root")
            host = Container(directory, first)
            host.write("/etc/libvirt/qemu.conf", QEMU_CONF)
            host.copy(debs.under_test(), "/tmp/package.deb")
            host.run(DAEMONS)
            yield host
