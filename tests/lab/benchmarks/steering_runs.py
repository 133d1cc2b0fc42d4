"""Runs the cases of steering.py, and keeps every run's figures under the package's commit.

All cases take hours, so a later command makes only the runs that are still missing.
"""

import json
from collections import Counter, defaultdict
from itertools import product

from tests.lab.benchmarks import steering
from tests.lab.benchmarks.summary import summarise
from tests.lab.harness import debs
from tests.lab.release_suite import results_folder

RESULTS = debs.BUILD / "datastores"


def bench(rig, kinds, devices, cases, runs):
    name = results_folder(debs.commit_of(debs.under_test())).name
    release = rig.hosts[0].read("/etc/debian_version").split(".")[0]
    path = RESULTS / f"{name}-debian{release}.jsonl"
    RESULTS.mkdir(parents=True, exist_ok=True)
    path.touch()
    done = Counter(tuple(run["of"]) for run in _read(path))
    depth = f" at a depth of {rig.depth}" if rig.depth else ""
    for kind, device, case in product(kinds, devices, cases):
        key = (case.__name__, f"Xen {kind}" if rig.is_xen else kind, device + depth)
        for _ in range(runs - done[key] if steering.applies(case, kind) else 0):
            print("{}, {} on {}:".format(*key), flush=True)
            rig.use(kind, device)
            found = case(rig)
            print("  " + ", ".join(f"{name} {value:.1f}" for name, value in found.items()))
            with path.open("a") as file:
                file.write(json.dumps({"of": key, "figures": found}) + "\n")
    figures = defaultdict(list)
    for run in _read(path):
        for name, value in run["figures"].items():
            figures[(*run["of"], name)].append(value)
    summarise(figures, path.with_suffix(".txt"))


def _read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
