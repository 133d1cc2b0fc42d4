"""The direct calls of libvirt's C library, against its test driver."""

import libvirt
import pytest

from vm_iopolicy.hypervisors.libvirt import direct_calls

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
    direct_calls.set_throttle(domain, "vda", wanted)
    assert domain.blockIoTune("vda", libvirt.VIR_DOMAIN_AFFECT_LIVE).items() >= wanted.items()


def test_a_refusal_has_libvirts_message(domain):
    with pytest.raises(libvirt.libvirtError, match="vdz"):
        direct_calls.set_throttle(domain, "vdz", {"total_iops_sec": 0})


def test_a_list_of_numbers_is_read_as_libvirt_lays_it_out(domain):
    """The test driver has no block statistics, but this function has the same arguments."""
    wanted = {"write_bytes_sec": 5 << 32, "write_bytes_sec_max": 6 << 32}
    direct_calls.set_throttle(domain, "vda", wanted)
    found = direct_calls._get("virDomainGetBlockIoTune", domain, "vda")
    assert found.items() >= wanted.items()


def test_the_statistics_have_libvirts_names(domain, monkeypatch):
    names = [
        f"{way}_{what}" for way in ("READ", "WRITE") for what in ("REQ", "BYTES", "TOTAL_TIMES")
    ]
    fields = [getattr(libvirt, f"VIR_DOMAIN_BLOCK_STATS_{name}") for name in names]
    found = dict(zip(fields, (1, 2, 3e9, 4, 5, 6e9), strict=True))
    monkeypatch.setattr(direct_calls, "_get", lambda *_: found)
    counts = direct_calls.read_counters(domain, "vda").counts
    keys = ("reads", "read_bytes", "read_time", "writes", "write_bytes", "write_time")
    assert [counts[key] for key in keys] == [1, 2, 3, 4, 5, 6]
