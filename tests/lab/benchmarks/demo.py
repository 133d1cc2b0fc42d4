"""Shows how three busy guests share a disk, first without a policy and then with weights."""

import time

from tests.lab.harness import debs, product
from tests.lab.harness.lab import Lab
from tests.lab.harness.measurement import Measurement

WEIGHTS = {"gold": 400, "silver": 200, "bronze": 100}
CALIBRATION_SECONDS = 3
SETTLE_SECONDS = 8
MEASURED_SECONDS = 15


def demo(lab: Lab) -> None:
    start = time.monotonic()

    def step(message: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - start), 60)
        print(f"[{minutes}:{seconds:02}] {message}", flush=True)

    package = debs.under_test()
    step(f"Booting an emulated Debian {lab.release} host with a 100 IOPS disk")
    host = lab.host(disk_iops=100)
    try:
        step(f"apt install ./{package.name}")
        host.install(package)
        calibrate = ["vm-iopolicy", "calibrate", "lab", "--seconds", str(CALIBRATION_SECONDS)]
        step(" ".join(calibrate))
        print(host.run(calibrate).stdout, flush=True)
        step(f"Starting {', '.join(WEIGHTS)}: guests that read as fast as they can (a minute)")
        guests = [host.guest(name, "randread") for name in WEIGHTS]
        host.start_guests(guests)
        step(f"Measuring for {MEASURED_SECONDS} s, without policy files")
        _print_shares(host.measure(guests, MEASURED_SECONDS), weighted=False)
        for name, weight in WEIGHTS.items():
            text = f"io: {{weight: {weight}}}"
            step(f"echo '{text}' > {product.policy_path(name)}")
            host.drop_policy(name, f"{text}\n")
        step(f"Measuring for {MEASURED_SECONDS} s, with the same guests still running")
        _print_shares(host.measure(guests, MEASURED_SECONDS, SETTLE_SECONDS), weighted=True)
    except Exception:
        lab.save_logs(product.LOGS, "demo")
        step(f"Failed; the host's logs are in {product.LOGS}")
        raise
    step("Done")


def _print_shares(found: Measurement, weighted: bool) -> None:
    print(f"\n    {'guest':8}{'IOPS':>7}{'share':>8}" + (f"{'wanted':>8}" if weighted else ""))
    for (name, weight), share in zip(WEIGHTS.items(), found.shares, strict=True):
        wanted = f"{weight / sum(WEIGHTS.values()):8.1%}" if weighted else ""
        print(f"    {name:8}{found[name].iops:7.1f}{share:7.1f}%{wanted}  {'#' * round(share / 2)}")
    print(f"    {'total':8}{found.iops:7.1f}\n", flush=True)
