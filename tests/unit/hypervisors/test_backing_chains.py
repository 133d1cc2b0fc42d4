"""The layers of a guest's disk, under libvirt and Xen."""

import struct

import pytest

from tests.fakes.disks import FakeDisks
from tests.unit.hypervisors.libvirt.xml_bench import disk, domain
from vm_iopolicy.hypervisors.libvirt import guest_description
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.hypervisors.xen.guest_devices import TAP, XenDisk, as_guest_disk


@pytest.fixture
def fake(tmp_path, monkeypatch):
    return FakeDisks(tmp_path, monkeypatch)


def qcow2(path, backing="", data_file=""):
    def extension(kind, text):
        return struct.pack(">II", kind, len(text)) + text.encode() + bytes(-len(text) % 8)

    header = struct.pack(">4sIQI", b"QFI\xfb", 3, 512 if backing else 0, len(backing))
    header = header.ljust(100, b"\0") + struct.pack(">I", 104)
    header += extension(0xE2792ACA, "qcow2") + extension(0x44415441, data_file)
    path.write_bytes(header.ljust(512, b"\0") + backing.encode())
    return str(path)


def sources(inside, kind="file", image_format="qcow2"):
    xml = domain(disk("vda", f"type='{image_format}'", inside, kind=kind))
    (found,) = guest_description.disks_of(Definition(xml))
    return [layer.source for layer in found.layers()]


def test_every_layer_in_the_xml_counts_with_the_place_of_its_data(fake):
    inside = """<source file='/top'/>
    <backingStore type='file'><format type='qcow2'/>
      <source file='/middle'><dataStore type='block'><source dev='/data'/></dataStore></source>
      <backingStore type='network'><format type='raw'/>
        <source protocol='rbd' name='vms/base'><host name='monitor'/></source><backingStore/>
      </backingStore>
    </backingStore>"""
    assert sources(inside) == ["/top", "/data", "rbd:vms"]


def test_headers_continue_a_chain_that_the_xml_does_not_end(fake):
    qcow2(fake.root / "base", "iscsi://me%hunter2@san/iqn.x/1", data_file="/data")
    top = qcow2(fake.root / "top", "base")
    assert sources(f"<source file='{top}'/>") == [top, "/data", "iscsi://san"]
    assert sources(f"<source file='{top}'/><backingStore/>") == [top]
    assert sources(f"<source file='{top}'/>", image_format="raw") == [top]
    listed = f"<backingStore type='file'><format type='qcow2'/><source file='{fake.root}/base'/>"
    assert sources(f"<source file='{top}'/>{listed}</backingStore>")[1:] == ["/data", "iscsi://san"]


def test_loops_and_damaged_headers_end_the_chain(fake):
    first, second = qcow2(fake.root / "a", "b"), qcow2(fake.root / "b", "./a")
    assert sources(f"<source file='{first}'/>") == [first, second]
    (fake.root / "b").write_bytes(b"QFI\xfb\0")
    assert sources(f"<source file='{first}'/>") == [first, second]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("protocol='nbd' name='a'><host name='san' port='10810'/>", "nbd://san"),
        ("protocol='nbd'><host transport='unix' socket='/run/a'/>", "nbd:unix:/run/a"),
        ("protocol='iscsi' name='iqn.x/1'><host name='2001:db8::1'/>", "iscsi://[2001:db8::1]"),
        ("protocol='gluster' name='vms/a.img'><host name='node1'/>", "gluster:vms"),
    ],
)
def test_a_network_disk_has_the_uri_of_its_server(fake, source, expected):
    assert sources(f"<source {source}</source>", "network") == [expected]


@pytest.mark.parametrize(
    ("kind", "mode", "expected"),
    [("rbd", "", "rbd:vms"), ("iscsi", "mode='direct'", "iscsi://san"), ("netfs", "", None)],
)
def test_a_volume_that_qemu_reaches_itself_has_the_uri_of_its_pool(fake, kind, mode, expected):
    pool = f"<pool type='{kind}'><source><name>vms</name><host name='san'/></source></pool>"
    fake.write("run/libvirt/storage/p.xml", f"<poolstate>{pool}</poolstate>")
    assert sources(f"<source pool='p' volume='a' {mode}/>", "volume") == [expected]


def test_xens_qdisk_follows_headers_and_uris(fake):
    def layers(target, image_format):
        found = as_guest_disk(XenDisk("xvda", target, TAP, image_format), True)
        return [layer.source for layer in found.layers()]

    top = qcow2(fake.root / "top", "/base")
    assert layers(top, "qcow2") == [top, "/base"]
    assert layers("rbd:vms/db:id=me:key=hunter2", "raw") == ["rbd:vms"]
