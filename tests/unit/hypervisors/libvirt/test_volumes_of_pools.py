"""Volumes whose names are no files in their pool's folder."""

import pytest

from tests.fakes.disks import FakeDisks
from tests.unit.hypervisors.libvirt.xml_bench import disk, domain
from vm_iopolicy.hypervisors.libvirt import guest_description
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition

TARGET = "iqn.2026-01.example:vms"
ISCSI = f"<host name='san.example'/><device path='{TARGET}'/>"
BY_ADDRESS = (
    "<adapter type='scsi_host'><parentaddr unique_id='2'>"
    "<address domain='0x0000' bus='0x00' slot='0x1f' function='0x2'/></parentaddr></adapter>"
)


@pytest.fixture
def host(tmp_path, monkeypatch):
    """sda, sdb and sdc are LUN 1 of the SCSI hosts 2, 3 and 4."""
    fake = FakeDisks(tmp_path, monkeypatch)
    for number, name, slot in ((2, "sda", "05.0"), (3, "sdb", "1f.2"), (4, "sdc", "1f.2")):
        fake.disk(name)
        fake.write(f"sys/bus/scsi/devices/{number}:0:0:1/block/{name}/dev", "")
        adapter = f"sys/devices/pci0000:00/0000:00:{slot}/host{number}"
        fake.write(f"{adapter}/unique_id", 1 if name == "sdc" else 2)
        fake.link(f"sys/class/scsi_host/host{number}", adapter)
        fake.write(f"sys/class/fc_host/host{number}/port_name", f"0x500000000000000{number}")
    for session, number, target in ((1, 2, "iqn.other"), (9, 3, TARGET), (10, 4, TARGET)):
        folder = f"sys/class/iscsi_session/session{session}"
        fake.write(f"{folder}/targetname", target)
        fake.link(f"{folder}/device", f"sys/devices/platform/host{number}/session{session}")
    fake.virtual("dm-3")
    return fake


def path(host, kind, source, volume, more=""):
    host.write(
        "run/libvirt/storage/san.xml",
        f"<poolstate><pool type='{kind}'><source>{source}</source>"
        "<target><path>/dev/disk/by-path</path></target></pool></poolstate>",
    )
    xml = domain(disk(inside=f"<source pool='san' volume='{volume}' {more}/>", kind="volume"))
    return guest_description.disks_of(Definition(xml))[0].path


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        ("iscsi", ISCSI),
        ("scsi", "<adapter type='scsi_host' name='scsi_host3'/>"),
        ("scsi", "<adapter name='host3'/>"),
        ("scsi", "<adapter type='fc_host' wwnn='2000000000000003' wwpn='5000000000000003'/>"),
        ("scsi", BY_ADDRESS),
    ],
)
def test_a_lun_is_found_through_its_scsi_host(host, kind, source):
    assert path(host, kind, source, "unit:0:0:1") == host.node("sdb")
    assert path(host, kind, source, "unit:0:0:7") is None


def test_a_multipath_volume_has_the_kernels_name(host):
    assert path(host, "mpath", "", "dm-3") == host.node("dm-3")


def test_a_lun_that_qemu_reaches_by_itself_has_no_device_here(host):
    assert path(host, "iscsi", ISCSI, "unit:0:0:1", "mode='direct'") is None
    assert path(host, "iscsi-direct", ISCSI, "unit:0:0:1") is None
