"""Measures the copier beside `dd | ssh dd`: python3 -m tests.bench.copier [FOLDER].

Both copy one file of random bytes to another in FOLDER, through OpenSSH with the same cipher, and
end with a flush. ssh starts its own sshd through a pipe, so no port is opened.
"""

import getpass
import os
import re
import resource
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tests.fakes.ssh import LIB, SERVER
from vm_iopolicy.host import kernel_files
from vm_iopolicy.migration import channel, locks, transport
from vm_iopolicy.migration.copier import session
from vm_iopolicy.migration.copier.copier import Copier
from vm_iopolicy.migration.copier.disks import Disk
from vm_iopolicy.migration.copier.stream import Bandwidth
from vm_iopolicy.util.units import MIB

RUNS, SIZE, TARGET = 3, 4000 * MIB, 0.8
CIPHER = "aes128-gcm@openssh.com"
RECEIVER_PEAKS = {}  # MiB, for each size of the copy.


def set_up_ssh(folder):
    key = folder / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    (folder / "known").write_text(f"here {Path(f'{key}.pub').read_text()}")
    settings = [f"HostKey={key}", f"AuthorizedKeysFile={key}.pub", "StrictModes=no", "UsePAM=yes"]
    sshd = shlex.join(["/usr/sbin/sshd", "-i", "-f", "/dev/null", *(f"-o{s}" for s in settings)])
    ssh = ["ssh", "-F", "none", "-c", CIPHER, "-i", str(key), "-l", getpass.getuser()]
    ssh += [f"-oProxyCommand={sshd}", f"-oUserKnownHostsFile={folder}/known", "-oBatchMode=yes"]
    (folder / "ssh").write_text(f'#!/bin/sh\nexec {shlex.join(ssh)} "$@"\n')
    (folder / "ssh").chmod(0o755)
    transport.SSH = str(folder / "ssh")
    server = ["env", f"PYTHONPATH={LIB}", sys.executable, "-c", SERVER, str(folder)]
    channel.COMMAND = (shlex.join(server),)
    kernel_files.path = lambda name: f"{folder}{name}" if name.startswith("/run/") else name


def with_copier(original, copy, size):
    route = channel.Route("here", "db", locks.claim("db"), None)
    sources, targets = ([Disk(str(path), size)] for path in (original, copy))
    with session.open_pools(session.log_in(route), sources, targets, Bandwidth(None)) as pools:
        copier = Copier(sources, *pools, lambda: 0, lambda *_: 0)
        copier.copy([0], is_resumed=False)
        copier.finish()
        RECEIVER_PEAKS[size] = max(receiver_peaks_mib(copy.parent))


def receiver_peaks_mib(folder):
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "cmdline").read_text().endswith(f"\0{folder}\0--channel\0"):
                yield int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1]) / 1024


def with_dd(original, copy, size):
    reading = ["dd", f"if={original}", "bs=1M", "iflag=direct", f"count={size // MIB}"]
    writing = ["dd", f"of={copy}", "bs=1M", "iflag=fullblock", "oflag=direct", "conv=notrunc,fsync"]
    with subprocess.Popen([*reading, "status=none"], stdout=subprocess.PIPE) as reader:
        remote = shlex.join([*writing, "status=none"])
        subprocess.run([transport.SSH, "here", remote], stdin=reader.stdout, check=True)


def speed(method, folder, size):
    """Return MB/s."""
    copy = folder / "copy"
    with copy.open("wb") as file:
        file.truncate(size)
    os.sync()
    began = time.monotonic()
    method(folder / "original", copy, size)
    return size / (time.monotonic() - began) / 1e6


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(parent):
    with tempfile.TemporaryDirectory(dir=parent) as name:
        folder = Path(name).resolve()
        set_up_ssh(folder)
        noise = os.urandom(MIB)
        with (folder / "original").open("wb") as file:
            for _ in range(SIZE // MIB):
                file.write(noise)
        speed(with_copier, folder, SIZE // 10)
        small = peak_mib()
        runs = [[speed(each, folder, SIZE) for each in (with_dd, with_copier)] for _ in range(RUNS)]
    for dd, copier in runs:
        print(f"dd {dd:.0f} MB/s, the copier {copier:.0f} MB/s: {copier / dd:.2f}")
    ratio = statistics.median(copier / dd for dd, copier in runs)
    print(f"median {ratio:.2f}, target {TARGET}")
    print(f"the sender's peak RSS: {small:.1f} MiB, and {peak_mib():.1f} MiB at ten times the size")
    small, large = RECEIVER_PEAKS[SIZE // 10], RECEIVER_PEAKS[SIZE]
    print(f"a receiver's peak RSS: {small:.1f} MiB, and {large:.1f} MiB at ten times the size")
    return 0 if ratio >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1] if sys.argv[1:] else "build"))
