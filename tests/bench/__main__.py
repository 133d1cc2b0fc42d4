"""Runs the benchmarks: python3 -m tests.bench [ROUNDS]. It exits with 1 if a target is missed."""

import os
import subprocess
import sys
import tempfile
import time

from tests.bench import service
from tests.bench.installation import CHECKOUT, FILES, MANAGED, PYTHON, Installation

ROUNDS = 41
ROUNDS_PER_CHECK = 10
MOST_MIB = 30


class Case:
    def __init__(self, title, argv, target=None, stdin=os.devnull):
        self.title, self.argv, self.target, self.stdin = title, argv, target, stdin
        self.seconds = []
        self.mib = 0

    def run(self):
        streams = [
            (os.POSIX_SPAWN_OPEN, 0, self.stdin, os.O_RDONLY, 0),
            (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
        ]
        began = time.perf_counter()
        pid = os.posix_spawn(self.argv[0], self.argv, {"LC_ALL": "C"}, file_actions=streams)
        _, status, usage = os.wait4(pid, 0)
        self.seconds.append(time.perf_counter() - began)
        # A child's peak is never below this process's own, so this module imports little.
        self.mib = max(self.mib, usage.ru_maxrss / 1024)
        if status:
            sys.exit(f"{self.title} failed")

    @property
    def median(self):
        return sorted(self.seconds)[len(self.seconds) // 2]


def report(title, figure, target, unit):
    result = "ok" if figure <= target else "MISSED"
    print(f"{title:<46}{figure:6.2f}{unit:<5} target {f'{target}{unit}':<8}{result}")
    return figure <= target


def main(rounds):
    with tempfile.TemporaryDirectory() as folder:
        installed = Installation(folder)

        def prepare(title, name, target):
            argv = [*installed.program, "hook", "qemu", name, "prepare", "begin", "-"]
            return Case(title, argv, target, installed.domain(name))

        bare = Case("python3 -c pass", [PYTHON, "-c", "pass"])
        without = prepare("prepare, no policy", "stranger", 3)
        managed = prepare("prepare, with a policy", MANAGED, 6)
        check = Case("check", [*installed.program, "check"], 100)
        prepare("the first prepare, which compiles the files", MANAGED, None).run()
        if not (installed.folder / "state/host.json").exists():
            sys.exit("prepare did not get as far as the ledger")
        for turn in range(rounds):
            for case in (bare, without, managed):
                case.run()
            if turn % ROUNDS_PER_CHECK == 0:
                check.run()
        print("measuring the service for two minutes", file=sys.stderr)
        delay, resident, busy = service.measure(installed)
    print("measuring steering for a minute and a half", file=sys.stderr)
    steering = subprocess.check_output(
        [PYTHON, "-B", "-m", "tests.bench.steering"], cwd=CHECKOUT, env={"PYTHONPATH": "lib"}
    )
    steering_busy, steering_resident, writes = map(float, steering.split())

    print(f"{FILES} policy files; {bare.title} takes {bare.median * 1000:.1f} ms")
    met = [
        report(
            f"{case.title} ({case.median * 1000:.1f} ms, {len(case.seconds)} runs)",
            case.median / bare.median,
            case.target,
            "x",
        )
        for case in (without, managed, check)
    ]
    met.append(report(f"{managed.title}: peak RSS", managed.mib, MOST_MIB, " MiB"))
    met.append(report("service: from an edit to its log entry", delay, 2, " s"))
    met.append(report("idle service: RSS", resident, 60, " MiB"))
    met.append(report("idle service: CPU", busy, 0.1, "%"))
    met.append(
        report(f"steering 200 guests ({writes:.0f} caps a second): CPU", steering_busy, 3, "%")
    )
    met.append(report("steering 200 guests: RSS", steering_resident, 100, " MiB"))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else ROUNDS))
