"""What was there before comes back, unless someone has changed it or built on ours."""

import json

import pytest

from tests.unit.hypervisors.libvirt import xml_oracle
from tests.unit.hypervisors.libvirt.xml_bench import (
    Bench,
    at,
    disk,
    domain,
    edited,
    iotune,
    limits,
    nic,
    sample,
)
from vm_iopolicy.hypervisors.libvirt import NAMESPACE
from vm_iopolicy.hypervisors.libvirt.settings import render
from vm_iopolicy.hypervisors.libvirt.xml import originals
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.policy.runtime import setting_table
from vm_iopolicy.util.errors import Refused

RATE = "network: {'*': {egress: 1MB/s}}"


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


def outbound(average):
    return f"<bandwidth><outbound average='{average}'/></bandwidth>"


def with_metadata(inside, version="version='1'"):
    ours = f"<o:originals xmlns:o='{NAMESPACE}' {version}>\n{inside}</o:originals>"
    return domain(disk(), f"<metadata>{ours}</metadata>")


def test_format_version_1_is_still_restored(bench):
    restored = bench.render(sample("originals-v1.xml"), None)
    assert at(restored, "//metadata | //cputune | //memoryBacking/source | //outbound") == []
    assert at(restored, "//driver") == [
        {"name": "qemu", "cache": "writeback", "io": "threads", "iothread": "7"}
    ]
    assert limits(restored) == {"read_bytes_sec": "9"}
    assert at(restored, "//page/@size | /*/iothreads/text()") == ["2048", "2"]
    assert at(restored, "//iothread") == [{"id": "7", "thread_pool_max": "8"}]
    assert at(restored, "//inbound") == [{"average": "10", "peak": "20"}]
    assert at(restored, "//partition/text()") == ["/machine"]


def test_format_version_1_needs_no_redefinition_under_its_policy(bench):
    xml = sample("originals-v1.xml")
    policy = """
        group: acme
        hugepages: 1G
        iothreads: {count: 1, cpus: 2-3}
        disks: {vda: {cache: none, aio: native, discard: unmap, limit: {iops: 500}}}
        network: {net0: {egress: 100Mbit/s, ingress: 1Gbit/s}}
    """
    assert not bench.revise(xml, policy).alters(Definition(xml))


def test_the_fragment_for_a_running_guest_reads_back():
    entries = originals.stored(Definition(sample("originals-v1.xml")))
    element = originals.fragments(Definition(domain()), entries)[NAMESPACE]
    element = element.replace("<originals", f"<originals xmlns='{NAMESPACE}'")
    assert originals.stored(Definition(domain(head=f"<metadata>{element}</metadata>"))) == entries
    assert originals.fragments(Definition(sample("originals-v1.xml")), {}) == {NAMESPACE: None}
    assert originals.fragments(Definition(domain()), {}) == {}


def test_a_slot_that_is_newer_than_0_4_0_is_kept_in_a_second_element(monkeypatch):
    monkeypatch.setitem(setting_table.SLOTS, ("disk", "novel"), setting_table.Slot("disk", "novel"))
    entry, definition = originals.SlotOriginal(None, "unmap"), Definition(domain(disk()))
    entries = {"disk/vda/discard": entry, "disk/vda/novel": entry}
    originals.write(definition, entries)
    for namespace, slot in zip(originals.PREFIXES, entries, strict=True):
        assert at(definition.xml(), f"//*[namespace-uri()='{namespace}']/@name") == [slot]
    assert originals.stored(Definition(definition.xml())) == entries
    only_old = {"disk/vda/discard": entry}
    assert originals.fragments(definition, only_old) == {originals.SECOND_NAMESPACE: None}
    originals.write(definition, {})
    assert definition.xml() == Definition(domain(disk())).xml()


def test_a_value_that_someone_has_changed_stays(bench):
    xml = bench.render(domain(disk()), "disks: {vda: {cache: none, discard: unmap}}")
    restored = bench.render(edited(xml, "cache='none'", "cache='unsafe'"), None)
    assert at(restored, "//driver | //metadata") == [{"name": "qemu", "cache": "unsafe"}]


def test_a_clone_with_new_addresses_has_the_same_originals(bench):
    xml = bench.render(domain(nic("01", outbound(1)) + nic("02", outbound(2))), RATE)
    clone = xml.replace("address='52:54:00", "address='52:54:99")
    assert at(bench.render(bench.render(clone, RATE), None), "//@average") == ["1", "2"]


def test_unplugging_an_interface_leaves_the_others_their_originals(bench):
    xml = bench.render(domain(nic("01", outbound(1)) + nic("02", outbound(2))), RATE)
    unplugged = edited(xml, nic("01", outbound(1000)), "")
    assert at(bench.render(unplugged, None), "//@average") == ["2"]


def test_a_new_interface_inherits_nothing_from_the_one_it_replaces(bench):
    xml = bench.render(domain(nic("01", outbound(1))), RATE)
    replaced = bench.render(edited(xml, nic("01", outbound(1000)), nic("02")), RATE, render.RUNNING)
    assert at(bench.render(replaced, None), "//bandwidth") == []


def test_an_unplugged_disk_is_forgotten(bench):
    policy = "disks: {'*': {cache: none}}"
    xml = edited(bench.render(domain(disk()), policy), disk(driver="cache='none'"), "")
    assert at(bench.render(xml, policy), "//metadata") == []


def test_our_direct_cache_stays_while_their_native_aio_needs_it(bench):
    xml = bench.render(domain(disk()), "disks: {vda: {cache: none}}")
    kept = bench.render(edited(xml, "cache='none'", "cache='none' io='native'"), None)
    assert at(kept, "//@cache") == ["none"]
    assert at(bench.render(edited(kept, " io='native'", ""), None), "//@cache") == []


def test_native_aio_does_not_come_back_beside_their_host_cache(bench):
    xml = bench.render(
        domain(disk(driver="cache='none' io='native'")), "disks: {vda: {aio: threads}}"
    )
    assert at(bench.render(edited(xml, "'none'", "'unsafe'"), None), "//@io") == ["threads"]


@pytest.mark.parametrize("use", [render.STORED, render.ARRIVING])
@pytest.mark.parametrize(
    "setting",
    ["iothreadpin iothread='2' cpuset='1'", "iothreadsched iothreads='2' scheduler='idle'"],
)
def test_our_threads_stay_while_their_setting_names_one(bench, setting, use):
    xml = bench.render(domain(), "iothreads: {count: 3}")
    built_on = edited(xml, "<devices", f"<cputune><{setting}/></cputune><devices")
    assert at(bench.render(built_on, None, use), "/*/iothreads/text()") == ["2"]


def test_our_limit_stays_once_another_disk_has_joined_its_group(bench):
    xml = domain(disk(inside=iotune(total_iops_sec=1, group_name="g")))
    joiner = disk("vdb", inside=iotune(total_iops_sec=5, group_name="g"))
    joined = edited(
        bench.render(xml, "disks: {vda: {limit: {iops: 5}}}"), "</devices>", joiner + "</devices>"
    )
    assert at(bench.render(joined, None), "//total_iops_sec/text()") == ["5", "5"]


def test_hugepages_do_not_come_back_beside_anonymous_memory(bench):
    xml = domain(head="<memoryBacking><hugepages/><locked/></memoryBacking>")
    changed = edited(bench.render(xml, "hugepages: off"), "<locked/>", "<source type='anonymous'/>")
    assert xml_oracle.objections(bench.render(changed, None)) == []


def test_our_memfd_stays_while_their_pages_have_no_mount(bench):
    changed = edited(bench.render(domain(), "hugepages: 1G"), "unit='KiB'", "nodeset='0'")
    assert at(bench.render(changed, None), "//memoryBacking/source/@type") == ["memfd"]


def entry(original):
    return json.dumps({"original": original, "written": None})


@pytest.mark.parametrize(
    ("slot", "content"),
    [
        ("disk/vda/cache", ""),
        ("disk/vda/cache", "[1]"),
        ("disk/vda/cache", '{"original": null}'),
        pytest.param("disk/vda/cache", "[" * 100_000, id="nested"),
        ("disk/vda/cache", entry({})),
        ("disk/vda/cache", entry("\0")),
        ("disk/vda/cache", entry("\ud800")),
        ("", entry("red")),
        ("disk/vda/iotune", entry({"a b": "1"})),
        ("disk/vda/iotune", entry({"total_iops_sec": "many"})),
        ("iothread/one/pin", entry("1")),
        ("iothread/1/pin", entry("3-1")),
        ("iothreads", entry("-1")),
        ("hugepages", entry({"": "large"})),
    ],
)
def test_damaged_metadata_is_refused_with_a_way_out(bench, slot, content):
    with pytest.raises(Refused, match=f":2: our metadata in it is damaged at '{slot}'") as refusal:
        bench.revise(with_metadata(f"<o:slot name='{slot}'>{content}</o:slot>"), None)
    assert f"virsh metadata DOMAIN {NAMESPACE} --remove" in refusal.value.hint


@pytest.mark.parametrize(
    ("version", "cause"),
    [("version='2'", "version 2, and this release reads version 1"), ("", "it has no version")],
)
def test_another_format_is_refused(bench, version, cause):
    with pytest.raises(Refused, match=cause):
        bench.revise(with_metadata("", version), None)
