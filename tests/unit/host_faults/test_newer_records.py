"""What a newer release has recorded about a domain is carried along untouched."""

import json
from pathlib import Path

import pytest

from tests.unit.hypervisors.libvirt.xml_bench import Bench, at, disk, domain
from vm_iopolicy.hypervisors.libvirt import NAMESPACE
from vm_iopolicy.hypervisors.libvirt.settings import render
from vm_iopolicy.hypervisors.libvirt.xml import originals
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.hypervisors.xen.xl import editing, undo_comment
from vm_iopolicy.hypervisors.xen.xl.config import Config
from vm_iopolicy.state import domain_files

METADATA = f"""<metadata><p:originals xmlns:p='{NAMESPACE}' version='1'>
<p:slot name='disk/vda/colour'>{{"original": null, "written": [4]}}</p:slot>
<p:trial at='noon'><p:result>good</p:result></p:trial></p:originals></metadata>"""
LINE = f'{undo_comment.MARK} "xvda" queue-count was unset, now 4\n'


def newer_entries(xml):
    ours = f"//*[namespace-uri()='{NAMESPACE}']"
    slot = at(xml, f"{ours}[@name='disk/vda/colour']/text()")
    return slot + at(xml, f"{ours}[local-name()='trial'][@at='noon']/*/text()")


@pytest.mark.parametrize("use", [render.STORED, render.ARRIVING, render.RUNNING])
def test_a_domains_metadata_keeps_them_through_an_edit_and_its_undoing(tmp_path, monkeypatch, use):
    bench, xml = Bench(tmp_path, monkeypatch), domain(disk(), head=METADATA)
    edited = bench.render(xml, "disks: {vda: {limit: {iops: 50}}}", use)
    assert at(edited, "//total_iops_sec/text()") == ["50"]
    restored = bench.render(edited, None, use)
    assert at(restored, "//iotune") == []
    assert newer_entries(edited) == newer_entries(restored) == newer_entries(xml)
    assert len(newer_entries(xml)) == 2


def test_a_running_guests_metadata_keeps_them():
    xml = domain(disk(), head=METADATA)
    element = originals.fragments(
        Definition(xml), {"partition": originals.SlotOriginal(None, "/a")}
    )
    element = element[NAMESPACE]
    element = element.replace("<originals", f"<originals xmlns='{NAMESPACE}'")
    assert newer_entries(domain(head=f"<metadata>{element}</metadata>")) == newer_entries(xml)


def test_an_xl_config_keeps_them():
    heading = f"{undo_comment.MARK} {undo_comment.HEADING}\n"
    text = f"name = 'db'\n{heading}{LINE}disk = ['phy:/dev/vg/db,xvda,w']\n"
    edited = editing.apply_edits(Config(text, "db.cfg"), {"xvda": {"discard": False}})
    assert "no-discard" in edited and edited.count(LINE) == 1
    assert editing.apply_edits(Config(edited, "db.cfg"), {}) == text
    assert LINE in editing.repoint(Config(edited, "db.cfg"), "xvda", "/dev/vg/other")


def test_a_domains_undo_records_keep_them(kvm):
    kvm.define("db", "disks: {vda: {discard: unmap}}")
    path = Path(
        kvm.paths.record(domain_files.JOURNALS, kvm.libvirt.lookupByName("db").UUIDString())
    )
    record = {"version": 1, "journal": [{"knob": ["queues", "vda"], "before": 1, "after": 4}]}
    path.parent.mkdir()
    path.write_text(json.dumps(record))
    kvm.apply()
    assert "unmap" in kvm.libvirt.lookupByName("db").XMLDesc(0)
    assert json.loads(path.read_text()) == record
