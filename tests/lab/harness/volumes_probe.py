"""Measures the requests of guests or host jobs on LVs, from the host kernel's counters."""

import ast
from typing import NamedTuple

from tests.lab.harness.observe import cli

SCRIPT = """
import os, sys, time

seconds, *paths = sys.argv[1:]
stats = [f"/sys/class/block/{os.path.basename(os.path.realpath(p))}/stat" for p in paths]
series, began = [], time.monotonic()
for second in range(int(seconds) + 1):
    time.sleep(max(0, began + second - time.monotonic()))
    counts = [sum(map(int, open(each).read().split()[0:5:4])) for each in stats]
    idle = sum(map(int, open("/proc/stat").read().split()[4:6])) / os.cpu_count()
    series.append((time.monotonic(), idle, counts))
print(series)
"""
FIO = [
    *("fio", "--name=job", "--direct=1", "--rw=randrw", "--ioengine=libaio", "--thread"),
    *("--iodepth=16", "--iodepth_batch_complete_min=8", "--iodepth_batch_complete_max=16"),
    *("--iodepth_batch_submit=16", "--time_based", "--runtime=3600", "--gtod_reduce=1"),
]


class Rates(NamedTuple):
    iops: list[float]
    idle: float  # The percentage of the host's CPU.

    @property
    def total(self):
        return sum(self.iops)

    @property
    def shares(self):
        return [100 * each / (self.total or 1) for each in self.iops]

    def error(self, weights):
        """Return the largest difference between a share and its ideal, in percentage points."""
        ideal = (100 * weight / sum(weights) for weight in weights)
        return max(abs(share - due) for share, due in zip(self.shares, ideal, strict=True))

    def __str__(self):
        shares = " / ".join(f"{share:.1f}" for share in self.shares)
        return f"{shares} % of {self.total:.1f} IOPS, CPU {self.idle:.0f}% idle"


def path_of(guest, position=0):
    disk = guest.disks[position]
    return getattr(disk, "source", None) or disk.path


def series(host, users, seconds):
    """Take one sample a second. Each of the users is a guest, or the path of an LV."""
    paths = [each if isinstance(each, str) else path_of(each) for each in users]
    done = host.run(["python3", "-ISc", SCRIPT, seconds, *paths], timeout=seconds + 120)
    return ast.literal_eval(done.stdout)


def between(first, last):
    elapsed = last[0] - first[0]
    counts = zip(first[2], last[2], strict=True)
    return Rates([(new - old) / elapsed for old, new in counts], (last[1] - first[1]) / elapsed)


def rates(host, users, seconds, settle=0):
    found = series(host, users, settle + seconds)
    return between(found[settle], found[-1])


def calibrate(host):
    if not host.run("ls /var/lib/vm-iopolicy/models").stdout:
        cli(host, "calibrate", "lab", "--no-trial", "--seconds", "4", "--size", "256M")


class Job:
    """Mixed I/O on an LV of its own, which a user of the host starts with `vm-iopolicy run`."""

    def __init__(self, host, group, user):
        self.host, self.group, self.user = host, group, user
        disk = host.disk()
        self.path = getattr(disk, "source", None) or disk.path
        self.pid = None

    def start(self):
        command = ["vm-iopolicy", "run", "--group", self.group, "--user", self.user, "--", *FIO]
        script = 'chown "$1" "$2"; shift 2; cd /; "$@" >>/run/jobs 2>&1 </dev/null & echo $!'
        self.host.run(["udevadm", "settle"])
        words = ["sh", "-ec", script, "sh", self.user, self.path, *command]
        self.pid = self.host.run([*words, f"--filename={self.path}"]).stdout.strip()
        self.host.wait_until(lambda: rates(self.host, [self.path], 1).total, "the job", 120)

    def signal(self, name):
        self.host.run(["kill", f"-{name}", self.pid])

    def stop(self):
        if self.pid:
            self.host.run(["kill", "-KILL", self.pid], check=False)
            self.host.wait_until(f"! grep -qs fio /proc/{self.pid}/cmdline", "the job's end", 60)
        self.pid = None
