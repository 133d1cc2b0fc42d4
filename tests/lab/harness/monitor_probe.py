"""Runs `top` and `metrics` on a lab host, for comparison with the guests' own counters."""

import json
import os
import pty
import re
import select
import subprocess
import termios
import time
from contextlib import contextmanager

from tests.lab.harness.observe import cli

FOLDER = "/var/lib/prometheus/node-exporter"
FILE = f"{FOLDER}/vm-iopolicy.prom"
UNIT = "vm-iopolicy-metrics"
DEBUG_STATS = "/sys/module/blk_cgroup/parameters/blkcg_debug_stats"


class Watched:
    """One report of `top`, and the guests' own rates over a slightly longer time."""

    def __init__(self, host, guests, seconds=10):
        before = [guest.progress() for guest in guests]
        self.report = json.loads(
            cli(host, "top", "--once", "--json", f"--interval={seconds}").stdout
        )
        after = [guest.progress() for guest in guests]
        self.own = {
            (guest.name, disk): (counters.requests - old.devices[disk].requests)
            / (new.uptime - old.uptime)
            for guest, old, new in zip(guests, before, after, strict=True)
            for disk, counters in new.devices.items()
            if disk in old.devices
        }
        self.guests = {each["name"]: each for each in self.report["guests"]}
        self.disks = {(n, d["name"]): d for n, each in self.guests.items() for d in each["disks"]}

    def shares(self, key="percent"):
        return {name: each["shares"][0][key] for name, each in self.guests.items()}

    def __str__(self):
        keys = ("iops", "latency_ms", "at_limit_percent", "weight_wait_percent")
        lines = [
            f"{name} {disk}: own count {self.own.get((name, disk), 0):.1f}, "
            + ", ".join(f"{key} {each[key]}" for key in keys)
            for (name, disk), each in self.disks.items()
        ]
        lines += [
            f"{name}: {each['shares']}, stalled {each['stalled_percent']}, {each['trouble']}"
            for name, each in self.guests.items()
        ]
        return "\n".join(["", *lines, str(self.report["disks"]), str(self.report["others"])])


def values(text):
    """Return the value of each series, by its name and labels without the common prefix."""
    lines = (line.rpartition(" ") for line in text.splitlines() if not line.startswith("#"))
    return {name.removeprefix("vm_iopolicy_"): float(value) for name, _, value in lines}


def requests(series, guest, disk):
    return series.get(
        f'disk_requests_total{{direction="read",disk="{disk}",domain="{guest.name}"}}'
    )


@contextmanager
def counting_waits(host):
    host.run(f"echo 1 >{DEBUG_STATS}")
    try:
        yield
    finally:
        host.run(f"echo 0 >{DEBUG_STATS}")


def through_the_timer(host):
    """Run the metrics unit, first without node_exporter's folder and then with it."""
    host.run(["systemctl", "start", UNIT])
    shown = host.run(["systemctl", "show", "--value", "--property=ConditionResult", UNIT]).stdout
    try:
        host.run(["mkdir", "-p", FOLDER])
        host.wait_until(f"test -e {FILE}", "the timer", 150)
        mode = host.run(["stat", "--format=%a", FILE]).stdout.strip()
        return shown.strip(), mode, host.read(FILE)
    finally:
        host.run(["systemctl", "stop", UNIT])
        host.run(["rm", "-r", os.path.dirname(FOLDER)])


def said_on_failure(host):
    """Return what the metrics unit logs when it cannot replace its file."""
    cursor = host.journal_cursor()
    try:
        host.run(["mkdir", "-p", FILE])
        host.run(["systemctl", "start", UNIT], check=False)
        return [each["MESSAGE"] for each in host.journal(f"SYSLOG_IDENTIFIER={UNIT}", after=cursor)]
    finally:
        host.run(["rm", "-r", os.path.dirname(FOLDER)])
        host.run(["systemctl", "reset-failed", UNIT], check=False)


def on_a_terminal(host, columns, expected):
    """Run `top` on a terminal and press q. Return the exit status and the last screen."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (16, columns))
    command = host.ssh_command("TERM=xterm vm-iopolicy top", terminal=True)
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        seen, give_up = b"", time.monotonic() + 90
        while time.monotonic() < give_up:
            if select.select([ours], [], [], 1)[0]:
                seen += os.read(ours, 1 << 16)
            elif expected.encode() in seen or process.poll() is not None:
                break
        os.write(ours, b"q")
        try:
            status = process.wait(30)
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    screen = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", seen.decode().rpartition("\x1b[H")[2])
    return status, "\n".join(line.rstrip() for line in screen.splitlines()).rstrip()
