"""A benchmark: what the package adds to `virsh start`, and what its idle service costs.

The time of one emulated start varies by more than the package adds. So the cases take turns, and
each start is compared with the start without the package in the same round.
"""

import json
from statistics import median

from tests.lab.harness.lab import Lab
from tests.lab.harness.observe import HOST_WITH_MODEL, configure
from tests.lab.harness.product import CONFIG

ROUNDS = 9
SWEEPS = 1
FILES = 1000
POLICY = "profile: database\ndisks: {vda: {limit: {iops: 50}}}\n"
HOOKS = "/etc/libvirt/hooks"
WITHOUT = "without the package"

# Runs a command once the host is idle, and prints its time and the CPU time of some cgroups.
TIMER = """
import json, subprocess, sys, time

GROUPS = {
    "libvirtd and hooks": "system.slice/libvirtd.service",
    "QEMU": "machine.slice",
    "service": "system.slice/vm-iopolicy.service",
}

def used(group):
    try:
        return int(open(f"/sys/fs/cgroup/{group}/cpu.stat").read().split()[1]) / 1e6
    except FileNotFoundError:
        return 0

def counters():
    return {"elapsed": time.monotonic()} | {name: used(group) for name, group in GROUPS.items()}

for _ in range(60):
    busy = used(".")
    time.sleep(0.5)
    if used(".") - busy < 0.1:
        break
before = counters()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(json.dumps({name: value - before[name] for name, value in counters().items()}))
"""


def overhead(lab: Lab) -> None:
    host = lab.host()
    managed, plain = (host.guest(name, confined=True) for name in ("managed", "plain"))

    def seconds(*command: str) -> dict[str, float]:
        return json.loads(host.run(["python3", "-c", TIMER, *command]).stdout)

    def start(guest) -> dict[str, float]:
        took = seconds("virsh", "start", "--paused", guest.name)
        guest.destroy()
        return took

    def start_without_the_package(guest) -> dict[str, float]:
        reload = "systemctl reload libvirtd"
        host.run(f"systemctl stop vm-iopolicy; mv {HOOKS} {HOOKS}.off; {reload}")
        took = start(guest)
        host.run(f"mv {HOOKS}.off {HOOKS}; {reload}; systemctl start vm-iopolicy")
        return took

    bare = median(seconds("python3", "-c", "pass")["elapsed"] for _ in range(5))
    print(f"python3 -c pass: {bare:.2f} s", flush=True)
    host.install()
    host.write("/run/policy", POLICY)
    with host.policy_change(timeout=600):
        host.run(f"cd {CONFIG}/domains.d; tee $(seq -f other%g.yaml {FILES - 1}) </run/policy")
    configure(host, managed=POLICY, settings=HOST_WITH_MODEL)

    cases = {
        WITHOUT: lambda: start_without_the_package(plain),
        # This is libvirt's and QEMU's own work for what the policy has put into the definition.
        f"of the policy's definition {WITHOUT}": lambda: start_without_the_package(managed),
        "with no policy": lambda: start(plain),
        "with a policy": lambda: start(managed),
    }
    start(managed)  # The first start fills the caches.
    labels, rounds = list(cases), []
    for _ in range(ROUNDS):
        rounds.append({label: cases[label]() for label in labels})
        labels.append(labels.pop(0))
    for label in cases:
        ratios = [times[label]["elapsed"] / times[WITHOUT]["elapsed"] for times in rounds]
        parts = ", ".join(
            f"{part} {median(times[label][part] for times in rounds):.2f} s"
            for part in rounds[0][label]
        )
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"virsh start {label}: {median(ratios):.2f} times ({spread}); {parts}", flush=True)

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
