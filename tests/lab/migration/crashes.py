"""One cell of the crash matrix: a fault in the middle of a step, and the recovery from it."""

import json
import math
import time
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from tests.lab.harness import migration
from tests.lab.harness.errors import LabError

FAULTS = ("kill", "cut", "kill+cut", "source-off", "destination-off")
LINK_TIMEOUT = 5
EVENTS = "/run/vm-iopolicy/events/mover"
JOURNAL = "/var/lib/vm-iopolicy/migrations/mover.json"
# This is not a step. It is the moment in the handover at which the guest has stopped on the source.
STOPPED = "stopped"
# Long enough for iSCSI to be given up, and for ssh to notice.
OUTAGE = 35

# Starts the command, and freezes the worker's unit some time into a step. Prints the worker's
# cgroup, the step that it has reached, the command's process id, and when each step began.
FREEZE_IN_STEP = """
import json, os, subprocess, sys, time

wanted, delay, *command = sys.argv[1:]
path = "/run/vm-iopolicy/events/mover"
if os.path.exists(path):
    os.unlink(path)
quiet = dict(stdin=subprocess.DEVNULL, stdout=open("/run/said", "w"), stderr=subprocess.STDOUT)
follower = subprocess.Popen(command, start_new_session=True, **quiet)
while not os.path.exists(path):
    time.sleep(0.1)
events, step, due, began = open(path), None, None, {}
worker = json.loads(events.readline())["process"][0]
cgroup = "/sys/fs/cgroup" + open(f"/proc/{worker}/cgroup").read()[3:].strip()
while True:
    for line in events.readlines():
        event = json.loads(line)
        if event["kind"] == "result":
            sys.exit(line)
        step = event.get("step", step)
        began.setdefault(step, time.monotonic())
        if step == wanted and not due:
            due = time.monotonic() + float(delay)
    if (wanted, step) == ("stopped", "handover"):
        if "<domstatus state='paused'" in open("/run/libvirt/qemu/mover.xml").read():
            step = wanted
            break
    if due and (time.monotonic() >= due or step != wanted):
        break
    time.sleep(0.03)
open(f"{cgroup}/cgroup.freeze", "w").write("1")
for line in events.readlines():
    step = json.loads(line).get("step", step)
print(json.dumps([cgroup, step, follower.pid, list(began.items())]))
"""


class Cell(NamedTuple):
    step: str  # The step during which the fault happened.
    owner: str  # source or destination.
    survived: bool  # Whether it is still the same run of the guest.
    statuses: list[int]  # The exit status of each command that the recovery needed.


def freeze_at(writer, step, *flags):
    """Start a migration, freeze its worker at the start of the step, and return its cgroup."""
    command = ["vm-iopolicy", "migrate", *flags, "mover", writer.other.name]
    tripped = writer.host.run(["python3", "-c", FREEZE_IN_STEP, step, "0", *command])
    cgroup, reached, *_ = json.loads(tripped.stdout)
    assert reached == step
    return cgroup


def thaw(host, cgroup):
    host.run(f"[ ! -d {cgroup} ] || echo 0 >{cgroup}/cgroup.freeze")


def finish(writer, cgroup):
    """Let a frozen worker continue, wait for its end, and return its result."""
    source = writer.host
    thaw(source, cgroup)
    source.run(f"while [ -d {cgroup} ]; do sleep 1; done")
    result = json.loads(source.read(EVENTS).splitlines()[-1])["result"]
    if result["outcome"] == "moved":
        writer.guest.host = writer.other
    return result


def strike(writer, step, seconds, fault, answer, flags=()):
    """Inject a fault during a step, recover with `answer` (--resume or --abort), and check.

    `seconds` holds the shortest time that each step has taken, and is updated.
    """
    delay = seconds.get(step, 0) / 3
    source, destination = writer.host, writer.other
    before = writer.guest.progress()
    command = ["vm-iopolicy", "migrate", f"--link-timeout={LINK_TIMEOUT}", *flags]
    tripped = source.run(
        ["python3", "-c", FREEZE_IN_STEP, step, delay, *command, "mover", destination.name]
    )
    cgroup, struck, follower, began = json.loads(tripped.stdout)
    for (name, start), (_, end) in pairwise(began):
        seconds[name] = min(seconds.get(name, math.inf), end - start)
    if fault.endswith("off"):
        before = _latest(writer, [source, destination]) or before
    if "cut" in fault:
        source.cut_link(destination)
    if fault == "source-off":
        source.stop()
    elif "kill" in fault:
        source.run(f"kill -KILL {follower}; echo 1 >{cgroup}/cgroup.kill")
    else:
        if fault == "destination-off":
            destination.stop()
        source.run(f"echo 0 >{cgroup}/cgroup.freeze")
    if "cut" in fault:
        _wait_for_outage(source, cgroup)
        source.restore_link(destination)
    for host in (source, destination):
        host.power_on()
    if fault == "source-off" and _is_unresolved(source):
        assert not _starts(writer, source)
    if fault == "destination-off" and _is_unresolved(destination):
        assert not _starts(writer, destination)

    statuses = []
    while _is_unresolved(source) or not statuses:
        done = source.run(["vm-iopolicy", "migrate", answer, "mover"], check=False, timeout=900)
        statuses.append(done.returncode)
        assert done.returncode in (0, 4) and len(statuses) <= 2, done.stdout + done.stderr
    owners = [host for host in (source, destination) if migration.guest_data(host)]
    assert len(owners) == 1
    writer.guest.host = owners[0]
    writer.check_tidy()
    survived = _check_data(writer, before)
    assert survived or fault.endswith("off"), "only a power cut may end the guest"
    return Cell(struck, "source" if owners[0] is source else "destination", survived, statuses)


def _latest(writer, hosts):
    """Ask the guest what it has flushed, just before the power is cut."""
    for host in hosts:
        writer.guest.host = host
        with suppress(LabError):
            return writer.guest.progress(timeout=2)
    return None


def _wait_for_outage(source, cgroup):
    """Wait until the worker has given up or is waiting or, without one, until iSCSI has failed."""
    time.sleep(LINK_TIMEOUT)
    give_up = time.monotonic() + OUTAGE
    script = f"""
        if [ ! -d {cgroup} ]; then
            grep -qs vm-iopolicy /sys/class/iscsi_session/*/targetname || exit 0
            grep -qs FAILED /sys/class/iscsi_session/*/state && exit
        fi
        tail -n 1 /run/vm-iopolicy/events/mover | grep -q -e '"wait"' -e '"result"'
    """
    while time.monotonic() < give_up and source.run(script, check=False).returncode:
        time.sleep(2)


def _is_unresolved(host):
    return not host.run(["test", "-e", JOURNAL], check=False).returncode


def _starts(writer, host):
    if json.loads(host.read(JOURNAL))["released"]:
        return False
    return not host.run(["virsh", "start", "mover"], check=False).returncode


def _check_data(writer, before):
    guest = writer.guest
    if guest.state() == "shut off":
        guest.start()
    survived = guest.progress().boot == writer.boot
    if survived:
        writer.check()
    else:
        for target in writer.paths:
            found = writer.audit(target)
            assert found.bad == [] and found.highest >= before.devices[target].flushed
    writer.write()
    return survived
