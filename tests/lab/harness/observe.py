"""Writes policy files, runs the command, and reads the real state from the kernel and QEMU."""

import json
import shlex
from contextlib import nullcontext
from os.path import dirname
from xml.etree import ElementTree

from tests.lab.harness.product import CONFIG

POOL = "/sys/devices/system/node/node{}/hugepages/hugepages-{}kB/{}_hugepages"
GROUP_SLICE = "/sys/fs/cgroup/machine.slice/machine-{}.slice"

# For tests that need a controller but measure no shares. Shares use what calibrate measures.
HOST_WITH_MODEL = """
disks:
  /dev/vdb:
    model: {rbps: 1000000000, rseqiops: 96, rrandiops: 96,
            wbps: 1000000000, wseqiops: 96, wrandiops: 96}
"""


def configure(host, wait=True, **files):
    """Write files together: `settings` is host.yaml, `group_NAME` a group, the rest domains."""
    folders, script = {CONFIG}, []
    for name, text in files.items():
        kind, _, group = name.partition("_")
        path = f"groups.d/{group}" if kind == "group" else f"domains.d/{name}"
        path = f"{CONFIG}/{'host' if name == 'settings' else path}.yaml"
        folders.add(dirname(path))
        script.append(f"printf %s {shlex.quote(text)} >{shlex.quote(path)}")
    # With a command for each file, the service would load the first before the last had arrived.
    with host.policy_change() if wait else nullcontext():
        host.run("\n".join([shlex.join(["mkdir", "-p", *folders]), *script]))


def cli(host, *arguments, expect=0):
    result = host.run(["vm-iopolicy", *arguments], check=False)
    assert result.returncode == expect, result.stdout + result.stderr
    return result


def status(host, *domains):
    """Return the report of `status --json`, whatever its exit status."""
    return json.loads(host.run(["vm-iopolicy", "status", "--json", *domains], check=False).stdout)


def applied_changes(host):
    """Run `apply`, and return the changes that it has made to domains and to the host."""
    report = json.loads(cli(host, "apply", "--json").stdout)
    return [change for each in [*report["domains"], report["host"]] for change in each["changes"]]


def states(guest, expect=0):
    report = json.loads(cli(guest.host, "status", "--json", "--", guest.name, expect=expect).stdout)
    return {each["key"]: each["state"] for each in report["domains"][0]["settings"]}


def monitor(guest, command):
    reply = guest.virsh("qemu-monitor-command", json.dumps({"execute": command}))
    return json.loads(reply.stdout)["return"]


def drives(guest):
    """Return QEMU's description of each disk, by the disk's target name."""
    by_file = {each["inserted"]["file"]: each["inserted"] for each in monitor(guest, "query-block")}
    return {disk.target: by_file[disk.source] for disk in guest.disks}


def command_line(guest):
    """Return those of QEMU's arguments that are JSON."""
    words = guest.host.read(f"/proc/{guest.pid()}/cmdline").split("\0")
    return [json.loads(word) for word in words if word.startswith("{")]


def argument(guest, **fields):
    return next(each for each in command_line(guest) if fields.items() <= each.items())


def weight(host, cgroup, name="io.weight"):
    lines = (line.split() for line in host.read(f"{cgroup}/{name}").splitlines())
    return {device: int(value) for device, value in lines}


def io_classes(guest):
    script = f"cd /proc/{guest.pid()}/task; ionice -p * || true"
    return set(guest.host.run(script).stdout.splitlines())


def iothread_cpus(guest):
    script = 'grep -h Cpus_allowed_list "$@"'
    threads = [f"/proc/{each['thread-id']}/status" for each in monitor(guest, "query-iothreads")]
    return guest.host.run(["sh", "-c", script, "sh", *threads]).stdout.split()[1::2]


def pages(host, node=0, kind="nr", size=2048):
    return int(host.read(POOL.format(node, size, kind)))


def read_ahead(host, device):
    return int(host.run(["blockdev", "--getra", device]).stdout) // 2


def shaping(guest, index=0):
    """Return tc's output for the traffic to the guest, and for the traffic from it."""
    nic = ElementTree.fromstring(guest.dumpxml()).findall("devices/interface")[index]
    tap = nic.find("target").get("dev")
    to_guest = guest.host.run(["tc", "class", "show", "dev", tap]).stdout
    return to_guest, guest.host.run(["tc", "filter", "show", "dev", tap, "ingress"]).stdout


def iocost_is_on(host):
    return "enable=1" in host.read("/sys/fs/cgroup/io.cost.qos")


def host_state(host):
    """Return the host-wide values that the product can change, for a later comparison."""
    script = f"""
        grep -e enable=1 -e ctrl=user /sys/fs/cgroup/io.cost.* || true
        grep . /sys/block/vdb/queue/scheduler /sys/block/*/queue/read_ahead_kb
        [ -e /proc/xen ] || grep . /sys/devices/system/node/node*/hugepages/*/nr_hugepages
        grep -s -v 'default 100$' {GROUP_SLICE.format("*")}/io.weight || true
    """
    lines = host.run(script).stdout.splitlines()
    # A scheduler's module stays loaded, and so on the list.
    return [line.partition("[")[2].partition("]")[0] or line for line in lines]


def is_same_run(guest, before):
    now = guest.wait_for_progress()
    return now.boot == before.boot and now.uptime > before.uptime and not now.errors
