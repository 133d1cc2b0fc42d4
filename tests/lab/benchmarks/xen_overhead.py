"""A benchmark on a Xen host: the scripts' time, how long a thread is unmanaged, and backings."""

import statistics

from tests.lab.harness.observe import HOST_WITH_MODEL, cli, configure
from tests.lab.harness.xen_config import XenDisk
from tests.lab.harness.xen_host import XenHost
from tests.lab.harness.xen_observe import wait_for

ROUNDS = 5
HOOK = "/etc/xen/scripts/vif-post.d/vm-iopolicy.hook"
POLICY = """
profile: database
disks: {'*': {backing: auto, limit: {iops: 50}}}
network: {'*': {egress: 10Mbit/s, ingress: 10Mbit/s}}
"""
# The guest, and its block script. None runs nothing of ours.
CASES = {
    "stock": ("plain", None),
    "no policy, block-iopolicy": ("plain", "block-iopolicy"),
    "a policy, block-iopolicy": ("managed", "block-iopolicy"),
}

# It has the name of the script that it times, and takes the time without starting a process.
TIMER = """#!/bin/bash
began=$EPOCHREALTIME
"/etc/xen/scripts/${0##*/}" "$@"
status=$?
case $1 in add | online) echo "$XENBUS_TYPE $began $EPOCHREALTIME" >>/run/timed/log ;; esac
exit $status
"""

# The kernel's own record of when a ring's thread is born, and when it is moved.
TRACE = """
mountpoint -q /sys/kernel/tracing || mount -t tracefs tracefs /sys/kernel/tracing
cd /sys/kernel/tracing
echo 'common_pid == 2' >events/task/task_newtask/filter
echo 1 >events/task/task_newtask/enable
echo 1 >events/cgroup/cgroup_attach_task/enable
: >trace
"""


def bench(xen: XenHost) -> None:
    for part in (unmanaged_time, backings, scripts):
        xen.reset()
        part(xen)


def scripts(xen: XenHost) -> None:
    xen.run("mkdir -p /run/timed")
    for name in ("block", "block-iopolicy", "vif-bridge"):
        xen.write(f"/run/timed/{name}", TIMER, 0o755)
    configure(xen, managed=POLICY, settings=HOST_WITH_MODEL)

    def time_once(name: str, script: str | None, made: XenDisk) -> tuple[float, ...]:
        """Time one run of the block script and one of the vif script."""
        spec = f"script=/run/timed/{script or 'block'},phy:{{path}},{{vdev}},w"
        disk = XenDisk(made.vdev, made.path, spec)
        guest = xen.guest(name, disks=[disk], nics=["script=/run/timed/vif-bridge"], define=False)
        xen.write("/run/timed/guest.cfg", guest.config)
        xen.run(["chmod", "+x" if script else "-x", HOOK])
        # The service works for every starting guest, so the stock scripts are timed without it.
        xen.run(["systemctl", "thaw" if script else "freeze", "vm-iopolicy"])
        xen.run("sleep 2; : >/run/timed/log; xl create -p /run/timed/guest.cfg")
        guest.destroy()
        lines = sorted(map(str.split, xen.read("/run/timed/log").splitlines()))
        return tuple(float(ended) - float(began) for _, began, ended in lines)

    try:
        for backing in ("lv", "file"):
            disk = xen.disk(backing=backing)
            # In turns, since the emulator's speed wanders.
            rounds = [[time_once(*case, disk) for case in CASES.values()] for _ in range(ROUNDS)]
            stock, *ours = (
                [statistics.median(each) for each in zip(*case, strict=True)]
                for case in zip(*rounds, strict=True)
            )
            print(f"stock scripts, {backing}: block {stock[0]:.2f} s, vif {stock[1]:.2f} s")
            for label, times in zip(list(CASES)[1:], ours, strict=True):
                block, vif = (100 * (new / old - 1) for new, old in zip(times, stock, strict=True))
                both = 100 * (sum(times) / sum(stock) - 1)
                print(f"  {label}: block {block:+.0f}%, vif {vif:+.0f}%, both {both:+.0f}%")
    finally:
        xen.run(f"chmod +x {HOOK}; systemctl thaw vm-iopolicy")


def unmanaged_time(xen: XenHost) -> None:
    guest = xen.guest("managed", "randread")
    configure(xen, managed=POLICY, settings=HOST_WITH_MODEL)
    bare = xen.run("bash -c 'TIMEFORMAT=%R; for n in 1 2 3; do time python3 -c pass; done'")
    print(f"python3 -c pass: {statistics.median(map(float, bare.stderr.split())):.2f} s")
    xen.run(TRACE)
    for event in (guest.start, *[guest.rebind] * ROUNDS):
        event()
        xen.run("sleep 4")
        wait_for(guest, weight=400)
    born, delays = {}, []
    trace = xen.run("grep -v '^#' /sys/kernel/tracing/trace").stdout
    xen.run("echo 0 >/sys/kernel/tracing/events/enable")
    for line in trace.splitlines():
        head, _, event = line.partition(": ")
        when, pid = float(head.split()[-1]), event.partition(" pid=")[2].split()[0]
        if event.startswith("task_newtask"):
            born[pid] = when
        elif pid in born:
            delays.append(when - born.pop(pid))
    first, *later = delays
    print(
        f"a new thread runs unmanaged: {first:.2f} s at a start that runs no script of ours, "
        f"{statistics.median(later):.2f} s after a rebind (at most {max(later):.2f} s)",
        flush=True,
    )


def backings(xen: XenHost) -> None:
    cli(xen, "calibrate", "lab", "--no-trial", "--seconds", "4")
    volume, image = xen.disk(), xen.disk(backing="file")
    workloads = ("randread", "randwrite")
    own = {}
    for workload in workloads:
        fio = f"fio --name=dom0 --filename={volume.path} --rw={workload} --direct=1 --iodepth=16"
        fields = xen.run(f"{fio} --ioengine=libaio --ramp_time=2 --runtime=10 --minimal").stdout
        own[workload] = sum(float(fields.split(";")[at]) for at in (7, 48))
    print("dom0 on the LV: " + ", ".join(f"{w} {iops:.0f} IOPS" for w, iops in own.items()))
    try:
        for label, disk, backing in (
            ("phy", volume, "phy"),
            ("loop", image, "loop"),
            ("tap", image, "tap"),
            ("the stock cached loop", image, None),
        ):
            policy = f"io: {{weight: 100}}\ndisks: {{xvda2: {{backing: {backing}}}}}"
            guest = xen.guest("subject", disks=[disk])
            configure(xen, subject=policy if backing else "{}")
            guest.start()
            shown = []
            for workload in workloads:
                guest.work(workload)
                iops = xen.measure([guest], 15, settle=3).iops
                shown.append(f"{workload} {100 * iops / own[workload]:.0f}%")
            guest.work("idle")
            dirty = int(xen.run("grep Dirty /proc/meminfo").stdout.split()[1]) / 1024
            print(f"  {label}: {', '.join(shown)}; {dirty:.0f} MiB unwritten in dom0", flush=True)
            with xen.unthrottled():
                guest.destroy()
    finally:
        xen.run("rm /var/lib/vm-iopolicy/models/*")
