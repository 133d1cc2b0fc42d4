"""The direct call of libvirt's C library, against its test driver."""

import libvirt
import pytest

from vm_iopolicy.hypervisors.libvirt import throttle_call

DOMAIN = """<domain type='test'><name>a</name><memory>8192</memory><os><type>hvm</type></os>
<devices><disk type='file'><source file='/a'/><target dev='vda'/></disk></devices></domain>"""


@pytest.fixture
def domain(tmp_path):
    (tmp_path / "node.xml").write_text("<node/>")
    connection = libvirt.open(f"test://{tmp_path}/node.xml")
    yield connection.createXML(DOMAIN)
    connection.close()


def test_large_numbers_and_a_groups_name_arrive(domain):
    wanted = {"total_bytes_sec": 5 << 32, "total_bytes_sec_max": 6 << 32, "group_name": "g"}
    throttle_call.set_live(domain, "vda", wanted)
    assert domain.blockIoTune("vda", libvirt.VIR_DOMAIN_AFFECT_LIVE).items() >= wanted.items()


def test_a_refusal_has_libvirts_message(domain):
    with pytest.raises(libvirt.libvirtError, match="vdz"):
        throttle_call.set_live(domain, "vdz", {"total_iops_sec": 0})
