import pytest

from tests.unit.hypervisors.libvirt.xml_bench import Bench, disk, domain
from vm_iopolicy.hypervisors.libvirt import guest_description
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


def test_disks_have_a_path_where_this_kernel_sees_them(bench):
    bench.write("pool/one", "")
    bench.write(
        "run/libvirt/storage/tank.xml",
        f"<poolstate><pool><target><path>{bench.root}/pool</path></target></pool></poolstate>",
    )
    devices = [
        disk("vda", "cache='directsync'", "<source file='/a b'/>"),
        disk("vdb", "cache='default'", "<source dev='/dev/x'/>", kind="block"),
        disk("vdc", inside="<source pool='tank' volume='one'/>", kind="volume"),
        disk("vdd", inside="<source pool='stopped' volume='one'/>", kind="volume"),
        disk("vde", inside="<source protocol='rbd' name='a/b'/>", kind="network"),
        disk("sda", bus="sata", device="cdrom"),
    ]
    assert [
        disk[:5] for disk in guest_description.disks_of(Definition(domain("".join(devices))))
    ] == [
        ("vda", "/a b", "file", False, True),
        ("vdb", "/dev/x", "block", False, False),
        ("vdc", f"{bench.root}/pool/one", "volume", False, False),
        ("vdd", None, "volume", False, False),
        ("vde", None, "network", False, False),
        ("sda", None, "file", True, False),
    ]


@pytest.mark.parametrize(("partition", "group"), [("/machine/acme", "acme"), ("/machine", None)])
def test_a_guest_is_named_as_libvirt_names_it(partition, group):
    head = f"<uuid>{'AB' * 16}</uuid><resource><partition>{partition}</partition></resource>"
    xml = domain(head=head).replace(">it<", "> a<!-- and -->b &amp; c<")
    guest = guest_description.guest_of(Definition(xml), running=False)
    assert (guest.name, guest.group) == (" ab & c", group)
    assert guest.uuid == "abababab-abab-abab-abab-abababababab"


def test_a_pid_file_has_the_name_as_libvirt_escapes_it():
    definition = Definition('<domain><name>Bob\'s "R&amp;D" 数</name></domain>')
    found = guest_description.guest_of(definition, running=False).pid_file
    assert found == "/run/libvirt/qemu/Bob&apos;s &quot;R&amp;D&quot; 数.pid"
