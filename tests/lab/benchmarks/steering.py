"""Shares, limits and minimums on steered datastores, each case beside the unmanaged host.

A case starts with idle, unmanaged guests and returns its figures. The tests assert on the same
cases. Errors of shares are in percentage points, and `kept` is a percentage of the unmanaged IOPS.
"""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.lab.harness.datastore_rig import STEP, WEIGHTS
from tests.lab.harness.datastores import BUCKET, KINDS, MODELLED
from tests.lab.harness.volumes_probe import Rates, between

SHARES = list(WEIGHTS.values())
BUSY = ("busy", "busy", "busy")
SETTLE = 30
WARM_UP = 4
# The seconds that the sampler needs to start on a busy host.
SAMPLER_START = 6
# A few times the latency of the idle NFS server.
LATENCIES = {BUCKET: "100ms", MODELLED: "300ms"}
NO_RESTART = "/run/systemd/system/vm-iopolicy.service.d/lab.conf"


def shares(rig):
    """`seconds` runs from dropping the files to the first 10 s within 3 points, at 90%."""
    (host,) = rig.hosts
    rig.work(*BUSY)
    time.sleep(WARM_UP)
    # Starting the sampler after the drop, or polling the journal until the policy is loaded, would
    # take the emulated CPU from the service while it is being timed.
    before = _unmanaged_seconds(rig) + SAMPLER_START
    with ThreadPoolExecutor() as pool:
        sampling = pool.submit(rig.series, host, before + 2 * SETTLE)
        time.sleep(before)
        dropped = float(host.read("/proc/uptime").split()[0])
        rig.manage(wait=False)
    earlier = [each for each in sampling.result() if each[0] < dropped]
    seen = sampling.result()[len(earlier) :]
    unmanaged = between(earlier[0], earlier[-1])
    pairs = zip(seen, seen[10 // STEP :], strict=False)
    windows = {first[0] - dropped: between(first, last) for first, last in pairs}
    good = [
        start
        for start, window in windows.items()
        if window.error(SHARES) <= 3 and window.total >= 0.9 * unmanaged.total
    ]
    found = between(next(each for each in seen if each[0] >= dropped + SETTLE), seen[-1])
    return _compare(found, unmanaged) | {
        "error": found.error(SHARES),
        "unmanaged_error": unmanaged.error(SHARES),
        "seconds": min(good, default=math.inf),
        "worst_10_s": max(each.error(SHARES) for at, each in windows.items() if at >= SETTLE),
    }


def lone(rig):
    rig.work("idle", "idle", "busy")
    # On the spindle, two samples of a minute often differ by more than the 2% that may be lost.
    return _between_unmanaged(rig, 60 if rig.device.name == BUCKET else 180)


def uncongested(rig):
    """A third guest with this workload would leave the emulated CPU no idle time."""
    rig.device.speed_up()
    rig.work("journal", "idle", "journal")
    return _between_unmanaged(rig, 60)


def light(rig):
    """The guest with the highest weight has one request in flight, and the others want more."""
    unmanaged = _unmanaged(rig, "journal", "busy", "busy")
    rig.manage()
    found = rig.rates(30, SETTLE)
    return _compare(found, unmanaged) | {
        "error": found._replace(iops=found.iops[1:]).error(SHARES[1:]),
        "light_iops": found.iops[0],
        "unmanaged_light_iops": unmanaged.iops[0],
    }


def minimum(rig):
    """The guest with the lowest weight is promised half of what the datastore delivers."""
    unmanaged = _unmanaged(rig, *BUSY)
    promised = round(unmanaged.total / 2)
    policy = f"io: {{weight: 100, minimum: {{iops: {promised}}}}}"
    rig.manage({"capacity": {"iops": round(unmanaged.total)}}, bronze=policy)
    found = rig.rates(30, SETTLE)
    return _compare(found, unmanaged) | {"of_minimum": 100 * found.iops[2] / promised}


def tenant(rig):
    """Two guests together are limited to a third of what the datastore delivers."""
    unmanaged = _unmanaged(rig, *BUSY)
    limit, members = round(unmanaged.total / 3), rig.guests[:2]
    files = {each.name: f"group: acme\nio: {{weight: {WEIGHTS[each.name]}}}" for each in members}
    rig.work("idle", "idle", "idle")
    rig.manage(group_acme=f"io: {{weight: 400, limit: {{iops: {limit}}}}}", **files)
    if not rig.is_xen:
        # A libvirt guest joins its group's cgroup only when it starts.
        _restart(rig, [guest for guest in members if "acme" not in guest.cgroup()])
    rig.work(*BUSY)
    found = rig.rates(30, SETTLE)
    return _compare(found, unmanaged) | {
        "limit_error": 100 * abs(sum(found.iops[:2]) / limit - 1),
        "error": found._replace(iops=found.iops[:2]).error(SHARES[:2]),
    }


def killed(rig):
    return _caps_after_signal(rig, "KILL")


def frozen(rig):
    return _caps_after_signal(rig, "STOP")


def cut_link(rig):
    """After a minute without the server, the guest that had the lowest cap is left alone."""
    (host,) = rig.hosts
    unmanaged = _unmanaged(rig, "idle", "idle", "busy")
    steer(rig)
    with host.link_cut(rig.server):
        time.sleep(60)
    for guest in rig.guests:
        guest.wait_for_progress()
    rig.work("idle", "idle", "busy")
    seconds = _seconds_until_uncapped(rig)
    return _compare(rig.rates(20), unmanaged) | {"seconds": seconds, "failed": rig.errors()}


def two_hosts(rig):
    """The guest of weight 200 migrates to the host of the guest of weight 100, and later back."""
    unmanaged = _unmanaged(rig, *BUSY)
    # Hosts divide a datastore fairly only if they all count the same latency as congestion.
    rig.manage({"latency": LATENCIES[rig.device.name]})
    found = rig.rates(30, settle=60)
    rig.guests[1].migrate(rig.hosts[1], "--persistent", "--undefinesource")
    migrated = rig.rates(30, settle=60)
    rig.unmanage()
    rig.guests[1].migrate(rig.hosts[0], "--persistent", "--undefinesource")
    print(f"  after the migration: {migrated}", flush=True)
    return _compare(found, unmanaged) | {
        "error": found.error(SHARES),
        "unmanaged_error": unmanaged.error(SHARES),
        "migrated_error": migrated.error(SHARES),
    }


def steer(rig):
    """Make all guests busy under their weights, and wait until some are capped."""
    rig.work(*BUSY)
    rig.manage()
    rig.hosts[0].wait_until(rig.caps, "a cap", 90)


@contextmanager
def service_not_restarted(host):
    """A restarted service would soon write new caps, which look like caps that were left."""
    host.write(NO_RESTART, "[Service]\nRestart=no\n")
    host.run(["systemctl", "daemon-reload"])
    try:
        yield
    finally:
        host.run(f"rm {NO_RESTART}; systemctl daemon-reload; systemctl restart vm-iopolicy")


def _caps_after_signal(rig, signal):
    (host,) = rig.hosts
    with service_not_restarted(host):
        steer(rig)
        host.run(["systemctl", "kill", f"--signal={signal}", "vm-iopolicy"])
        return {"seconds": _seconds_until_uncapped(rig), "failed": rig.errors()}


def _seconds_until_uncapped(rig):
    began = time.monotonic()
    while rig.caps():
        if time.monotonic() > began + 120:
            return math.inf
        time.sleep(2)
    return time.monotonic() - began


def _restart(rig, guests):
    for guest in guests:
        guest.destroy()
    rig.hosts[0].start_guests(guests)


def _unmanaged(rig, *workloads):
    rig.work(*workloads)
    return rig.rates(_unmanaged_seconds(rig), settle=WARM_UP)


def _unmanaged_seconds(rig):
    # A spinning disk is too uneven for a shorter sample.
    return 20 if rig.device.name == BUCKET else 30


def _between_unmanaged(rig, seconds):
    """Measure the unmanaged host before and after, and give their difference as `drift`.

    The unmanaged rate changes by more than the 2% that these cases may lose.
    """
    before = rig.rates(seconds // 2, settle=4)
    rig.manage()
    found, caps = rig.rates(seconds, settle=6), len(rig.caps())
    rig.remove_policies()
    after = rig.rates(seconds // 2, settle=6)
    iops = [(one + other) / 2 for one, other in zip(before.iops, after.iops, strict=True)]
    unmanaged = Rates(iops, min(before.idle, after.idle))
    drift = 100 * abs(after.total / before.total - 1)
    return _compare(found, unmanaged) | {"caps": caps, "drift": drift}


def _compare(found, unmanaged):
    print(f"  unmanaged: {unmanaged}\n  steered:   {found}", flush=True)
    return {
        "kept": 100 * found.total / unmanaged.total,
        "iops": found.total,
        "unmanaged_iops": unmanaged.total,
        "idle": min(found.idle, unmanaged.idle),
    }


CASES = {
    each.__name__: each
    for each in (shares, lone, uncongested, light, minimum, killed, frozen, cut_link, tenant)
}


def applies(case, kind):
    if case in (light, uncongested):
        # Their workload writes, which would move the guests' data off a base image.
        return KINDS[kind].workload != "randread"
    return KINDS[kind].is_remote or case is not cut_link
