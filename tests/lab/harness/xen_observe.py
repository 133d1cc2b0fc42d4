"""Reads a Xen guest's real state from xenstore and dom0's kernel, without the product."""

import ast
from typing import NamedTuple

OURS = "script=block-iopolicy,phy:{path},{vdev},w"
OURS_ON_FILE = "script=block-iopolicy,file:{path},{vdev},w"

WORKERS = r"""
import os, re, subprocess, sys

def read(path):
    try:
        return open(path).read().strip()
    except OSError:
        return ""

domid, found = sys.argv[1], {}
for pid in filter(str.isdigit, os.listdir("/proc")):
    name, arguments = read(f"/proc/{pid}/comm"), read(f"/proc/{pid}/cmdline")
    if f"-xen-domid\0{domid}\0" in arguments:
        name = "qemu"
    elif arguments or not re.fullmatch(rf"{domid}\.\w+-\d+", name):
        continue
    cgroup = read(f"/proc/{pid}/cgroup")[3:]
    folder = "/sys/fs/cgroup" + cgroup
    found[name.removeprefix(f"{domid}.")] = (
        cgroup,
        int((read(f"{folder}/../io.weight") or "- 0").split()[1]),
        " ".join(word for word in read(f"{folder}/io.max").split()[1:] if "max" not in word),
        subprocess.run(["ionice", "-p", pid], capture_output=True, text=True).stdout.strip(),
        re.search(r"Cpus_allowed_list:\s*(\S+)", read(f"/proc/{pid}/status"))[1],
    )
print(found)
"""


class Worker(NamedTuple):
    cgroup: str
    weight: int  # Of the guest's cgroup; 0 in the root.
    limit: str
    io_class: str
    cpus: str


def workers(guest):
    """Return the threads and processes that serve the disks, by names like xvda2-0 and qemu."""
    shown = guest.host.run(["python3", "-c", WORKERS, guest.domid()]).stdout
    return {name: Worker(*fields) for name, fields in ast.literal_eval(shown).items()}


def wait_for(guest, **wanted):
    """Wait until every one of the guest's workers has these fields."""

    def have_them():
        found = workers(guest).values()
        return found and all(wanted.items() <= each._asdict().items() for each in found)

    guest.host.wait_until(have_them, f"{guest.name}'s threads to have {wanted}", 40)


def backends(guest):
    """Return the kind and the xenstore keys of each disk's backend, by vdev."""
    nodes = {}
    domid = str(guest.domid())
    for line in guest.host.run(["xenstore-ls", "-f", "backend"]).stdout.splitlines():
        path, _, value = line.partition(" = ")
        parts = path.split("backend/")[1].split("/")
        if len(parts) == 4 and parts[0] in ("vbd", "qdisk") and parts[1] == domid:
            nodes.setdefault(parts[2], {"kind": parts[0]})[parts[3]] = value.strip('"')
    return {node["dev"]: node for node in nodes.values()}


def loops(host):
    """Return, for each file behind a loop device, whether the device uses direct I/O."""
    rows = host.run(["losetup", "-nO", "BACK-FILE,DIO"]).stdout.splitlines()
    return {row.split()[0]: row.split()[1] == "1" for row in rows}


def opened_direct(guest, path):
    """Return, for each of QEMU's descriptors of the file, whether it has O_DIRECT."""
    script = """
        qemu=/proc/$(xenstore-read "/local/domain/$1/image/device-model-pid") || exit 0
        for fd in $(find "$qemu/fd" -lname "$2"); do grep flags "$qemu/fdinfo/${fd##*/}"; done
    """
    flags = guest.host.run(["sh", "-c", script, "sh", guest.domid(), path]).stdout
    return [bool(int(word, 8) & 0o40000) for word in flags.split()[1::2]]


def shaping(guest, device=None):
    device = device or f"vif{guest.domid()}.0"
    script = 'tc qdisc show dev "$1" root; tc class show dev "$1"; tc filter show dev "$1" ingress'
    return guest.host.run(["sh", "-c", script, "sh", device]).stdout


def remains(host):
    """List the domains, cgroups, loop devices and controllers. A clean host has none."""
    script = """
        xl list | awk 'NR > 2 { print "domain", $1 }'
        find /sys/fs/cgroup/machine.slice -name 'xen-*' 2>/dev/null || true
        losetup -a
        grep -h -e enable=1 -e ctrl=user /sys/fs/cgroup/io.cost.* || true
    """
    return host.run(script).stdout.splitlines()


def wait_until_clean(host):
    """Wait for the cleanup, which the service does a moment after xl has returned."""
    host.wait_until(lambda: not remains(host), "the domain's remains to go", 20)
