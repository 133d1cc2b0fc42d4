"""Compares iocost with steering on the storage stacks that can mislead iocost.

Three guests share one device in each stack. Errors of shares are in percentage points, and `kept`
is a percentage of the unmanaged IOPS.
"""

import json
import time
from collections import defaultdict
from contextlib import contextmanager

from tests.lab.benchmarks.summary import summarise
from tests.lab.harness import debs
from tests.lab.harness.datastore_rig import WEIGHTS
from tests.lab.harness.datastores import EXPORT, IOPS, NUMBERS
from tests.lab.harness.domain import Disk

SHARES = list(WEIGHTS.values())
# The seconds that each controller gets before it is measured.
SETTLE = {"iocost": 6, "throttle": 20, "auto": 20}
LARGEST_REQUEST = "/sys/block/vdb/queue/max_sectors_kb"


def luks(rig):
    return _writing(rig, "luks", requests_each=1)


def bitmap(rig):
    return _writing(rig, "raid1", requests_each=2)


def thin(rig):
    return _writing(rig, "thin", requests_each=1)


def cached(rig):
    """The guests write to files through the host's page cache.

    The kernel applies the cache's limit only after about 50 s, and then stops all guests until the
    cache is written out, with any controller or none. So the figures do not rank the controllers.
    Debian 12's kernel has no such limit.
    """
    (host,) = rig.hosts
    rig.use("local")
    rig.in_use = None
    rig.device.speed_up()
    rig.device.run(f"filesystem; for n in 1 2 3; do fill {EXPORT}/guest$n; done")
    for guest, number in zip(rig.guests, NUMBERS, strict=True):
        guest.detach_disk(guest.disks[0], "--config")
        guest.attach_disk(Disk("vda", f"{EXPORT}/guest{number}", "cache='writeback'"), "--config")
    # A limit for the whole host would also stall the service's own writes.
    cache = f"/sys/class/bdi/{host.run(['mountpoint', '--fs-devno', EXPORT]).stdout.strip()}"
    host.write(f"{cache}/strict_limit", "1")
    host.write(f"{cache}/max_bytes", str(1 << 20))
    return _working(rig, "randwrite", requests_each=1)


@contextmanager
def split(rig):
    """The kernel splits each request of 1 MiB into eight."""
    (host,) = rig.hosts
    rig.use("local")
    before = host.read(LARGEST_REQUEST)
    host.write(LARGEST_REQUEST, "128")
    try:
        with _working(rig, "read", requests_each=2) as iops:
            yield iops
    finally:
        host.write(LARGEST_REQUEST, before)


STACKS = {each.__name__: each for each in (luks, bitmap, thin, cached, split)}


def _writing(rig, kind, requests_each):
    rig.use(kind)
    return _working(rig, "randwrite", requests_each)


@contextmanager
def _working(rig, workload, requests_each):
    """Keep all guests busy, and yield the IOPS of the disk."""
    rig.device.slow_down(requests_each)
    rig.work(*[workload] * 3)
    try:
        yield IOPS * requests_each
    finally:
        rig.device.speed_up()
        rig.unmanage()


def host_settings(controller, iops):
    """Return a host.yaml with the model that calibration would find for the disk."""
    counts = dict.fromkeys(("rseqiops", "rrandiops", "wseqiops", "wrandiops"), round(0.96 * iops))
    model = {"rbps": 10**9, "wbps": 10**9, **counts}
    return json.dumps({"disks": {"/dev/vdb": {"controller": controller, "model": model}}})


def measure(rig, controller, iops, unmanaged):
    rig.manage(settings=host_settings(controller, iops))
    found = rig.rates(20, SETTLE[controller])
    print(f"  {controller}: {found}", flush=True)
    return {
        "error": found.error(SHARES),
        "kept": 100 * found.total / unmanaged.total,
        "idle": min(found.idle, unmanaged.idle),
    }


def bench(rig, names, controllers, runs):
    figures = defaultdict(list)
    for name in [name for name in names for _ in range(runs)]:
        print(f"{name}:", flush=True)
        with STACKS[name](rig) as iops:
            unmanaged = rig.rates(12, settle=4)
            print(f"  unmanaged: {unmanaged}", flush=True)
            for controller in controllers:
                for figure, value in measure(rig, controller, iops, unmanaged).items():
                    figures["shares", name, controller, figure].append(value)
    summarise(figures, debs.BUILD / f"stacks-{time.strftime('%Y%m%d-%H%M%S')}.txt")
