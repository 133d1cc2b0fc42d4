"""Overrides and a pause, on a real guest under Xen."""

import pytest

from tests.lab.harness import xen_observe
from tests.lab.harness.observe import configure
from tests.lab.libvirt.test_override import commands, removal_delay

# Nothing can make an LV a loop device, so this refuses every start.
STRICT = "strict: true\ndisks: {xvda2: {backing: loop, limit: {write_iops: %d}}}"


@pytest.fixture
def say(xen, figures):
    yield from commands(xen, figures)


def limits(guest):
    return {worker.limit for worker in xen_observe.workers(guest).values()}


def test_a_cap_and_a_pause(xen, say, figures):
    db, seen = xen.guest("db", "randread", nics=1), {}
    configure(xen, db=STRICT % 70)
    seen["refused"] = db.create(wait=False, check=False).returncode != 0
    say("pause", "--reason", "disk trouble")
    db.start()
    xen_observe.wait_for(db, limit="wiops=70")
    configure(xen, db=STRICT % 80)
    rates = [xen.measure([db], 4).iops]

    say("override", "db", "disks.*.limit.read_iops=40", "--for", "1h")
    db.rebind("xvda2")
    xen_observe.wait_for(db, limit="riops=40 wiops=70")
    rates.append(xen.measure([db], 6, settle=2).iops)
    cursor = xen.journal_cursor()
    given = say("override", "db", "disks.xvda2.limit.read_iops=20", "--for", "20s", "--json")
    rates.append(xen.measure([db], 6, settle=2).iops)
    lag = removal_delay(xen, cursor, given)
    seen["removed"] = limits(db)

    xen.run(
        "for f in /sys/fs/cgroup/machine.slice/xen-*/disk-*/io.max; do"
        ' echo "$(cut -d" " -f1 "$f") wiops=30" >"$f"; done'
    )
    db.rebind("xvda2")
    xen.run(["systemctl", "restart", "vm-iopolicy"])
    seen["check"] = say("status", "--check").returncode
    seen["by hand"] = limits(db)
    db.work("idle", "xvda2")
    say("resume")
    seen["resumed"] = limits(db)
    say("override", "--end", "db")
    seen["ended"] = limits(db)
    figures("iops: free, capped at 40, then at 20", rates)
    figures("removed late by", lag)
    assert seen == {
        "refused": True,
        "removed": {"riops=40 wiops=70"},
        "check": 2,
        "by hand": {"riops=40 wiops=30"},
        "resumed": {"riops=40 wiops=80"},
        "ended": {"wiops=80"},
    }
    assert rates[0] > 60
    assert rates[1:] == pytest.approx([40, 20], rel=0.15)
    assert 0 <= lag < 15
