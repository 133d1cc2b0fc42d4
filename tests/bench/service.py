"""Measures how soon the service acts on an edit, and what it uses when it is idle.

libvirt's test driver stands in for the daemon, inside the service's own process.
"""

import socket
import subprocess
import time
from pathlib import Path

from tests.bench.installation import MANAGED, POLICY

DOMAINS = 20
EDITS = 5
IDLE_SECONDS = 120

STAND_IN = """
import libvirt

def open_with_domains(_uri, real=libvirt.open):
    handle = real("test:///default")
    for xml in {definitions!r}:
        handle.defineXML(xml)
    return handle

libvirt.open = open_with_domains
"""
DOMAIN = """
<domain type='test'>
  <name>guest-{0:04}</name><memory unit='GiB'>1</memory><os><type>hvm</type></os>
  <devices>
    <disk type='file'><source file='{1}'/><target dev='vdb' bus='virtio'/></disk>
  </devices>
</domain>
"""


def measure(installed):
    """Return the median seconds from an edit to its log entry, RSS in MiB, and CPU percent."""
    definitions = [DOMAIN.format(500 + n, installed.image) for n in range(DOMAINS)]
    launcher = Path(installed.program[2])
    lines = launcher.read_text().split("#!", 1)
    launcher.write_text(lines[0] + STAND_IN.format(definitions=definitions) + "#!" + lines[1])
    run = installed.folder / "root/run"
    for folder in ("libvirt", "systemd/journal"):
        (run / folder).mkdir(parents=True)
    (run / "libvirt/libvirt-sock").touch()

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as journal:
        journal.bind(str(run / "systemd/journal/socket"))
        journal.settimeout(60)

        def changes_until_loaded():
            changes = 0
            while b"policy loaded" not in (entry := journal.recv(1 << 16)):
                changes += b"iotune" in entry
            return changes

        service = subprocess.Popen([*installed.program, "service"])
        try:
            changes_until_loaded()
            delays = []
            for edit in range(EDITS):
                time.sleep(1)
                text = POLICY.format(profile="database", tenant=0, weight=100, iops=100 + edit)
                began = time.perf_counter()
                (installed.folder / f"etc/domains.d/{MANAGED}.yaml").write_text(text)
                if not changes_until_loaded():
                    raise SystemExit("the service did not act on an edit")
                delays.append(time.perf_counter() - began)
            time.sleep(2)
            before = _cpu_seconds(service.pid)
            time.sleep(IDLE_SECONDS)
            busy = _cpu_seconds(service.pid) - before
            status = Path(f"/proc/{service.pid}/status").read_text()
        finally:
            service.terminate()
            service.wait()
    resident = int(status.split("VmRSS:")[1].split()[0]) / 1024
    return sorted(delays)[EDITS // 2], resident, 100 * busy / IDLE_SECONDS


def _cpu_seconds(pid):
    """Return the CPU time of a process, including its ended threads, from its CPU clock."""
    return time.clock_gettime(~pid << 3 | 2)
