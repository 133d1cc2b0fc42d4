import pytest

from tests.unit.doctor.hosts import disk
from vm_iopolicy.monitor import status_report
from vm_iopolicy.util.errors import Unreachable

WEIGHT = "io: {weight: 50}"


@pytest.fixture
def uncalibrated(kvm):
    kvm.host.drive("sdc")
    for name in ("db", "web"):
        kvm.guest(name, disk(kvm.volume_on(name, "sdc")))
    return kvm


def test_a_weight_on_an_uncalibrated_disk_is_answered_with_calibrate(uncalibrated):
    assert uncalibrated.doctor().cases == {}
    uncalibrated.policy("db", WEIGHT)
    seen = uncalibrated.doctor()
    assert (seen.status, seen.cases) == (
        0,
        {"uncalibrated": ["db: io.weight has no effect on sdc"]},
    )
    output = uncalibrated.run("doctor")[1]
    assert "`vm-iopolicy calibrate sdc`" in output
    assert "2 guests: 1 warning;" in output
    assert uncalibrated.doctor("web").cases == {}


def test_calibrate_is_not_suggested_where_it_would_not_help(uncalibrated):
    uncalibrated.policy("db", WEIGHT)
    uncalibrated.disks(sdc="{controller: 'off'}")
    cases = uncalibrated.doctor().cases
    assert list(cases) == ["not-enforced"]
    assert cases["not-enforced"][0].startswith("db: io.weight is unenforceable (sdc ")


def test_drift_is_reported_but_an_edit_that_waits_is_not(kvm):
    kvm.file("host.yaml", "apply: manual")
    kvm.guest("db")
    kvm.policy("db", "disks: {vda: {discard: unmap}}")
    kvm.apply()
    kvm.policy("db", "disks: {vda: {discard: ignore}}")
    assert kvm.report("status")["waiting"]
    assert kvm.doctor().results["not-enforced"] == "passed"
    kvm.libvirt.defineXML(kvm.libvirt.lookupByName("db").XMLDesc(0).replace("discard='unmap'", ""))
    finding = kvm.doctor().finding("not-enforced")
    assert finding["cases"][0]["detail"].startswith("disks.vda.discard is drifted")
    assert "`vm-iopolicy apply`" in finding["remedy"]


def test_a_domain_that_cannot_be_examined_does_not_pass(kvm, monkeypatch):
    def fail(_):
        raise Unreachable("its QEMU does not answer")

    kvm.guest("db")
    kvm.policy("db", WEIGHT)
    monkeypatch.setattr(status_report, "all_warnings", fail)
    assert kvm.doctor().unchecked == {"not-enforced": "db: its QEMU does not answer"}


@pytest.mark.parametrize("hold", ["pause", "manual"])
def test_an_edit_that_nothing_has_read_yet_is_not_drift_if_it_must_wait(kvm, hold):
    kvm.file("host.yaml", "apply: manual" if hold == "manual" else "apply: auto")
    kvm.guest("db")
    kvm.policy("db", "disks: {vda: {discard: unmap}}")
    kvm.apply()
    if hold == "pause":
        assert kvm.run("pause")[0] == 0
    kvm.policy("db", "disks: {vda: {discard: ignore}}")
    assert kvm.doctor().results["not-enforced"] == "passed"
