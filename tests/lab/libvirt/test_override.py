"""Overrides and a pause, on real guests under libvirt."""

import json
from datetime import datetime

import pytest

from tests.lab.harness import observe
from tests.lab.harness.observe import configure

BY_HAND = "<iotune><write_bytes_sec>5000000</write_bytes_sec></iotune>"
STRICT = "strict: true\nhugepages: 2M\ndisks: {vda: {backing: tap, limit: {iops: %d}}}"
LIFTED = ["SYSLOG_IDENTIFIER=vm-iopolicy", "VM_IOPOLICY_EVENT=lifted"]


@pytest.fixture
def say(host, figures):
    yield from commands(host, figures)


def commands(host, figures):
    def say(*words):
        done = host.run(["vm-iopolicy", *words], check=False)
        figures(f"{' '.join(words)} -> {done.returncode}", "\n" + done.stdout + done.stderr)
        return done

    yield say
    host.run("rm -f /var/lib/vm-iopolicy/paused/* /var/lib/vm-iopolicy/overrides/*")
    host.run(["systemctl", "start", "vm-iopolicy"])


def removal_delay(host, cursor, given):
    """Seconds from an override's end until the service had removed it."""
    host.wait_until(lambda: host.journal(*LIFTED, after=cursor), "the override's end", 90)
    lifted = int(host.journal(*LIFTED, after=cursor)[0]["__REALTIME_TIMESTAMP"]) / 1e6
    return lifted - datetime.fromisoformat(json.loads(given.stdout)["until"]).timestamp()


def throttle(guest):
    drive = observe.drives(guest)["vda"]
    return drive["iops"], drive["bps_wr"]


def test_a_cap_comes_holds_and_goes(host, say, figures):
    web = host.guest("web", "randread", disks=[host.disk("vda", extra=BY_HAND)]).start()
    original, seen = web.virsh("dumpxml", "--inactive").stdout, {}
    rates = [host.measure([web], 4).iops]
    say("override", "web", "disks.*.limit.iops=40", "--for", "1h")
    seen["capped"] = throttle(web)
    rates.append(host.measure([web], 6, settle=1).iops)
    seen["check"] = say("status", "--check").returncode

    cursor = host.journal_cursor()
    given = say("override", "web", "io.limit.iops=20", "--for", "30s", "--json")
    rates.append(host.measure([web], 6, settle=2).iops)
    host.run(["systemctl", "restart", "vm-iopolicy"])
    lag = removal_delay(host, cursor, given)
    rates.append(host.measure([web], 6, settle=2).iops)
    web.work("idle", "vda")

    say("override", "--end", "web")
    seen["ended"] = throttle(web)
    seen["restored"] = web.virsh("dumpxml", "--inactive").stdout == original
    figures("iops: free, capped at 40, at 20 as well, after that one's end", rates)
    figures("removed late by", lag)
    assert seen == {"capped": (40, 5000000), "check": 0, "ended": (0, 5000000), "restored": True}
    assert rates[0] > 60
    assert rates[1:] == pytest.approx([40, 20, 40], rel=0.15)
    assert 0 <= lag < 15


def test_a_pause_stops_refusals_and_repairs(host, say, figures):
    db, seen = host.guest("db"), {}
    configure(host, db=STRICT % 70)
    seen["refused"] = db.virsh("start", check=False).returncode != 0
    say("pause", "--reason", "disk trouble")
    db.start()
    seen["pages"] = observe.pages(host)
    db.virsh("blkdeviotune", "vda", "--total-iops-sec", "30", "--live")
    configure(host, db=STRICT % 80)
    cursor = host.journal_cursor()
    given = say("override", "db", "disks.vda.read_ahead=1M", "--for", "12s", "--json")
    lag = removal_delay(host, cursor, given)
    seen["paused"] = throttle(db)[0]
    seen["first"] = say("status").stdout.split()[0]
    say("resume")
    seen["resumed"] = throttle(db)[0]
    say("pause")
    db.destroy()
    seen["released"] = observe.pages(host)
    figures("removed late by", lag)
    assert seen == {
        "refused": True,
        "pages": 80,
        "paused": 30,
        "first": "paused",
        "resumed": 80,
        "released": 0,
    }
