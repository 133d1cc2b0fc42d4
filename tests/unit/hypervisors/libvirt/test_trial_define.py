"""libvirt tries an edited definition before it is stored."""

import libvirt
import pytest

from tests.fakes.kvm_host import kvm  # noqa: F401
from tests.unit.hypervisors.libvirt.xml_bench import at

NO_MOUNT = "hugetlbfs filesystem is not mounted"
POLICY = "hugepages: 2M\ndisks: {vda: {discard: unmap, limit: {iops: 50}}}"


@pytest.fixture
def site(kvm, monkeypatch):  # noqa: F811
    """The test driver builds no command line, so `objects` stands in for the QEMU driver."""

    def to_native(_connection, _format, xml):
        kvm.tried.append(xml)
        if objection := kvm.objects(xml):
            raise libvirt.libvirtError(objection)

    kvm.tried, kvm.objects = [], lambda xml: "<hugepages>" in xml and NO_MOUNT
    kvm.stored = lambda: kvm.libvirt.lookupByName("db").XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE)
    monkeypatch.setattr(libvirt.virConnect, "domainXMLToNative", to_native)
    return kvm


def test_a_setting_that_libvirt_rejects_is_left_out_and_the_rest_is_stored(site):
    site.define("db", POLICY)
    assert NO_MOUNT in site.apply("db")
    assert at(site.stored(), "//hugepages") == []
    assert at(site.stored(), "//driver/@discard | //total_iops_sec/text()") == ["unmap", "50"]
    state, reason = site.findings("db")["hugepages"]
    assert (state, reason.endswith(NO_MOUNT)) == ("unenforceable", True)
    assert "nothing more can be applied" in site.run("apply", "db")[1]


def test_a_running_guest_is_not_promised_it_for_the_next_start(site):
    site.boot("db", "hugepages: 2M")
    site.apply("db")
    assert site.findings("db")["hugepages"][0] == "unenforceable"


def test_it_is_stored_once_libvirt_accepts_it_and_then_not_tried_again(site):
    site.define("db", POLICY)
    site.apply("db")
    site.objects = lambda xml: None
    site.apply("db")
    assert len(at(site.stored(), "//hugepages")) == 1
    site.tried.clear()
    assert site.findings("db")["hugepages"][0] == "pending"
    assert site.tried == []


def test_settings_that_are_acceptable_only_together_are_both_stored(site):
    def objects(xml):
        is_mixed = "cache='writeback' io='native'" in xml
        return (is_mixed and "native needs no cache") or ("<hugepages>" in xml and NO_MOUNT)

    site.objects = objects
    site.define("db", "hugepages: 2M\ndisks: {vda: {cache: writeback, aio: threads}}", aio="native")
    site.apply("db")
    assert at(site.stored(), "//driver/@cache | //driver/@io") == ["writeback", "threads"]


def test_a_definition_that_fails_the_trial_without_our_edits_gets_them(site):
    site.objects = lambda xml: "the storage pool is not active"
    site.define("db", POLICY)
    site.apply("db")
    assert len(at(site.stored(), "//hugepages")) == 1


def test_the_trial_has_no_interface_for_libvirt_to_create(site):
    site.define("db", POLICY)
    nic = "<interface type='ethernet'><script path='/etc/qemu-ifup'/></interface>"
    site.libvirt.defineXML(site.stored().replace("</devices>", f"{nic}</devices>"))
    site.apply("db")
    assert {len(at(xml, "//interface")) for xml in site.tried} == {0}
    assert len(at(site.stored(), "//interface")) == 1


def test_a_guest_that_numad_places_is_tried_without_numad(site):
    rejects = site.objects
    site.objects = lambda xml: "Advice from numad is needed" if "auto" in xml else rejects(xml)
    site.define("db", POLICY)
    site.libvirt.defineXML(site.stored().replace("placement='static'", "placement='auto'"))
    assert NO_MOUNT in site.apply("db")
    assert at(site.stored(), "//@placement") == ["auto", "auto"]
