"""A saturated disk with known costs, part of whose time goes to guests."""

from vm_iopolicy.calibration import fit, online_fit
from vm_iopolicy.calibration.counters import Counters

KIB, MIB = 1 << 10, 1 << 20
SECONDS = 10
WORKLOADS = (4 * KIB, 4 * KIB, MIB)
# The seconds that a request and a byte cost.
DISKS = {
    "requests": {"read": (1 / 8000, 0), "write": (1 / 3000, 0)},
    "bandwidth": {"read": (0, 1 / 400e6), "write": (0, 1 / 150e6)},
    "both": {"read": (1 / 20000, 1 / 500e6), "write": (1 / 6000, 1 / 200e6)},
}
# Each kind of request has an equal part of the guests' time.
MIXES = {
    "small reads": [("read", 4 * KIB)],
    "small writes": [("write", 4 * KIB)],
    "large reads": [("read", MIB)],
    "large writes": [("write", MIB)],
    "database": [("read", 8 * KIB), ("write", 16 * KIB)],
    "copy": [("read", 128 * KIB), ("write", 128 * KIB)],
    "everything": [(way, size) for way in ("read", "write") for size in (4 * KIB, 64 * KIB, MIB)],
}


def rate(disk, way, size):
    request, byte = DISKS[disk][way]
    return 1 / (request + byte * size)


def run(disk, way, size, mix, part):
    loads = [(way, size, 1 - part), *((*kind, part / len(MIXES[mix])) for kind in MIXES[mix])]
    done = {"read": [0, 0], "write": [0, 0]}
    for its_way, its_size, time in loads:
        requests = SECONDS * time * rate(disk, its_way, its_size)
        done[its_way][0] += requests
        done[its_way][1] += requests * its_size
    return Counters(SECONDS, *done["read"], *done["write"], 64 * SECONDS)


def error(disk, other_io):
    """Return the fit's worst error. `other_io` has a mix and its fraction of each run."""
    other_io, ways = iter(other_io), ("read", "write")
    runs = [
        online_fit.Runs(*(run(disk, way, n, *next(other_io)) for n in WORKLOADS)) for way in ways
    ]
    model = fit.model(*online_fit.separate("sda", *runs))
    return max(
        abs(_allowed(model, way[0], pattern, size) / rate(disk, way, size) - 1)
        for way in ways
        for pattern, size in zip(("rand", "seq", "seq"), WORKLOADS, strict=True)
    )


def _allowed(model, way, pattern, size):
    """Return what iocost lets through, without the margin that the fit leaves."""
    page = fit.PAGE / model[f"{way}bps"]
    charge = max(1 / model[f"{way}{pattern}iops"] - page, 0) + size // fit.PAGE * page
    return 1 / charge / fit.SHARE_OF_CAPACITY
