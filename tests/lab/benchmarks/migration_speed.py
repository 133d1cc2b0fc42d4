"""Migration beside `virsh migrate --live --copy-storage-all`: time, bytes, downtime and memory."""

import re
import subprocess
import threading
import time
from contextlib import contextmanager

from tests.lab.harness import migration
from tests.lab.harness.migration import WritingGuest

SIZE = 1280  # MiB.
SLOW_LINK = "200mbit"
# The peak of each of our processes that is alive, every two seconds.
PEAKS = """
set +e
while :; do
    for pid in $(pgrep --full 'vm-iopolicy ([w]orker|[p]eer)'); do
        grep -s VmHWM /proc/$pid/status
    done
    sleep 2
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
    server = lab.storage_server(hosts)
    # So that no run pays for loading modules, or for the emulator's first translation.
    _run(hosts, "warming up", 32, _with_virsh, plain=True)
    small = _run(hosts, "vm-iopolicy", SIZE // 10, _with_ours)
    peer = _run(hosts, "virsh", SIZE, _with_virsh, plain=True)
    ours = _run(hosts, "vm-iopolicy", SIZE, _with_ours)
    migration.export_lun(server, hosts, SIZE + 64)
    via = _run(hosts, "vm-iopolicy --via", SIZE, lambda each: _with_ours(each, *migration.VIA))
    print(f"time beside virsh: {ours['seconds'] / peer['seconds']:.2f}")
    print(f"downtime beside virsh: {ours['downtime'] / peer['downtime']:.2f}")
    print(f"bytes beside virsh: {ours['bytes'] / peer['bytes']:.2f}")
    print(f"bytes beside --via: {ours['bytes'] / via['bytes']:.2f}")
    print(f"memory at ten times the disk: {ours['peak'] / small['peak']:.2f}")
    on_a_slow_link(hosts)


def on_a_slow_link(hosts):
    """Slow the link down, so that it is the bottleneck, as it is between real hosts."""
    shape = ["tc", "qdisc", "add", "dev", "eth1", "root", "tbf", "rate", SLOW_LINK]
    hosts[0].run([*shape, "burst", "1m", "latency", "100ms"])
    try:
        peer = _run(hosts, f"virsh at {SLOW_LINK}/s", SIZE, _with_virsh, plain=True)
        ours = _run(hosts, f"vm-iopolicy at {SLOW_LINK}/s", SIZE, _with_ours)
    finally:
        hosts[0].run(["tc", "qdisc", "del", "dev", "eth1", "root"])
    print(f"time beside virsh: {ours['seconds'] / peer['seconds']:.2f}")
    print(f"downtime beside virsh: {ours['downtime'] / peer['downtime']:.2f}")


def _run(hosts, label, size, migrate, plain=False):
    migration.on_each(hosts, lambda host: (migration.scrub(host), host.reset()))
    writer = WritingGuest(hosts, size=size, plain=plain).start()
    if plain:
        hosts[1].disk(size=size, name="mover-vda")
    before, peaks = _bytes(hosts), []
    with _sampling(hosts, peaks), _events(hosts[0]) as here, _events(hosts[1]) as there:
        began = time.monotonic()
        found = migrate(writer)
        found["seconds"] = time.monotonic() - began
    found["downtime"] = there["resumed"] - here["suspended"]
    found |= {"bytes": _bytes(hosts) - before, "peak": max(peaks, default=0)}
    longest = writer.check().devices["vda"].longest_ms
    print(
        f"{label}, {size} MiB: {found['seconds']:.1f} s, {found['bytes'] >> 20} MiB on the wire, "
        f"{found['downtime']:.2f} s of downtime, the slowest write {longest / 1000:.2f} s"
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


def _bytes(hosts):
    """Return the bytes that the two hosts have sent, plus those that the storage server sent."""
    script = "cd /sys/class/net; cat eth[12]/statistics/tx_bytes eth2/statistics/rx_bytes"
    return sum(int(count) for host in hosts for count in host.run(script).stdout.split())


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
