import pytest

from tests.unit.doctor.hosts import disk
from vm_iopolicy.host.block import direct_io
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
    uncalibrated.apply()
    seen = uncalibrated.doctor()
    assert (seen.status, seen.cases) == (0, {"uncalibrated": ["db: sdc has no model"]})
    output = uncalibrated.run("doctor")[1]
    assert "`vm-iopolicy calibrate sdc`" in output
    assert "2 guests: 1 note;" in output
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


def test_calibrate_is_not_suggested_for_a_disk_that_is_to_stay_steered(uncalibrated):
    uncalibrated.policy("db", WEIGHT)
    uncalibrated.disks(sdc="{controller: throttle}")
    uncalibrated.apply()
    assert uncalibrated.doctor().cases == {}


@pytest.mark.parametrize("storage", ["nfs", "raid5"])
def test_a_weight_on_shared_storage_leaves_the_check_ok(kvm, storage):
    place = getattr(kvm.host, storage)()
    for name in ("db", "web"):
        if storage == "nfs":
            (place / name).touch()
        kvm.guest(name, disk(place / name if storage == "nfs" else kvm.volume_on(name, "md0")))
    kvm.policy("db", WEIGHT)
    kvm.apply()
    assert kvm.doctor().cases == {}
    assert kvm.run("status", "--check")[0] == 0


def test_entries_that_match_nothing_or_the_same_datastore_are_reported(kvm):
    folder = kvm.host.nfs()
    (folder / "db").touch()
    kvm.guest("db", disk(folder / "db"))
    entries = f"a: {{match: [{folder}]}}, b: {{match: ['nfs://filer', /mnt/typo]}}"
    kvm.file("host.yaml", f"datastores: {{{entries}}}")
    findings = [
        each for each in kvm.report("doctor")["findings"] if each["id"] == "datastore-entry"
    ]
    assert {case["detail"] for each in findings for case in each["cases"]} == {
        "b: nfs://filer already belongs to the entry a",
        "b: no guest's disk is on /mnt/typo",
    }


def test_direct_io_is_not_advised_where_it_would_be_unenforceable(kvm, monkeypatch):
    (kvm.images / "db").touch()
    kvm.guest("db", disk(kvm.images / "db", driver="cache='writeback' iothread='1'"))
    assert "cache-writeback" in kvm.doctor().cases
    monkeypatch.setattr(direct_io, "read_obstacle", lambda path: "it has no direct I/O")
    assert "cache-writeback" not in kvm.doctor().cases
