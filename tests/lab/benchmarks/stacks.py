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
BANDWIDTH = 12 * 10**6  # Of the disk beneath the page cache.
LARGEST_REQUEST = "/sys/block/vdb/queue/max_sectors_kb"


def luks(rig):
    return _writing(rig, "luks", requests_each=1)


def bitmap(rig):
    return _writing(rig, "raid1", requests_each=2)


def thin(rig):
    return _writing(rig, "thin", requests_each=1)


@contextmanager
def cached(rig):
    """The guests write to files through the host's page cache, which is smaller than the files."""
    (host,) = rig.hosts
    rig.use("local")
    rig.in_use = None
    rig.device.speed_up()
    rig.device.run(f"filesystem; for n in 1 2 3; do fill {EXPORT}/guest$n; done")
    for guest, number in zip(rig.guests, NUMBERS, strict=True):
        guest.detach_disk(guest.disks[0], "--config")
        guest.attach_disk(Disk("vda", f"{EXPORT}/guest{number}", "cache='writeback'"), "--config")
    host.run("sysctl vm.dirty_background_bytes=4194304 vm.dirty_bytes=16777216")
    host.throttle(bps=BANDWIDTH)
    try:
        with _working(rig, "write", _model(10**5, BANDWIDTH)) as model:
            # The kernel learns only slowly how fast each guest's pages are written.
            time.sleep(20)
            yield model
    finally:
        host.run("sysctl vm.dirty_background_ratio=10 vm.dirty_ratio=20")


@contextmanager
def split(rig):
    """The kernel splits each request of 1 MiB into eight."""
    (host,) = rig.hosts
    rig.use("local")
    before = host.read(LARGEST_REQUEST)
    host.write(LARGEST_REQUEST, "128")
    try:
        with _working(rig, "read", _slowed(rig, requests_each=2)) as model:
            yield model
    finally:
        host.write(LARGEST_REQUEST, before)


STACKS = {each.__name__: each for each in (luks, bitmap, thin, cached, split)}


def _writing(rig, kind, requests_each):
    rig.use(kind)
    return _working(rig, "randwrite", _slowed(rig, requests_each))


def _slowed(rig, requests_each):
    rig.device.slow_down(requests_each)
    return _model(IOPS * requests_each, 10**9)


def _model(iops, bps):
    """Return the model that calibration would find for the disk."""
    counts = dict.fromkeys(("rseqiops", "rrandiops", "wseqiops", "wrandiops"), round(0.96 * iops))
    return counts | dict.fromkeys(("rbps", "wbps"), round(0.96 * bps))


@contextmanager
def _working(rig, workload, model):
    """Keep all guests busy, and yield the disk's model."""
    rig.work(*[workload] * 3)
    try:
        yield model
    finally:
        rig.device.speed_up()
        rig.unmanage()


def host_settings(controller, model):
    return json.dumps({"disks": {"/dev/vdb": {"controller": controller, "model": model}}})


def measure(rig, controller, model, unmanaged):
    rig.manage(settings=host_settings(controller, model))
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
        with STACKS[name](rig) as model:
            unmanaged = rig.rates(12, settle=4)
            print(f"  unmanaged: {unmanaged}", flush=True)
            for controller in controllers:
                for figure, value in measure(rig, controller, model, unmanaged).items():
                    figures["shares", name, controller, figure].append(value)
    summarise(figures, debs.BUILD / f"stacks-{time.strftime('%Y%m%d-%H%M%S')}.txt")
