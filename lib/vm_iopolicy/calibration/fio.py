"""Runs fio on a target, and samples the counters of the disks beneath it meanwhile."""

from __future__ import annotations

import json
import shutil
import subprocess
import time
from collections.abc import Sequence
from typing import NamedTuple

from vm_iopolicy.calibration import counters, signals
from vm_iopolicy.calibration.counters import Counters
from vm_iopolicy.calibration.fio_target import FioTarget
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.host.cgroup import hierarchy
from vm_iopolicy.host.commands import CommandFailed
from vm_iopolicy.util.errors import Refused

ROOT_CGROUP = f"{hierarchy.TOP}/cgroup.procs"
SAMPLE_SECONDS = 0.1


class Run(NamedTuple):
    requests: int
    bytes: int
    samples: dict[Disk, list[Counters]]  # From before fio's start until after its end.


def require() -> None:
    if not shutil.which("fio"):
        raise Refused("fio is not installed", "apt install fio")
    if not kernel_files.exists(ROOT_CGROUP):
        raise Refused(
            "this host does not use cgroup v2, which weights need",
            "boot without systemd.unified_cgroup_hierarchy=0",
        )


def run(target: FioTarget, options: Sequence[str], timeout: float) -> Run:
    samples = {disk: [counters.read(disk)] for disk in target.disks}
    give_up = time.monotonic() + timeout
    with subprocess.Popen(
        command(target, options),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        pass_fds=[target.descriptor],
        encoding="utf-8",
        errors="replace",
    ) as process:
        try:
            # iocost skips the root cgroup, so an earlier model cannot slow this measurement.
            kernel_files.write(ROOT_CGROUP, str(process.pid))
            while process.returncode is None:
                signals.pause(SAMPLE_SECONDS)
                process.poll()
                for disk, series in samples.items():
                    series.append(counters.read(disk))
                if time.monotonic() > give_up:
                    raise CommandFailed(f"fio did not finish within {timeout:.0f} s")
        finally:
            process.kill()
        output, errors = process.communicate()
    if process.returncode:
        raise CommandFailed(f"fio failed: {errors.strip() or f'exit status {process.returncode}'}")
    return Run(*_totals(output), samples)


def command(target: FioTarget, options: Sequence[str]) -> list[str]:
    return [
        # With --thread, fio is one process, so --pdeathsig ends all of it if we are killed.
        *("setpriv", "--pdeathsig", "KILL", "fio", "--output-format=json"),
        *(["--readonly"] if target.is_read_only else []),
        *("--name=calibrate", "--thread", "--group_reporting"),
        # A path could come to point at somebody's data. The descriptor cannot.
        *(f"--filename=/proc/self/fd/{target.descriptor}", "--allow_file_create=0"),
        *("--ioengine=libaio", "--direct=1", "--randrepeat=0", "--norandommap"),
        *options,
    ]


def _totals(output: str) -> tuple[int, int]:
    try:
        # fio prints its notes ahead of the report.
        job = json.JSONDecoder().raw_decode(output, output.index("{"))[0]["jobs"][0]
        read, write = job["read"], job["write"]
        return read["total_ios"] + write["total_ios"], read["io_bytes"] + write["io_bytes"]
    except (ValueError, LookupError):
        raise CommandFailed(f"fio printed no report: {output.strip()[:200]}") from None
