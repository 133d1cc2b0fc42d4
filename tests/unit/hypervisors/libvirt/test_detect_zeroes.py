"""disks.DISK.detect_zeroes, a key that has a row in the table of settings and no code."""

import pytest

from tests.fakes import kvm_host
from tests.unit.hypervisors.libvirt.xml_bench import Bench, at, disk, domain
from tests.unit.hypervisors.libvirt.xml_oracle import meaning, objections, through_libvirt
from tests.unit.hypervisors.xen import conftest as xen_fixtures
from tests.unit.importer import hand_made
from vm_iopolicy.hypervisors.libvirt.settings import render

kvm = kvm_host.kvm
site = xen_fixtures.site

KEY, ATTRIBUTE = "disks.vda.detect_zeroes", "//driver/@detect_zeroes"
NEEDS_DISCARD = "detect_zeroes: unmap needs discard: unmap"


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


def policy(value, more=""):
    return f"disks: {{'*': {{detect_zeroes: {value}, {more}}}}}"


@pytest.mark.parametrize("own", ["", "detect_zeroes='on'", "detect_zeroes='off'"])
@pytest.mark.parametrize(
    ("value", "written"),
    [("off", "off"), ("on", "on"), ("unmap", "unmap"), ("false", "off"), ("true", "on")],
)
def test_it_is_written_and_the_original_is_restored(bench, own, value, written):
    xml = through_libvirt(hand_made_domain(f"discard='unmap' {own}"))
    rendered = through_libvirt(bench.render(xml, policy(value)))
    assert objections(rendered) == [] and at(rendered, ATTRIBUTE) == [written]
    assert meaning(bench.render(rendered, None)) == meaning(xml)


def hand_made_domain(driver):
    source = "<source file='/srv/a.img'/>"
    return domain(disk(driver=driver, inside=source)).replace("type='kvm'", "type='test'")


@pytest.mark.parametrize(
    ("own", "also", "works"),
    [
        ("", "", False),
        ("discard='ignore'", "", False),
        ("discard='unmap'", "discard: ignore", False),
        ("discard='unmap'", "", True),
        ("discard='ignore'", "discard: unmap", True),
    ],
)
def test_unmap_needs_discard_from_the_policy_or_the_definition(bench, own, also, works):
    xml, text = domain(disk(driver=own)), policy("unmap", also)
    expected = ("enforced", "") if works else ("unenforceable", NEEDS_DISCARD)
    assert bench.state_of(xml, text, KEY) == expected
    assert at(bench.render(xml, text), ATTRIBUTE) == ["unmap"] * works


@pytest.mark.parametrize(
    "device", [disk("sda", bus="scsi", device="lun", kind="block"), disk("sda", kind="vhostuser")]
)
def test_it_does_not_apply_where_qemu_does_not_see_the_data(bench, device):
    state, _ = bench.state_of(domain(device), policy("on"), "disks.sda.detect_zeroes")
    assert state == "not-applicable"
    assert at(bench.render(domain(device), policy("on")), ATTRIBUTE) == []


@pytest.mark.parametrize("use", [render.RUNNING, render.ARRIVING])
def test_a_guest_that_runs_or_arrives_keeps_its_value_and_the_undo_record(bench, use):
    xml = bench.render(domain(disk()), policy("on"))
    for later in (policy("off"), None):
        assert bench.render(xml, later, use) == xml
    assert at(bench.render(domain(disk()), policy("on"), use), ATTRIBUTE) == []


def test_the_undo_record_is_not_in_the_element_that_0_4_0_reads(bench):
    rendered = through_libvirt(
        bench.render(hand_made_domain(""), policy("unmap", "discard: unmap"))
    )
    names = "//*[namespace-uri()='urn:vm-iopolicy:originals{}']/@name"
    assert at(rendered, names.format("")) == ["disk/vda/discard"]
    assert at(rendered, names.format(":2")) == ["disk/vda/detect_zeroes"]


def test_a_running_guest_drops_the_undo_record_of_a_disk_that_it_no_longer_has(kvm):
    kvm.define("db", policy("on"))
    kvm.apply()
    guest = kvm.libvirt.lookupByName("db")
    hand_made.redefine(kvm, guest, "dev='vda'", "dev='vdb'")
    kvm.policy("db", "")
    assert kvm.start("db") is None
    assert at(guest.XMLDesc(0), "//metadata/*/*/@name") == ["disk/vda/detect_zeroes"]
    kvm.apply()
    assert at(guest.XMLDesc(0), "//metadata/*") == []


def test_it_waits_for_a_restart_and_revert_takes_it_back(kvm):
    kvm.boot("db", "")
    kvm.policy("db", policy("unmap", "discard: unmap"))
    kvm.apply()
    assert kvm.findings("db")[KEY][0] == "pending"
    kvm.stop("db")
    assert kvm.start("db") is None
    assert kvm.findings("db")[KEY] == ("enforced", "")
    kvm.stop("db")
    assert kvm.run("revert", "db")[0] == 0
    assert at(kvm.libvirt.lookupByName("db").XMLDesc(0), f"{ATTRIBUTE} | //metadata/*") == []


def test_unmap_is_pending_while_the_running_guest_has_no_discard(kvm):
    kvm.define("db", "")
    hand_made.redefine(kvm, kvm.libvirt.lookupByName("db"), "io=", "detect_zeroes='unmap' io=")
    assert kvm.start("db") is None
    kvm.policy("db", policy("unmap", "discard: unmap"))
    kvm.apply()
    state, reason = kvm.findings("db")[KEY]
    assert state == "pending" and reason.startswith(NEEDS_DISCARD)


def test_import_takes_it_unless_libvirt_ignores_it(kvm):
    hand_made.define(kvm, "discard='unmap' detect_zeroes='unmap'", "detect_zeroes='unmap'")
    document, left_out = hand_made.outcome(kvm)
    assert document == {"disks": {"vda": {"discard": "unmap", "detect_zeroes": "unmap"}}}
    assert NEEDS_DISCARD in left_out["disks.vdb.detect_zeroes"]


def test_on_xen_it_is_unenforceable_and_the_config_is_not_edited(site):
    config = site.config(f"script=block-iopolicy,phy:{site.volume},xvda,w")
    before = config.read_text()
    site.policy("strict: true\n" + policy("on"))
    site.run("apply")
    assert config.read_text() == before
    message = "disks.xvda.detect_zeroes is unenforceable"
    assert message in site.run("render", str(config))[2]
    assert message in site.create().error
