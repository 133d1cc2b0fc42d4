"""A benchmark on a Xen host: the scripts' time, how long a thread is unmanaged, and backings."""

import statistics

from tests.lab.observe import HOST_WITH_MODEL, cli, configure
from tests.lab.xen_config import XenDisk
from tests.lab.xen_host import XenHost
from tests.lab.xen_observe import wait_for

ROUNDS = 5
HOOK = "/etc/xen/scripts/vif-post.d/vm-iopolicy.hook"
POLICY = """
profile: database
disks: {'*': {backing: auto, limit: {iops: 50}}}
network: {'*': {egress: 10Mbit/s, ingress: 10Mbit/s}}
"""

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
cd /sys/kernel/tracing
echo 1 >events/task/task_rename/enable
echo 1 >events/cgroup/cgroup_attach_task/enable
: >trace
"""


def bench(xen: XenHost) -> None:
    for part in (scripts, unmanaged_time, backings):
        xen.reset()
        part(xen)


def scripts(xen: XenHost) -> None:
    xen.run("mkdir -p /run/timed")
    for name in ("block", "block-iopolicy", "vif-bridge"):
        xen.write(f"/run/timed/{name}", TIMER, 0o755)
    configure(xen, managed=POLICY, settings=HOST_WITH_MODEL)

    def times(name: str, made: XenDisk, script: str | None) -> dict[str, float]:
        spec = f"script=/run/timed/{script or 'block'},phy:{{path}},{{vdev}},w"
        disk = XenDisk(made.vdev, made.path, spec)
        guest = xen.guest(name, disks=[disk], nics=["script=/run/timed/vif-bridge"])
        xen.run(["chmod", "+x" if script else "-x", HOOK])
        taken: dict[str, list[float]] = {"vbd": [], "vif": []}
        for _ in range(ROUNDS):
            # The pause lets the service finish with the last one.
            xen.run(f"sleep 2; : >/run/timed/log; xl create -p {guest.config_path}")
            guest.destroy()
            for kind, began, ended in map(str.split, xen.read("/run/timed/log").splitlines()):
                taken[kind].append(float(ended) - float(began))
        return {kind: statistics.median(each) for kind, each in taken.items()}

    try:
        for backing in ("lv", "file"):
            disk = xen.disk(backing=backing)
            stock = times("plain", disk, None)
            print(f"stock scripts, {backing}: block {stock['vbd']:.2f} s, vif {stock['vif']:.2f} s")
            for label, name, script in (
                ("no policy, block-iopolicy", "plain", "block-iopolicy"),
                ("a policy, the vif hook alone", "managed", "block"),
                ("a policy, block-iopolicy", "managed", "block-iopolicy"),
            ):
                ours = times(name, disk, script)
                added = {kind: 100 * (ours[kind] / stock[kind] - 1) for kind in ours}
                both = 100 * (sum(ours.values()) / sum(stock.values()) - 1)
                shown = f"block {added['vbd']:+.0f}%, vif {added['vif']:+.0f}%, both {both:+.0f}%"
                print(f"  {label}: {shown}", flush=True)
    finally:
        xen.run(["chmod", "+x", HOOK])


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
    trace = xen.run(f"grep ={guest.domid()}.xvda2- /sys/kernel/tracing/trace").stdout
    xen.run("echo 0 >/sys/kernel/tracing/events/enable")
    for line in trace.splitlines():
        head, _, event = line.partition(": ")
        when, pid = float(head.split()[-1]), event.partition(" pid=")[2].split()[0]
        if event.startswith("task_rename"):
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
    cli(xen, "calibrate", "lab", "--seconds", "4")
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
