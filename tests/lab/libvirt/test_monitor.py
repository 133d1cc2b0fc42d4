"""`top` and `metrics` under libvirt, beside the guests' own counts."""

import json
import time

import pytest

from tests.lab.harness import monitor_probe
from tests.lab.harness.monitor_probe import Watched, requests, values
from tests.lab.harness.observe import HOST_WITH_MODEL, cli, configure, is_same_run


def test_the_noisy_guest_is_found_and_seen_to_be_held(host, figures):
    guests = loud, calm = [host.guest(name) for name in ("loud", "calm")]
    host.start_guests(guests)
    run = calm.progress()
    loud.work("randread", depth=16)
    calm.work("randread", depth=4)
    figures("no policy", bare := Watched(host, guests))
    status, screen = monitor_probe.on_a_terminal(host, 40, "loud")
    figures("40 columns", f"\n{screen}")

    configure(
        host, loud="disks: {vda: {limit: {iops: 30}}}", calm="disks: {vda: {limit: {iops: 500}}}"
    )
    figures("limits of 30 and 500", limited := Watched(host, guests))
    figures("in a pipe", "\n" + cli(host, "top", "--once").stdout)

    calm.work("randread", depth=16)
    configure(host, settings=HOST_WITH_MODEL, loud="io: {weight: 100}", calm="io: {weight: 300}")
    with monitor_probe.counting_waits(host):
        time.sleep(5)
        figures("weights of 100 and 300", weighted := Watched(host, guests))
    for guest in guests:
        guest.work("idle")
    condition, mode, text = monitor_probe.through_the_timer(host)
    series, counted = values(text), loud.progress().requests
    figures("the timer's file", f"{condition} {mode}, loud's own count {counted}\n{text}")

    figures("in the journal", said := monitor_probe.said_on_failure(host))

    host.run(["kill", "-STOP", pid := calm.pid()])
    try:
        stuck = [
            host.run(["timeout", "100", "vm-iopolicy", *words], check=False)
            for words in (["top", "--once", "--json"], ["metrics", "--timeout=15"], ["metrics"])
        ]
    finally:
        host.run(["kill", "-CONT", pid])
    figures("beside a stopped QEMU", [(each.returncode, each.stderr) for each in stuck])

    assert list(bare.guests) == ["loud", "calm"]
    for watched in (bare, limited, weighted):
        for disk, own in watched.own.items():
            assert watched.disks[disk]["iops"] == pytest.approx(own, rel=0.1)
    assert bare.shares() == pytest.approx({"loud": 80, "calm": 20}, abs=8)
    assert bare.shares("wanted_percent") == {"loud": None, "calm": None}
    assert bare.disks["loud", "vda"]["at_limit_percent"] is None
    assert status == 0
    assert screen.index("loud") < screen.index("calm")

    held = limited.disks["loud", "vda"]
    assert held["at_limit_percent"] >= 80
    assert 8 <= held["latency_ms"] / 1000 * 30 <= 16.5  # Requests in flight.
    assert limited.disks["calm", "vda"]["at_limit_percent"] == 0

    assert weighted.shares("wanted_percent") == {"loud": 25, "calm": 75}
    assert weighted.shares() == pytest.approx({"loud": 25, "calm": 75}, abs=5)
    assert weighted.disks["loud", "vda"]["weight_wait_percent"] > 50
    assert weighted.report["disks"][0]["busy_percent"] > 90

    assert (condition, mode) == ("no", "644")
    assert "is not a regular file" in said[0]
    # The guest does not count what was in flight when a workload ended.
    assert requests(series, loud, "vda") == pytest.approx(counted, abs=40)
    assert series['guest_wanted_share_ratio{device="vdb",domain="calm"}'] == 0.75
    assert series['settings{state="enforced"}'] == 2

    troubles = {each["name"]: each["trouble"] for each in json.loads(stuck[0].stdout)["guests"]}
    assert troubles["calm"]
    assert not troubles["loud"]
    assert values(stuck[1].stdout)['guest_responsive{domain="calm"}'] == 0
    assert requests(values(stuck[1].stdout), loud, "vda") == requests(series, loud, "vda")
    assert values(stuck[2].stdout)['collection_success{part="settings"}'] == 1
    assert is_same_run(calm, run)
