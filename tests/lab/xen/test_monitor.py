"""`top` and `metrics` on Xen, beside the guests' own counts."""

import time

import pytest

from tests.lab.harness import monitor_probe
from tests.lab.harness.monitor_probe import Watched, requests, values
from tests.lab.harness.observe import HOST_WITH_MODEL, cli, configure


def test_the_noisy_guest_is_found_and_seen_to_be_held(xen, figures):
    qdisk = xen.disk("xvdb", "file", 16, "vdev={vdev},backendtype=qdisk,target={path}")
    loud = xen.guest("loud")
    calm = xen.guest("calm", disks=["xvda2", qdisk, xen.disk("xvdc", "file", 16)])
    xen.start_guests(guests := [loud, calm])
    loud.work("randread", depth=16)
    calm.work("randread", depth=4)
    figures("no policy", bare := Watched(xen, guests))
    status, screen = monitor_probe.on_a_terminal(xen, 200, "loud")
    figures("200 columns", f"\n{screen}")

    limit = "disks: {{xvda2: {{limit: {{iops: {}}}}}}}"
    configure(xen, loud=limit.format(30), calm=limit.format(500))
    figures("limits of 30 and 500", limited := Watched(xen, guests))

    calm.work("randread", depth=16)
    configure(xen, settings=HOST_WITH_MODEL, loud="io: {weight: 100}", calm="io: {weight: 300}")
    with monitor_probe.counting_waits(xen):
        time.sleep(5)
        figures("weights of 100 and 300", weighted := Watched(xen, guests))
    for guest in guests:
        guest.work("idle")
    for disk in ("xvdb", "xvdc"):
        calm.work("randread", disk, depth=1)
    figures("a qdisk and a loop device", "\n" + cli(xen, "top", "--once").stdout)
    for disk in ("xvdb", "xvdc"):
        calm.work("idle", disk)
    condition, mode, text = monitor_probe.through_the_timer(xen)
    series, counted = values(text), calm.progress().devices
    figures("the timer's file", f"{condition} {mode}, calm's own counts {counted}\n{text}")

    assert list(bare.guests) == ["loud", "calm"]
    for watched in (bare, limited, weighted):
        for name in ("loud", "calm"):
            disk = name, "xvda2"
            assert watched.disks[disk]["iops"] == pytest.approx(watched.own[disk], rel=0.1)
    assert bare.shares() == pytest.approx({"loud": 80, "calm": 20}, abs=8)
    assert 100 <= bare.disks["loud", "xvda2"]["latency_ms"] <= 220
    assert status == 0
    assert screen.index("loud") < screen.index("calm")

    assert limited.disks["loud", "xvda2"]["at_limit_percent"] >= 80
    assert limited.disks["calm", "xvda2"]["at_limit_percent"] == 0

    assert weighted.shares("wanted_percent") == {"loud": 25, "calm": 75}
    assert weighted.shares() == pytest.approx({"loud": 25, "calm": 75}, abs=5)
    assert weighted.disks["loud", "xvda2"]["weight_wait_percent"] > 50
    assert weighted.report["disks"][0]["busy_percent"] > 90

    assert (condition, mode) == ("no", "644")
    for disk in ("xvda2", "xvdb", "xvdc"):
        # The guest does not count what was in flight when a workload ended.
        assert requests(series, calm, disk) == pytest.approx(counted[disk].requests, abs=40)
    assert series['collection_success{part="settings"}'] == 1
    assert xen.run(["systemctl", "is-active", "libvirtd"], check=False).returncode
