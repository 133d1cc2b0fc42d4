"""Runs fio jobs that compete for a host's modelled disks, and measures what each job gets.

The jobs are fio, which costs far less emulated CPU than nested guests. Each has a unit in a
group's slice that outlasts its workloads, as a guest does, and a logical volume of its own that
covers a third of the disk.
"""

import json
import shlex
import time
from dataclasses import dataclass

GROUPS = ("heavy", "medium", "light")
WEIGHTS = (400, 200, 100)
FIO = [
    *("fio", "--thread", "--direct=1", "--randrepeat=0", "--norandommap", "--time_based"),
    "--disk_util=0",
]
WORKLOADS = {
    "random": ["--rw=randread", "--bs=4k"],
    "mixed": ["--rw=randrw", "--bs=4k"],
    "stream": ["--rw=read", "--bs=1m"],
}
STORMS = {
    "discard": ["--rw=randtrim", "--bs=1m"],
    "flush": ["--rw=randwrite", "--bs=4k", "--fdatasync=1"],
}
# The extents that a volume group has left, as on a host whose disks are nearly all given away.
FREE_EXTENTS = 256
PIDS = "/run/loads.pid"
# udev reads a volume whenever a writer has closed it, and that would count as the job's I/O.
NO_WATCH = 'ENV{{DM_VG_NAME}}=="{disk}", OPTIONS:="nowatch"\n'


@dataclass(frozen=True)
class Counts:
    """The kernel's counters at one moment. Volumes are named by disk and group."""

    at: float
    idle: float
    sectors: dict[tuple[str, str], int]


@dataclass(frozen=True)
class Interval:
    start: Counts
    end: Counts

    @property
    def idle(self):
        """The percentage of the time in which an emulated CPU had nothing to do."""
        return 100 * (self.end.idle - self.start.idle) / (self.end.at - self.start.at)

    def speeds(self, disk):
        """Return each group's speed, in blocks of 4 KiB a second."""
        moved = (self.end.sectors[disk, g] - self.start.sectors[disk, g] for g in GROUPS)
        return [each / 8 / (self.end.at - self.start.at) for each in moved]

    def total(self, disk):
        return sum(self.speeds(disk))

    def error(self, disk, weights=WEIGHTS):
        """The largest difference between a share and the ideal one, in percentage points."""
        total = self.total(disk) or 1
        pairs = zip(self.speeds(disk), weights, strict=True)
        return 100 * max(abs(speed / total - weight / sum(weights)) for speed, weight in pairs)


class Loads:
    def __init__(self, host):
        self.host = host
        self.disks = list(host.hardware.modelled)
        for disk in self.disks:
            if host.run(["test", "-d", f"/dev/{disk}"], check=False).returncode:
                self._make_volumes(disk)
        for group in GROUPS:
            unit = [f"--unit=load-{group}", f"--slice=machine-{group}.slice"]
            host.run(["systemd-run", *unit, "--property=IOAccounting=yes", "sleep", "infinity"])
        listing = host.run("dmsetup info --columns --noheadings -o name,blkdevname").stdout
        pairs = (line.split(":") for line in listing.split())
        self._volumes = {device: tuple(name.split("-")) for name, device in pairs}

    def start(self, **jobs):
        """Each job is a group's name, with the arguments of `command`."""
        script = "\n".join(
            f"({_in_unit(group, self.command(group, *arguments))}) >/dev/null 2>&1 &\n"
            f"echo $! >>{PIDS}"
            for group, arguments in jobs.items()
        )
        self.host.run(script)
        self.wait_for_progress(*jobs)

    def command(self, group, workload, depth, uncounted=0):
        """The first `uncounted` seconds are left out of the job's latencies."""
        return [
            *FIO,
            *("--output-format=json", f"--output=/run/load-{group}.json", "--ioengine=libaio"),
            *("--runtime=1h", f"--ramp_time={uncounted}", "--lat_percentiles=1"),
            *(f"--iodepth={depth}", *WORKLOADS[workload], *self._targets(group)),
        ]

    def storm(self, seconds):
        """Send discards and flushes from the lightest job. iocost does not charge for them."""
        command = [*FIO, "--ioengine=psync", "--numjobs=4", f"--runtime={seconds}"]
        for options in STORMS.values():
            command += self._targets("light", *options)
        self.host.run(_in_unit("light", command))

    def stop(self):
        self.host.run(f"""
            touch {PIDS}; pids=$(cat {PIDS}); rm {PIDS}
            for pid in $pids; do kill $pid; done
            for pid in $pids; do while [ -e /proc/$pid ]; do sleep 0.2; done; done
        """)

    def come_and_go(self, group, spells, busy, idle):
        """Lets a running job rest and work in turn. The times are in seconds."""
        file = f"/sys/fs/cgroup/machine.slice/machine-{group}.slice/cgroup.freeze"
        self.host.run(spells * f"echo 1 >{file}; sleep {idle}; echo 0 >{file}; sleep {busy}\n")

    def p99(self, group):
        """The 99th percentile of a stopped job's reads on each disk, in milliseconds."""
        report = self.host.read(f"/run/load-{group}.json")
        jobs = json.loads(report[report.index("{") :])["jobs"]
        percentiles = {job["jobname"]: job["read"]["lat_ns"]["percentile"] for job in jobs}
        return {disk: each["99.000000"] / 1e6 for disk, each in percentiles.items()}

    def slow_down(self, factor):
        for disk in self.disks:
            draft = self.host.directory / "slowdown"
            draft.write_text(str(factor))
            draft.rename(self.host.directory / f"{disk}.slowdown")

    def counts(self):
        files = "/proc/uptime /proc/diskstats /proc/stat"
        uptime, *lines = self.host.run(f"exec cat {files}").stdout.splitlines()
        # A task that iocost holds back counts as waiting for I/O, and the CPU is then idle too.
        idle, waiting = next(line for line in lines if line.startswith("cpu ")).split()[4:6]
        rows = (line.split() for line in lines)
        sectors = {
            self._volumes[row[2]]: int(row[5]) + int(row[9])
            for row in rows
            if len(row) > 9 and row[2] in self._volumes
        }
        idle_seconds = (int(idle) + int(waiting)) / 100 / self.host.hardware.cpus
        return Counts(float(uptime.split()[0]), idle_seconds, sectors)

    def measure(self, seconds, settle=0):
        time.sleep(settle)
        start = self.counts()
        time.sleep(seconds)
        return Interval(start, self.counts())

    def wait_for_progress(self, *groups):
        start = self.counts()

        def all_work():
            interval = Interval(start, self.counts())
            speeds = [interval.speeds(disk) for disk in self.disks]
            return all(any(each[GROUPS.index(group)] for each in speeds) for group in groups)

        self.host.wait_until(all_work, "the jobs to begin")

    def _targets(self, group, *options):
        each = ([f"--name={d}", f"--filename=/dev/{d}/{group}", *options] for d in self.disks)
        return [word for words in each for word in words]

    def _make_volumes(self, disk):
        self.host.write(f"/run/udev/rules.d/99-{disk}.rules", NO_WATCH.format(disk=disk))
        self.host.run(f"""
            udevadm control --reload
            vgcreate --autobackup=n {disk} {path_of(disk)}
            third=$((($(vgs --noheadings -o vg_extent_count {disk}) - {FREE_EXTENTS}) / 3))
            for name in {" ".join(GROUPS)}; do
                lvcreate --yes --zero=n --wipesignatures=n --autobackup=n -l $third -n $name {disk}
            done
        """)


def _in_unit(group, command):
    """A shell command that moves its shell into the group's unit, and becomes `command`."""
    unit = f"/sys/fs/cgroup/machine.slice/machine-{group}.slice/load-{group}.service"
    return f"echo 0 >{unit}/cgroup.procs; exec {shlex.join(command)}"


def path_of(disk):
    return f"/dev/disk/by-id/virtio-{disk}"
