"""A benchmark: what the package adds to `virsh start`, and what its idle service costs."""

import statistics

from tests.lab.harness.lab import Lab
from tests.lab.harness.observe import HOST_WITH_MODEL, configure
from tests.lab.harness.product import CONFIG

STARTS = 3
SWEEPS = 1
FILES = 1000
POLICY = "profile: database\ndisks: {vda: {limit: {iops: 50}}}\n"

TIMER = """
import subprocess, sys, time
start = time.monotonic()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.monotonic() - start)
"""


def overhead(lab: Lab) -> None:
    host = lab.host()
    managed, plain = (host.guest(name, confined=True) for name in ("managed", "plain"))

    def seconds(*command: str) -> float:
        return float(host.run(["python3", "-c", TIMER, *command]).stdout)

    def start_time(guest) -> float:
        times = []
        for _ in range(STARTS + 1):
            times.append(seconds("virsh", "start", "--paused", guest.name))
            guest.destroy()
        return statistics.median(times[1:])

    without = start_time(plain)
    bare = statistics.median(seconds("python3", "-c", "pass") for _ in range(STARTS))
    print(f"python3 -c pass: {bare:.2f} s\nvirsh start without the package: {without:.2f} s")
    host.install()
    host.write("/run/policy", POLICY)
    with host.policy_change(timeout=600):
        host.run(f"cd {CONFIG}/domains.d; tee $(seq -f other%g.yaml {FILES - 1}) </run/policy")
    configure(host, managed=POLICY, settings=HOST_WITH_MODEL)
    for label, guest in (("no policy", plain), ("a policy", managed)):
        took = start_time(guest)
        print(f"virsh start with {label}: {took:.2f} s, {took / without:.2f} times", flush=True)

    host.start_guests([managed, plain])
    pid = host.run(["systemctl", "show", "--value", "-p", "MainPID", "vm-iopolicy"]).stdout.strip()
    used = "grep usage_usec /sys/fs/cgroup/system.slice/vm-iopolicy.service/cpu.stat"
    window = 60 * SWEEPS
    report = host.run(f"{used}; sleep {window}; {used}; grep VmRSS /proc/{pid}/status", timeout=600)
    first, last, resident = (int(line.split()[1]) for line in report.stdout.splitlines())
    busy = (last - first) / 1e6
    print(
        f"idle service: {resident / 1024:.0f} MiB, {100 * busy / window:.3f}% of the emulated CPU, "
        f"{busy / SWEEPS / bare:.2f} bare Python starts a minute"
    )
