"""The hook, with a minimum that is too much and with an io.limit."""

import pytest

from tests.fakes import kvm_host
from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.hypervisors.libvirt.inspection import Inspection

kvm = kvm_host.kvm
TOO_MUCH = "io: {weight: 400, minimum: {iops: 4501}}\n"
WHY = "sda cannot keep a minimum of 4501 IOPS: it can reserve 4500 IOPS in all"


@pytest.mark.parametrize("keys", ["", "on_failure: start\nstrict: true"])
def test_prepare_refuses_a_minimum_that_is_too_much_before_any_change(kvm, keys):
    kvm.define("db", TOO_MUCH + keys)
    kvm.host.before_write = lambda name, _: pytest.fail(f"wrote {name}")
    assert WHY in kvm.start("db")
    assert kvm.is_clean()
    (refused,) = kvm.report("status")["refused"]
    assert (refused["phase"], WHY in refused["message"]) == ("prepare", True)


def test_on_failure_start_starts_it_with_all_but_the_minimum(kvm):
    scope = kvm.boot("db", TOO_MUCH + "on_failure: start")
    assert (kvm.host.weight(scope), kvm.reservations()) == (400, {})
    assert kvm.findings("db")["io.minimum"] == ("unenforceable", WHY)


def test_a_guest_that_is_still_starting_has_its_reservation(kvm):
    for name in "ab":
        kvm.define(name, "io: {minimum: {iops: 3000}}")
    assert [kvm.hook(name, "prepare") for name in "aab"] == [0, 0, 1]
    kvm.hook("a", "release")
    assert kvm.hook("b", "prepare") == 0


def test_the_kernel_holds_no_limit_that_qemu_holds(kvm):
    kvm.define("db", "io: {limit: {iops: 900}}", on=["sda", "sdb"])
    kvm.apply()
    kvm.start("db")
    assert (kvm.host.limits, kvm.qos_targets(qos_targets.SharedLimit)) == ({}, {})


def test_the_kernel_holds_the_total_beside_a_disks_own_limit(kvm):
    kvm.host.set("sda", "size", 100 << 21)
    kvm.host.set("sdb", "size", 200 << 21)
    total = "io: {limit: {per_gib: {read_iops: 3}}, burst: {read_iops: 5000}}\n"
    kvm.define("db", total + "disks: {vda: {limit: {iops: 100}}}", on=["sda", "sdb"])
    kvm.apply()
    kvm.start("db")
    assert kvm.host.io_max(kvm.scopes["db"]) == {"sda": {"riops": 900}, "sdb": {"riops": 900}}
    assert {key: state for key, (state, _) in kvm.findings("db").items()} == {
        "io.limit": "enforced",
        "io.burst": "not-applicable",
        "disks.vda.limit": "enforced",
    }
    kvm.stop("db")
    assert kvm.is_clean()


def test_the_size_of_a_network_disk_is_asked_of_libvirt_and_survives_a_restart(kvm, monkeypatch):
    kvm.define("db", "strict: true\ndisks: {vda: {limit: {per_gib: {iops: 3}, iops: 9000}}}", on=())
    remote = "<source protocol='nbd' name='db'><host name='san'/></source><target dev='vda'/>"
    remote = f"<devices><disk type='network'><driver name='qemu'/>{remote}</disk>"
    domain = kvm.libvirt.lookupByName("db")
    kvm.libvirt.defineXML(domain.XMLDesc(0).replace("<devices>", remote))
    monkeypatch.setattr(type(domain), "blockInfo", lambda *_: [100 << 30, 0, 0])
    kvm.apply()
    assert kvm.findings("db")["disks.vda.limit.per_gib"][0] == "pending"
    assert kvm.start("db") is None
    # libvirt's test driver cannot change a running guest's limit, so only the plan shows it.
    assert "300" in kvm.run("plan", "db")[1]
    assert "disks.vda.limit.per_gib" not in kvm.findings("db")
    monkeypatch.setattr(Inspection, "live_changes", lambda _: [])
    kvm.run("apply")
    kvm.stop("db")
    kvm.apply()
    assert kvm.start("db") is None
    assert "<total_iops_sec>300<" in domain.XMLDesc(0)
    monkeypatch.setattr(type(domain), "jobInfo", lambda _: [2])
    state, reason = kvm.findings("db")["disks.vda.limit.per_gib"]
    assert state == "pending" and "backup" in reason
