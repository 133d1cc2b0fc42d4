"""Migration beside `virsh migrate --live --copy-storage-all`: time, bytes, downtime and memory."""

import re
import subprocess
import threading
import time
from contextlib import contextmanager

from tests.lab.harness import guest_storage, migration
from tests.lab.harness.migration import WritingGuest

SIZE, JOURNAL = 1280, 16  # MiB.
# Of every ten runs of 4 MiB, it leaves only so many with data.
ZERO = """
import os, sys
path, size, tenths = sys.argv[1], *map(int, sys.argv[2:])
with open(path, "r+b", buffering=0) as disk:
    for run in range(size // 4):
        if run % 10 >= tenths:
            os.pwrite(disk.fileno(), bytes(4 << 20), run << 22)
    os.fsync(disk.fileno())
"""
# At 100 Mbit/s the emulated CPU is already the limit, since it also encrypts and runs the guest.
SLOW_LINKS = ("50mbit", "200mbit")
# The peak of each of our processes that is alive, every ten seconds. More often would slow it.
PEAKS = """
set +e
while :; do
    for pid in $(pgrep --full 'vm-iopolicy ([w]orker|[p]eer)'); do
        grep -s VmHWM /proc/$pid/status
    done
    sleep 10
done >/run/peaks 2>&1 </dev/null &
echo $!
"""


EVENTS = """
import libvirt
libvirt.virEventRegisterDefaultImpl()
words = {libvirt.VIR_DOMAIN_EVENT_SUSPENDED: "suspended"}
words[libvirt.VIR_DOMAIN_EVENT_RESUMED] = "resumed"
connection = libvirt.openReadOnly("qemu:///system")
connection.domainEventRegister(lambda *event: print(words.get(event[2]), flush=True), None)
print("ready", flush=True)
while True:
    libvirt.virEventRunDefaultImpl()
"""


def bench(lab, hosts):
    # So that no run pays for loading modules, or for the emulator's first translation.
    _run(hosts, "warming up virsh", 32, _with_virsh, "lv")
    _run(hosts, "warming up vm-iopolicy", 32, _with_ours)
    for rate in SLOW_LINKS:
        with _slow_link(hosts[0], rate):
            for tenths in (3, 10):
                _beside_virsh(hosts, f"at {rate}/s, {tenths}0% used", tenths, _with_ours)

    def in_the_clear(writer):
        return _with_ours(writer, "--no-encryption")

    ours = _beside_virsh(hosts, "on the fast link, full, not encrypted", 10, in_the_clear)
    small = _run(hosts, "vm-iopolicy, not encrypted", SIZE // 10, in_the_clear)
    print(f"memory at ten times the disk: {ours['peak'] / small['peak']:.2f}")
    fixed = ours["seconds"] - ours["steps"]["copy"] - ours["steps"]["handover"]
    print(f"fixed cost, which is all but the copy and the handover: {fixed:.1f} s")


def _beside_virsh(hosts, label, tenths, migrate):
    peer = _run(hosts, f"virsh {label}", SIZE, _with_virsh, "lv", tenths)
    ours = _run(hosts, f"vm-iopolicy {label}", SIZE, migrate, "two-tier", tenths)
    for figure in ("seconds", "downtime", "bytes"):
        print(f"{figure} beside virsh: {ours[figure] / peer[figure]:.2f}")
    return ours


@contextmanager
def _slow_link(host, rate):
    """Make the link the bottleneck, as it is between real hosts."""
    shape = ["tc", "qdisc", "add", "dev", "eth1", "root", "tbf", "rate", rate]
    host.run([*shape, "burst", "1m", "latency", "100ms"])
    try:
        yield
    finally:
        host.run(["tc", "qdisc", "del", "dev", "eth1", "root"])


def _run(hosts, label, size, migrate, kind="two-tier", tenths=10):
    """The guest writes to a small disk. It also has one of `size` MiB, with `tenths` of it used."""
    migration.on_each(hosts, lambda host: (migration.scrub(host), host.reset()))
    data = guest_storage.create(kind, hosts, "mover", "vdz", size)
    hosts[0].run(["python3", "-Ic", ZERO, data.source, size, tenths])
    checksum = hosts[0].run(["cksum", data.source]).stdout
    writer = WritingGuest(hosts, kinds=[kind], size=JOURNAL, others=[data]).start()
    if kind == "lv":
        hosts[1].disk(size=JOURNAL, name="mover-vda")
        hosts[1].disk(size=size, name="mover-vdz")
    before, peaks = _bytes(hosts), []
    with _sampling(hosts, peaks), _events(hosts[0]) as here, _events(hosts[1]) as there:
        idle_before, began = _idle_seconds(hosts), time.monotonic()
        found = migrate(writer)
        found["seconds"] = time.monotonic() - began
        idle = min(b - a for a, b in zip(idle_before, _idle_seconds(hosts), strict=True))
    found["downtime"] = there["resumed"] - here["suspended"]
    found |= {"bytes": _bytes(hosts) - before, "peak": max(peaks, default=0)}
    assert writer.host.run(["cksum", data.source]).stdout == checksum
    longest = writer.check().devices["vda"].longest_ms
    print(
        f"{label}, {size} MiB: {found['seconds']:.1f} s, {found['bytes'] >> 20} MiB on the wire, "
        f"{found['downtime']:.2f} s of downtime, the slowest write {longest / 1000:.2f} s, "
        f"the busier host {idle / found['seconds']:.0%} idle"
    )
    if "steps" in found:
        print(f"  peak memory {found['peak'] / 1024:.1f} MiB; seconds a step: {found['steps']}")
    return found


def _with_ours(writer, *flags):
    return writer.migrate(*flags)


def _with_virsh(writer):
    guest = writer.guest
    guest.migrate(writer.other, "--copy-storage-all", "--persistent", "--undefinesource")
    return {}


def _idle_seconds(hosts):
    return [float(host.read("/proc/uptime").split()[1]) for host in hosts]


def _bytes(hosts):
    return sum(int(host.read("/sys/class/net/eth1/statistics/tx_bytes")) for host in hosts)


@contextmanager
def _events(host):
    """Return the time of libvirt's last event of each kind, by the lab machine's clock."""
    seen, command = {}, host.ssh_command(["python3", "-c", EVENTS])
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as child:
        child.stdout.readline()

        def listen():
            for line in child.stdout:
                seen[line.decode().strip()] = time.monotonic()

        listener = threading.Thread(target=listen)
        listener.start()
        try:
            yield seen
        finally:
            host.run(["pkill", "--full", "[v]irEventRegisterDefaultImpl"], check=False)
            child.kill()
            listener.join()


@contextmanager
def _sampling(hosts, peaks):
    samplers = [host.run(PEAKS).stdout.strip() for host in hosts]
    try:
        yield
    finally:
        for host, pid in zip(hosts, samplers, strict=True):
            peaks += map(int, re.findall(r"\d+", host.run(f"kill {pid}; cat /run/peaks").stdout))
