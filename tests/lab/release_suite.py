"""Runs the release tests for `make test-release`, in parts that are each one run of pytest."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tests.lab.harness import cache, debs, process, results
from tests.lab.harness.errors import LabError

RESULTS = debs.BUILD / "release-tests"


class Part(NamedTuple):
    path: str  # Under tests/lab.
    release: int
    is_cluster: bool
    minutes: int  # A rough figure, which only serves to balance the shards.

    @property
    def name(self) -> str:
        return f"{Path(self.path).stem.removeprefix('test_')}-debian{self.release}"


PARTS = [
    Part("libvirt", 13, False, 33),
    Part("xen", 13, False, 32),
    Part("libvirt", 12, False, 6),
    Part("xen", 12, False, 2),
    Part("migration", 13, True, 30),
    Part("test_upgrade.py", 13, True, 10),
    Part("migration", 12, True, 5),
]


def parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise LabError(f"{text!r} is not a shard; write 1/2 for the first of two")
    return int(found[1]), int(found[2])


def shards(count: int) -> list[list[Part]]:
    """Divide the parts evenly. Single hosts come first, while other shards can run beside them."""
    found: list[list[Part]] = [[] for _ in range(count)]
    for part in sorted(PARTS, key=lambda part: (part.is_cluster, -part.minutes)):
        min(found, key=lambda shard: sum(each.minutes for each in shard)).append(part)
    return found


def results_folder(commit: str) -> Path:
    """Only a clean commit says what was tested, so no other run can be resumed."""
    is_clean = re.fullmatch("[0-9a-f]+", commit)
    return RESULTS / (commit if is_clean else f"{commit}-{time.time_ns()}")


def describe(commit: str) -> str:
    if commit.endswith("-dirty"):
        return f"commit {commit.removesuffix('-dirty')} WITH UNCOMMITTED CHANGES (a dirty tree)"
    return "an unknown commit" if commit == "unknown" else f"commit {commit}"


def run(shard: str | None) -> int:
    """Run one shard or, by default, the whole suite as two shards side by side."""
    if shard:
        number, count = parse_shard(shard)
        chosen = [shards(count)[number - 1]]
    else:
        chosen = shards(min(2, len(os.sched_getaffinity(0))))
    original = debs.under_test()
    commit = debs.commit_of(original)
    folder = results_folder(commit)
    # The run has a copy of the package, since `make deb` may replace the original meanwhile.
    package = folder / f"package-{os.getpid()}" / original.name
    package.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(original, package)
    print(f"Testing {package.name}, built from {describe(commit)}.\nLogs: {folder}", flush=True)

    began, statuses = time.monotonic(), {}

    def run_shard(parts: list[Part]) -> None:
        for part in parts:
            statuses[part] = _run_part(part, package, folder)

    # After Ctrl-C, daemon threads end with this process, and their runs of pytest end with them.
    threads = [threading.Thread(target=run_shard, args=[each], daemon=True) for each in chosen]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    shutil.rmtree(package.parent)

    parts = [part for part in PARTS if any(part in each for each in chosen)]
    print()
    for part in parts:
        print(_summary(part, folder, statuses.get(part)))
    has_passed = all(statuses.get(part) == 0 for part in parts)
    print(
        f"{f'Shard {shard} of the' if shard else 'The'} release tests "
        f"{'passed' if has_passed else 'FAILED'} in {(time.monotonic() - began) / 60:.0f} minutes, "
        f"on {package.name}, built from {describe(commit)}."
    )
    return 0 if has_passed else 1


def _run_part(part: Part, package: Path, folder: Path) -> int:
    command = [sys.executable, "-B", "-m", "pytest", f"tests/lab/{part.path}", "-v", "--tb=short"]
    command += [f"--release={part.release}"]
    command += ["-m", "release" if part.release == 13 else "release and debian12"]
    command += ["-p", "no:cacheprovider", "-p", results.__name__]
    command += [f"--results={folder / part.name}.jsonl"]
    with (
        open(cache.directory() / "cores.lock", "w") as lock,
        open(folder / f"{part.name}.log", "a") as log,
    ):
        # A cluster needs both cores, so it waits until no other part runs on this machine.
        fcntl.flock(lock, fcntl.LOCK_EX if part.is_cluster else fcntl.LOCK_SH)
        environment = os.environ | {debs.PACKAGE_VARIABLE: str(package)}
        return subprocess.call(
            process.tethered(command), cwd=debs.PROJECT, env=environment, stdout=log
        )


def _summary(part: Part, folder: Path, status: int | None) -> str:
    found = results.read(folder / f"{part.name}.jsonl").values()
    counts = Counter(result.outcome for result in found)
    text = ", ".join(f"{count} {outcome}" for outcome, count in counts.items()) or "no results"
    text += f" in {results.duration(sum(result.seconds for result in found))}"
    if status != 0:
        text += f"; FAILED, see {folder / part.name}.log"
    return f"{part.name:19} {text}"
