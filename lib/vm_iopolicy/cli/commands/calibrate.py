"""`vm-iopolicy calibrate` measures a disk, saves its iocost model, and tests that model."""

from __future__ import annotations

import argparse
import json
import os
import re
from typing import Any

from vm_iopolicy.calibration import scratch, share_check, signals
from vm_iopolicy.calibration.procedure import CalibrationResult, calibrate
from vm_iopolicy.cli import durations
from vm_iopolicy.cli.output import print_json, warn
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.util.errors import Error, Refused, cause
from vm_iopolicy.util.paths import Paths
from vm_iopolicy.util.units import MIB

BY_ID = "/dev/disk/by-id"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "disk",
        metavar="DISK",
        help="a device (/dev/sda or sda), a volume group, or a path on the disk",
    )
    parser.add_argument(
        "--seconds",
        type=lambda text: durations.whole_seconds(text, lowest=2),
        default=10,
        metavar="N",
        help="the length of each measurement in seconds (default: %(default)s)",
    )
    parser.add_argument(
        "--size",
        type=_size,
        help="scratch space, such as 512M (default: 4G, or half of what is free if that is less)",
    )
    parser.add_argument(
        "--online",
        action="store_true",
        help="measure a disk that is in use, and count its other I/O too",
    )
    parser.add_argument(
        "--no-trial",
        action="store_true",
        help="skip the final test of the model with three weighted jobs",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace, paths: Paths) -> int:
    if os.geteuid():
        raise Refused("calibrate needs root", "run it with sudo")
    results = calibrate(paths, args.disk, args.seconds, args.size, warn, args.online)
    trials = {
        each.disk: _test_model(each, args.seconds, paths) for each in results if not args.no_trial
    }
    if args.json:
        print_json({"disks": [_report(each, trials.get(each.disk)) for each in results]})
        return 0
    print("# Saved for this host. For an identical disk, put its path and this model in host.yaml.")
    print("disks:")
    for result in results:
        model = ", ".join(f"{key}: {rate}" for key, rate in result.model.items())
        print(f"  {json.dumps(_stable_path(result.disk))}:\n    model: {{{model}}}")
    for disk, trial in trials.items():
        if trial:
            shares = ", ".join(f"{share:.1f}%" for share in trial.shares)
            print(f"# {disk.name}: jobs with weights of 400, 200 and 100 got {shares}.")
            print(f"# Share error: {trial.error:.1f} points. Throughput cost: {trial.cost:.1f}%.")
    return 0


def _test_model(
    result: CalibrationResult, seconds: int, paths: Paths
) -> share_check.ShareResult | None:
    """A failure here is only a warning, because the model is already saved and is still useful."""
    warn(f"{result.disk.name}: testing the model with three jobs that only read")
    try:
        with signals.deferred():
            return share_check.run(result.disk, result.model, seconds, paths)
    except signals.Interrupted as stop:
        raise signals.Interrupted(stop.number, "the model is saved, but not tested") from None
    except (Error, OSError) as error:
        warn(f"{result.disk.name}: the model was not tested: {cause(error)}")
        return None


def _report(result: CalibrationResult, trial: share_check.ShareResult | None) -> dict[str, Any]:
    figures = trial and {
        "weights": share_check.WEIGHTS,
        "shares": [round(share, 1) for share in trial.shares],
        "share_error": round(trial.error, 1),
        "iops": round(trial.iops, 1),
        "unmanaged_iops": round(trial.unmanaged_iops, 1),
        "throughput_cost": round(trial.cost, 1),
    }
    return {
        "name": result.disk.name,
        "path": _stable_path(result.disk),
        "identity": result.disk.identity,
        "model": result.model,
        "trial": figures,
        "measured": {
            direction: {
                pattern: {"iops": round(rate.requests, 1), "bps": round(rate.bytes)}
                for pattern, rate in capacity._asdict().items()
            }
            for direction, capacity in result.measured._asdict().items()
        },
    }


def _stable_path(disk: Disk) -> str:
    for link in kernel_files.entries(BY_ID):
        target = os.path.basename(os.path.realpath(kernel_files.path(f"{BY_ID}/{link}")))
        # An lvm-pv- link names the physical volume and not the disk, so it is not permanent.
        if target == disk.name and not link.startswith("lvm-pv-"):
            return f"{BY_ID}/{link}"
    return f"/dev/{disk.name}"


def _size(text: str) -> int:
    match = re.fullmatch("([0-9]{1,9})([MGT])(IB)?", text.upper())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512M or 4G")
    size = int(match[1]) * MIB << 10 * "MGT".index(match[2])
    if size < scratch.SMALLEST:
        raise argparse.ArgumentTypeError(
            f"{text} is less than the smallest size, {scratch.SMALLEST // MIB}M"
        )
    return size
