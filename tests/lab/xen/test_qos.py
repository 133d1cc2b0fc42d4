"""Limits for tiers and minimums, on Xen."""

import pytest

from tests.lab.harness.observe import HOST_WITH_MODEL, configure, states, status
from tests.lab.harness.volumes_probe import path_of, rates


def test_limits_for_tiers(xen, figures):
    guest = xen.guest("tier", {"xvda2": "randmixed", "xvdb": "randmixed"}, disks=["xvda2", "xvdb"])
    configure(xen, tier="io: {limit: {per_gib: {iops: 320}}}")
    guest.start()
    disks = [path_of(guest, 0), path_of(guest, 1)]
    found = rates(xen, disks, 20, settle=12)
    figures("io.limit of 320 a GiB, on 128 MiB", found)
    assert found.total == pytest.approx(40, rel=0.05)
    assert states(guest) == {"io.limit": "enforced"}

    guest.work("idle", "xvdb")
    guest.work("randread", "xvda2")
    configure(xen, tier="disks: {xvda2: {limit: {per_gib: {iops: 160}, floor: {iops: 30}}}}")
    found = rates(xen, disks, 12, settle=6)
    figures("a floor of 30", found)
    assert found.total == pytest.approx(30, rel=0.05)
    assert not xen.run("cat /sys/fs/cgroup/machine.slice/xen-*/io.max").stdout


def test_a_minimum_that_the_disk_cannot_reserve_is_refused(xen):
    first, second = xen.guest("first", nics=1), xen.guest("second", nics=1)
    minimum = "io: {minimum: {iops: 50}}"
    configure(xen, settings=HOST_WITH_MODEL, first=minimum, second=minimum)
    first.start()
    refused = second.create(wait=False, check=False)
    assert refused.returncode
    assert "second" in [each["domain"] for each in status(xen)["refused"]]
    first.reboot()
    first.wait_for_progress()
    xen.wait_until("vm-iopolicy status first", "its minimum", 60)
    assert states(first) == {"io.minimum": "enforced"}
