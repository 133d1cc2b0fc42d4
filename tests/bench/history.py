"""Measures the history of 200 guests: python3 -m tests.bench.history.

A year of readings goes through the real writer: one for each hour, and in the last week one for
each minute. The figures are random, and every guest is busy. The recording reads domains of
libvirt's test driver, so it leaves out the work of libvirtd and QEMU.
"""

import os
import random
import sys
import tempfile
import time

from tests.bench import steering
from tests.bench.__main__ import Case, report
from tests.bench.installation import PYTHON, Installation
from vm_iopolicy.history import database, recorder
from vm_iopolicy.history.database import DAY, HOUR, MINUTE, Figures
from vm_iopolicy.history.writer import Series, Writer
from vm_iopolicy.util.paths import Paths
from vm_iopolicy.util.units import MIB

ROUNDS = 11


def figures(chance, seconds):
    requests = seconds * chance.randint(1, 3000)
    kib, latency = requests * chance.randint(4, 64), chance.randint(200, 20_000)
    writes = requests // 3, kib, kib // 3, requests // 30
    return Figures(seconds, requests, *writes, latency, 2 * latency, chance.randint(0, seconds))


def fill(paths):
    chance, writer = random.Random(1), Writer(paths)
    datastore = Series(database.DATASTORE, "sda", "sda")
    names = (f"guest-{number:03}" for number in range(steering.GUESTS))
    every = [datastore, *(Series(database.GUEST, n, n, datastores=(datastore,)) for n in names)]
    now = int(time.time())
    week = (now - 7 * DAY) // HOUR * HOUR
    for start, end, step in ((week - 359 * DAY, week, HOUR), (week, now, MINUTE)):
        for at in range(start, end, step):
            writer.add(at, {series: [figures(chance, step)] for series in every}, [])
    writer.close()
    return os.path.getsize(database.path(paths)) / MIB


def query_in_python_starts(installed):
    bare = Case("python3 -c pass", [PYTHON, "-c", "pass"])
    query = Case("history", [*installed.program, "history", "guest-100", "--since=1d"])
    for _ in range(ROUNDS):
        bare.run()
        query.run()
    return query.median / bare.median


def recording_percent(root, paths):
    """Return the share of a CPU that one reading a minute takes, as it does for so many guests."""
    *_, storage = steering.imitate_guests(root)
    recording, minute, seconds = recorder.Recorder(paths), time.time(), []
    for _ in range(ROUNDS):
        storage.serve(MINUTE)
        minute += MINUTE
        time.time = lambda now=minute: now
        before = time.process_time()
        recording.step()
        seconds.append(time.process_time() - before)
    sql = "SELECT count(*) FROM minutes WHERE at > ?"
    (rows,) = database.open_for_writing(paths).execute(sql, [minute - 5 * MINUTE]).fetchone()
    if rows < 3 * steering.GUESTS:
        sys.exit("the guests were not recorded")
    return 100 * sorted(seconds)[ROUNDS // 2] / MINUTE


def main():
    with tempfile.TemporaryDirectory() as folder:
        installed = Installation(folder)
        paths = Paths(f"{folder}/etc", f"{folder}/state")
        met = [
            report("history: a year of 200 guests", fill(paths), 300, " MiB"),
            report("history: one guest's day", query_in_python_starts(installed), 20, "x"),
            report(
                "history: recording", recording_percent(installed.folder / "nfs", paths), 1, "%"
            ),
        ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
