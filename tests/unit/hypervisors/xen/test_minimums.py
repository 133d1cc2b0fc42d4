"""Minimums at a Xen guest's start and reboot. sda can reserve 4500 IOPS."""

import pytest

from tests.fakes.xl import Disk
from tests.unit.hypervisors.xen import weighted_dom0
from tests.unit.hypervisors.xen.weighted_dom0 import reserved

dom0 = weighted_dom0.dom0
MINIMUM = "io: {minimum: {iops: 3000}}\n"


@pytest.fixture
def db(dom0):
    dom0.policy(MINIMUM)
    return dom0.create()


@pytest.mark.parametrize("target", ["volume", "image"])
def test_a_start_is_refused_until_the_disk_has_enough_to_reserve(dom0, db, target):
    dom0.policy(MINIMUM, "web")
    disk = Disk(getattr(dom0, target))
    refused = dom0.create(disk, name="web", domid=8)
    assert "web: sda cannot keep a minimum of 3000 IOPS" in refused.error
    assert (reserved(dom0), dom0.host.loops) == ([("db", 3000)], {})
    db.destroy()
    assert dom0.create(disk, name="web", domid=9).error is None
    assert reserved(dom0) == [("web", 3000)]


def test_on_failure_start_leaves_only_the_minimum_out(dom0, db):
    dom0.policy("on_failure: start\nio: {weight: 300, minimum: {iops: 3000}}", "web")
    web = dom0.create(name="web", domid=8)
    dom0.run_watcher()
    assert (web.error, web.weight(), reserved(dom0)) == (None, 300, [("db", 3000)])
    assert dom0.states("web") == {"io.minimum": "unenforceable", "io.weight": "enforced"}


def test_a_guest_that_reboots_does_not_count_twice(dom0, db):
    again = dom0.create(domid=8, uuid=db.uuid)
    dom0.policy("io: {minimum: {iops: 1500}}", "web")
    assert (again.error, dom0.create(name="web", domid=9).error) == (None, None)
    db.destroy()
    dom0.run_watcher()
    assert reserved(dom0) == [("db", 3000), ("web", 1500)]
    assert (again.weight(), dom0.states()) == (100, {"io.minimum": "enforced"})


def test_plan_counts_guests_that_are_only_configs(dom0):
    for name in ("db", "web"):
        dom0.policy(MINIMUM, name)
        dom0.config(f"phy:{dom0.volume},xvda,w", name=name)
    db, web = dom0.report("plan")["domains"]
    assert (db["error"], web["error"].endswith("has reserved 3000 for db")) == (None, True)


def test_a_running_guest_that_asks_too_much_can_still_get_a_device(dom0):
    dom0.policy("io: {minimum: {iops: 1000}}")
    db = dom0.create()
    dom0.policy("io: {minimum: {iops: 9000}}")
    dom0.apply()
    db.add_nic()
    db.plug(Disk(dom0.add_volume("dm-1"), "xvdb"))
    assert (db.error, reserved(dom0)) == (None, [("db", 1000)])
