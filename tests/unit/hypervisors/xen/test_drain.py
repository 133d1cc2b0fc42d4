"""The service lets through the requests that limits hold back for a guest that has stopped."""

import copy
from types import SimpleNamespace

import pytest

from tests.fakes.host import refuse
from tests.fakes.xen_host import LIMIT
from tests.fakes.xl import STOCK, Disk
from tests.unit.hypervisors.xen import weighted_dom0
from vm_iopolicy.host import hung_storage
from vm_iopolicy.host.cgroup import adjustments
from vm_iopolicy.hypervisors.xen.dom0 import drain
from vm_iopolicy.hypervisors.xen.xl import toolstack
from vm_iopolicy.util.errors import Unreachable

dom0 = weighted_dom0.dom0
WEB_DISK = "/machine.slice/xen-71/disk-51712"


@pytest.fixture
def drains(dom0, monkeypatch):
    """For each drain, the cgroups that still had a limit during it."""
    seen = []

    def sleep(_):
        seen.append({cgroup for cgroup, _ in dom0.host.limits})

    monkeypatch.setattr(drain, "time", SimpleNamespace(sleep=sleep))
    return seen


@pytest.fixture
def db(dom0, drains):
    """A guest with limits on its disk, itself and its group, beside another limited guest."""
    dom0.file("groups.d/acme.yaml", "io: {limit: {write_iops: 700}}")
    dom0.policy("group: acme\nio: {limit: {read_iops: 900}}\n" + LIMIT)
    dom0.policy(LIMIT, "web")
    dom0.create(Disk(dom0.add_volume("dm-1")), name="web", domid=71)
    guest = dom0.create(Disk(dom0.volume, script=STOCK))
    dom0.run_watcher()
    assert len(dom0.host.limits) == 4 and not drains
    return guest


def begin_unplugging(site, guest):
    site.store.update(guest.nodes["xvda"], {"online": 0, "state": 5})


def test_a_destroyed_guest_is_drained_and_no_other(dom0, db, drains):
    begin_unplugging(dom0, db)
    db.disconnect("xvda")
    dom0.run_watcher()
    assert drains == [{WEB_DISK}]


def test_a_guest_that_refuses_to_give_up_its_disk_gets_its_limits_and_caps_back(dom0, db, drains):
    file, volume = f"/sys/fs/cgroup{db.cgroup()}/io.max", dom0.host.number("dm-0")
    adjustments.apply(file, volume, "rbps=4096 wbps=max riops=20 wiops=max")
    before = copy.deepcopy(dom0.host.limits)
    begin_unplugging(dom0, db)
    dom0.run_watcher()
    assert (drains, dom0.host.limits) == ([{WEB_DISK}], before)
    assert volume not in adjustments.original_lines(file)


@pytest.mark.parametrize(
    ("flags", "count"), [("---ss-", 1), ("---sc-", 1), ("---s--", 1), ("-b----", 0), ("--p---", 0)]
)
def test_a_guest_is_drained_once_xen_says_that_it_has_stopped(dom0, db, drains, flags, count):
    before = copy.deepcopy(dom0.host.limits)
    dom0.host.states = {0: "r-----", db.domid: flags, 71: "-b----"}
    dom0.store.fire("@releaseDomain")
    dom0.run_watcher()
    assert (drains, dom0.host.limits) == ([{WEB_DISK}] * count, before)


def test_a_guest_cannot_get_a_drain_by_reconnecting(dom0, db, drains):
    db.reconnect()
    dom0.run_watcher()
    assert drains == []


def test_the_limits_on_a_hung_disk_are_not_touched(dom0, db, drains, monkeypatch):
    monkeypatch.setattr(hung_storage, "is_hung", lambda number: number == dom0.sda.number)
    drain.drain([db.domid], dom0.paths)
    assert drains == [{WEB_DISK, db.cgroup(), "/machine.slice/machine-acme.slice"}]


def test_a_write_that_fails_leaves_every_limit_in_place(dom0, db):
    before = copy.deepcopy(dom0.host.limits)
    dom0.host.before_write = refuse(
        lambda name, text: name.endswith(".slice/io.max") and "700" not in text
    )
    begin_unplugging(dom0, db)
    dom0.run_watcher()
    assert dom0.host.limits == before
    assert [event for event, _ in dom0.host.journal].count("failed") == 1


def test_new_threads_are_adopted_even_if_xl_fails(dom0, db, monkeypatch):
    def fail(*_):
        raise Unreachable("xl failed")

    monkeypatch.setattr(toolstack, "xl", fail)
    db.reconnect()
    dom0.store.fire("@releaseDomain")
    dom0.run_watcher()
    assert db.limit("dm-0") == {"riops": 500}
