"""What the host holds for no guest: latency targets, and groups that have jobs."""

import pytest

from tests.fakes import kvm_host
from tests.fakes.kvm_host import ACME

kvm = kvm_host.kvm


def target(kvm):
    qos = kvm.host.cost("qos", kvm.sda)
    return (qos["rlat"], qos["wlat"]) if qos.get("enable") == "1" else None


def test_a_latency_target_needs_no_guest_and_goes_with_its_line(kvm):
    kvm.disks(sda="{latency: 2ms}")
    assert kvm.host_findings()["sda", "latency"][0] == "drifted"
    kvm.apply()
    assert (target(kvm), kvm.host.cost("qos", kvm.sdb)) == (("2000", "2000"), {})
    assert kvm.host_findings() == {("sda", "latency"): ("enforced", "iocost on sda")}
    assert kvm.run("apply")[1] == "the policy is already in force\n"
    kvm.disks()
    kvm.apply()
    assert kvm.is_clean()


def test_revert_lasts_until_an_apply_of_everything(kvm):
    kvm.disks(sda="{latency: 2ms}")
    kvm.define("db", "{}")
    kvm.apply()
    kvm.run("revert", "db")
    assert target(kvm) == ("2000", "2000")
    assert kvm.run("revert")[0] == 0
    kvm.apply("db")
    assert kvm.is_clean()
    assert kvm.host_findings()["sda", "latency"] == ("pending", "reverted until the next apply")
    kvm.apply()
    assert target(kvm) == ("2000", "2000")


def test_removing_the_package_restores_everything(kvm):
    kvm.disks(sda="{latency: 2ms}")
    kvm.file("groups.d/acme.yaml", "io: {weight: 30, limit: {iops: 800}}")
    kvm.host.unit("backup.service", "acme")
    kvm.apply()
    assert kvm.report("revert", "--for-removal")["remaining"] == []
    assert kvm.is_clean()


@pytest.mark.parametrize(
    ("entry", "why"),
    [
        (
            "{latency: 2ms, controller: iocost}",
            "sdc has no I/O controller; run: vm-iopolicy calibrate sdc",
        ),
        (
            "{latency: 2ms, controller: bfq}",
            "a latency target needs iocost, but host.yaml says controller: bfq",
        ),
        (
            "{latency: 2ms, controller: off}",
            "a latency target needs iocost, but host.yaml says controller: off",
        ),
    ],
)
def test_a_target_without_iocost_is_unenforceable(kvm, entry, why):
    kvm.host.drive("sdc")
    kvm.disks(sdc=entry)
    assert kvm.apply() == f"this host: warning: sdc: latency is unenforceable ({why})\n"
    assert kvm.is_clean()


def test_a_group_has_its_weight_and_limit_everywhere_while_it_has_a_job(kvm):
    sdc = kvm.host.drive("sdc")
    kvm.file("groups.d/acme.yaml", "io: {weight: 30, limit: {read_iops: 800}}")
    kvm.apply()
    assert kvm.is_clean()
    job = kvm.host.unit("backup.service", "acme", with_io=False)
    kvm.apply()
    assert (kvm.host.weight(ACME), kvm.host.accounting) == (30, {"backup.service": "yes"})
    assert kvm.host.io_max(ACME) == {name: {"riops": 800} for name in ("sda", "sdb", "sdc")}
    assert kvm.host.cost("qos", sdc) == {}
    assert kvm.host_findings() == {
        ("acme", "io.weight"): ("enforced", "iocost on sda, iocost on sdb"),
        ("acme", "io.limit"): ("enforced", ""),
    }
    kvm.host.stop_unit(job)
    kvm.apply()
    assert kvm.is_clean()


def test_a_job_that_ends_leaves_a_members_part_in_place(kvm):
    kvm.file("groups.d/acme.yaml", "io: {weight: 30, limit: {read_iops: 800}}")
    kvm.boot("db", "", "acme")
    job = kvm.host.unit("backup.service", "acme")
    kvm.apply()
    assert kvm.host.io_max(ACME).keys() == {"sda", "sdb"}
    kvm.host.stop_unit(job)
    kvm.apply()
    assert (kvm.host.weight(ACME), kvm.host.io_max(ACME)) == (30, {"sda": {"riops": 800}})
    assert kvm.host_findings() == {}


def test_deleting_a_groups_file_frees_its_job(kvm):
    kvm.file("groups.d/acme.yaml", "io: {weight: 30, limit: {iops: 800}}")
    kvm.host.unit("backup.service", "acme")
    kvm.apply()
    (kvm.etc / "groups.d/acme.yaml").unlink()
    kvm.apply()
    assert kvm.host.accounting == {"backup.service": "no"}
    assert kvm.is_clean()


def test_a_job_leaves_a_disk_to_its_running_guests_classes(kvm):
    kvm.file("groups.d/acme.yaml", "io: {weight: 30}")
    kvm.boot("db", "io: {class: realtime}")
    kvm.host.unit("backup.service", "acme")
    assert "sda ranks its guests by I/O class" in kvm.apply()
    assert (target(kvm), kvm.host.cost("qos", kvm.sdb)["enable"]) == (None, "1")
    assert kvm.findings("db")["io.class"][0] == "enforced"


def test_a_groups_first_job_on_bfq_has_its_weight_at_once(kvm):
    kvm.disks(sda="{controller: bfq}")
    kvm.file("groups.d/acme.yaml", "io: {weight: 500}")
    kvm.host.unit("backup.service", "acme")
    kvm.apply()
    assert kvm.host.weights(ACME, "io.bfq.weight").get("sda") == 500


def test_plan_does_not_call_turning_iocost_on_nothing(kvm):
    kvm.disks(sda="{latency: 2ms}")
    out = kvm.run("plan")[1]
    assert "iocost on sda" in out and "nothing to change" not in out
