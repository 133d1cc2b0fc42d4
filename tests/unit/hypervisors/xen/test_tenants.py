"""Shared limits, groups' limits, disks' weights and limits by size on Xen."""

import pytest

from tests.fakes.xl import Disk
from tests.unit.hypervisors.xen import weighted_dom0
from tests.unit.hypervisors.xen.weighted_dom0 import two_disks

dom0 = weighted_dom0.dom0
ACME = "/machine.slice/machine-acme.slice"
SECTORS_A_GIB = 1 << 21


def running(site, policy, *disks, name="db", **options):
    site.policy(policy, name)
    domain = site.create(*disks, name=name, **options)
    site.apply()
    return domain


def test_the_total_lies_above_all_threads_on_every_physical_disk(dom0):
    policy = "io: {limit: {read_iops: 900, request_size: 4K}, burst: {read_iops: 2000}}\n"
    db = running(dom0, policy + "disks: {xvda: {limit: {read_iops: 100}}}", *two_disks(dom0))
    held = {"riops": 900, "rbps": 900 * 4096}
    assert dom0.host.io_max(db.cgroup()) == {"sda": held, "sdb": held}
    assert db.limit("dm-0") == {"riops": 100}
    assert dom0.findings() == {
        "io.limit": ("enforced", "large requests are limited by their bandwidth"),
        "io.burst": (
            "not-applicable",
            "the kernel enforces this guest's io.limit, and does not support bursts",
        ),
        "disks.xvda.limit": ("enforced", ""),
    }
    dom0.policy("{}")
    dom0.apply()
    assert (dom0.host.limits, dom0.leftovers()) == ({}, [])


def test_a_groups_limit_stays_until_its_last_member_has_left(dom0):
    dom0.file("groups.d/acme.yaml", "io: {limit: {write_iops: 700}}")
    web = running(dom0, "group: acme", name="web", domid=8)
    db = running(dom0, "group: acme")
    assert (db.cgroup(), dom0.states()["group.limit"]) == (f"{ACME}/xen-7", "enforced")
    assert dom0.report("status")["host"] == []
    web.destroy()
    assert dom0.host.io_max(ACME) == {"sda": {"wiops": 700}}
    dom0.policy("{}")
    dom0.apply()
    assert (dom0.host.limits, dom0.leftovers()) == ({}, [])


@pytest.mark.parametrize(
    ("qdisk", "held", "state"), [("", 5, "enforced"), ("raw", 20, "unenforceable")]
)
def test_a_disks_weight_holds_on_its_physical_disk_unless_it_could_freeze_qemu(
    dom0, qdisk, held, state
):
    xvda, xvdb = two_disks(dom0)
    xvdb.qdisk, xvdb.direct = qdisk, True
    db = running(dom0, "io: {weight: 400}\ndisks: {xvdb: {weight: 5}}", xvda, xvdb)
    assert dom0.host.weights(db.cgroup()) == {"default": 400, "sdb": held}
    assert dom0.states() == {"io.weight": "enforced", "disks.xvdb.weight": state}
    dom0.policy("io: {weight: 400}")
    dom0.apply()
    assert dom0.host.weights(db.cgroup()) == {"default": 400}


def test_limits_per_gib_follow_growing_volumes(dom0):
    disks = two_disks(dom0)
    dom0.host.set("dm-0", "size", 10 * SECTORS_A_GIB)
    dom0.host.set("dm-1", "size", 50 * SECTORS_A_GIB)
    each = "disks: {'*': {limit: {per_gib: {read_iops: 3}, floor: {read_iops: 100}}}}\n"
    db = running(dom0, each + "io: {limit: {per_gib: {write_iops: 2}}}", *disks)
    assert (db.limit("dm-0"), db.limit("dm-1", "xvdb")) == ({"riops": 100}, {"riops": 150})
    assert dom0.host.io_max(db.cgroup())["sda"] == {"wiops": 120}
    dom0.host.set("dm-0", "size", 100 * SECTORS_A_GIB)
    dom0.apply()
    assert db.limit("dm-0") == {"riops": 300}
    assert dom0.host.io_max(db.cgroup())["sda"] == {"wiops": 300}


@pytest.mark.parametrize(
    ("form", "iops", "per_gib"), [("qcow2", 120, None), ("vhd", 9000, "unenforceable")]
)
def test_an_image_has_the_size_in_its_header_or_else_the_ceiling(dom0, form, iops, per_gib):
    (dom0.images / "db.img").write_bytes(b"QFI\xfb" + bytes(20) + (40 << 30).to_bytes(8, "big"))
    policy = "disks: {xvda: {limit: {per_gib: {read_iops: 3}, read_iops: 9000}}}"
    db = running(dom0, policy, Disk(dom0.image, qdisk=form, direct=True))
    assert dom0.host.limit(db.qemu, "sda") == {"riops": iops}
    assert dom0.states().get("disks.xvda.limit.per_gib") == per_gib


def test_guests_with_no_policy_are_adopted_on_a_disk_with_a_latency_target(dom0):
    on_sda, on_sdb = two_disks(dom0)
    early = dom0.create(on_sda, name="early", domid=1)
    elsewhere = dom0.create(on_sdb, name="elsewhere", domid=2)
    dom0.file("host.yaml", f"disks: {{{dom0.host.node('sda')}: {{latency: 2ms}}}}")
    dom0.apply()
    assert early.weight() == 100
    dom0.run_watcher()
    late = dom0.create(name="late", domid=3)
    dom0.run_watcher()
    assert (late.weight(), elsewhere.cgroups()) == (100, {""})
    assert dom0.run("revert")[0] == 0
    assert dom0.leftovers() == []


def test_a_weight_on_an_uncalibrated_disk_refuses_no_start(dom0):
    dom0.policy("disks: {'*': {weight: 300}}")
    assert dom0.create(*two_disks(dom0, calibrated=False)).error is None
