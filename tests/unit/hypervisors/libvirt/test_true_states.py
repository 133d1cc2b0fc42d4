"""Guests on which a setting holds only in part, or elsewhere than it seems to."""

import pytest

from tests.fakes import kvm_host
from tests.unit.hypervisors.libvirt.xml_bench import Bench, disk, domain, iotune, limits
from vm_iopolicy.engine.settings import disk_controllers, guest_images, shared_limits
from vm_iopolicy.engine.settings.guest_images import Cap
from vm_iopolicy.engine.settings.guest_storage import GuestStorage
from vm_iopolicy.hypervisors.libvirt import guest_description
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.policy import store
from vm_iopolicy.policy.runtime.domain_id import DomainId

kvm = kvm_host.kvm
TOTAL = "io: {limit: {iops: 100}}\n"
COMMON = {"total_iops_sec": "100", "group_name": "vm-iopolicy"}
SHARE = """<filesystem type='mount'><driver type='virtiofs'/>
<source dir='/srv/share'/><target dir='share'/></filesystem>"""
CONTROLLER = """<hostdev mode='subsystem' type='pci'>
<source><address domain='0' bus='0x03' slot='0' function='{}'/></source></hostdev>"""


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench = Bench(tmp_path, monkeypatch)
    bench.write("sys/bus/pci/devices/0000:03:00.0/class", "0x010802")
    bench.write("sys/bus/pci/devices/0000:03:00.1/class", "0x020000")
    return bench


def with_arguments(*words):
    listed = "".join(f"<qemu:arg value='{word}'/>" for word in words)
    return domain(disk(), f"<qemu:commandline xmlns:qemu='urn:q'>{listed}</qemu:commandline>")


def redefine(kvm, name, old, new):
    xml = kvm.libvirt.lookupByName(name).XMLDesc(0)
    assert old in xml
    kvm.libvirt.defineXML(xml.replace(old, new))


@pytest.mark.parametrize(
    ("xml", "named"),
    [
        (with_arguments("-drive", "file=/srv/a.img,if=none"), "-drive /srv/a.img in"),
        (with_arguments("--drive", "file=rbd:vms/a:key=SECRET"), "-drive rbd:... in"),
        (with_arguments("-blockdev", '{"driver":"file","filename":"/a"}'), "-blockdev /a in"),
        (with_arguments("-hdb", "/a"), "-hdb /a in"),
        (domain(disk() + SHARE), "the virtiofs share share"),
        (domain(disk() + CONTROLLER.format(0)), "the storage controller 0000:03:00.0"),
    ],
)
def test_storage_that_escapes_the_shared_limit_is_named_and_the_disks_are_still_held(
    bench, xml, named
):
    state, reason = bench.state_of(xml, TOTAL, "io.limit")
    assert state == "unenforceable" and named in reason and "SECRET" not in reason
    assert limits(bench.render(xml, TOTAL)) == COMMON


@pytest.mark.parametrize(
    "xml",
    [
        with_arguments("-drive", "file=/a.iso,media=cdrom", "-drive", "if=pflash,file=/a.fd"),
        with_arguments("-name", "drive", "-device", "usb-tablet"),
        domain(disk() + CONTROLLER.format(1)),
    ],
)
def test_other_additions_escape_nothing(bench, xml):
    assert bench.state_of(xml, TOTAL, "io.limit") == ("enforced", "")


def test_status_reports_what_escapes(kvm):
    kvm.define("db", TOTAL)
    redefine(kvm, "db", "</devices>", SHARE.replace("virtiofs", "path") + "</devices>")
    kvm.apply()
    assert kvm.findings("db")["io.limit"][0] == "unenforceable"
    kvm.start("db")
    assert kvm.findings("db")["io.limit"][1].endswith("but not to the 9p share share")


@pytest.mark.parametrize(("device", "state"), [("sda", "enforced"), ("sdb", "unenforceable")])
def test_the_kernels_limit_counts_other_storage_only_on_the_same_disk(kvm, device, state):
    kvm.policy("it", TOTAL)
    xml = with_arguments("-hdb", kvm.host.node(device)).replace(
        "<target", f"<source file='{kvm.host.node('sda')}'/><target"
    )
    guest = guest_description.guest_of(Definition(xml), running=False)
    policy = store.preview(kvm.paths).resolve(DomainId("it"))
    storage = GuestStorage(
        guest, policy, disk_controllers.HostDisks({}, kvm.paths), lambda *_: Cap()
    )
    assert [each.state for each in shared_limits.of_domain(storage, policy)] == [state]


@pytest.mark.parametrize(
    ("own", "held"),
    [
        ({"total_iops_sec": 5000}, {}),
        ({"total_iops_sec": 5000, "total_iops_sec_max": 9000}, {}),
        ({"read_iops_sec": 500, "write_iops_sec": 200}, {}),
        ({"total_iops_sec": 50}, {"total_iops_sec": "50"}),
        ({"total_iops_sec": 5000, "read_bytes_sec": 7000}, {"read_bytes_sec": "7000"}),
    ],
)
def test_a_lone_disk_gets_the_lower_of_its_owners_limit_and_the_shared_limit(bench, own, held):
    theirs = domain(disk(kind="network", inside=iotune(**own)))
    xml = bench.render(theirs, TOTAL)
    assert limits(xml) == COMMON | held
    assert bench.render(xml, TOTAL) == xml
    assert bench.render(xml, None) == Definition(theirs).xml()


@pytest.mark.parametrize(
    "own",
    [
        {"read_iops_sec": 50},
        {"total_iops_sec": 5000, "size_iops_sec": 4096},
        {"total_iops_sec": 50, "total_iops_sec_max": 500},
    ],
)
def test_an_owners_limit_that_cannot_be_combined_is_never_loosened(bench, own):
    theirs = domain(disk(inside=iotune(**own)))
    assert bench.render(theirs, TOTAL) == Definition(theirs).xml()


def test_several_disks_share_a_shared_limit_that_is_under_each_of_their_limits(bench):
    theirs = domain(disk("vda", inside=iotune(total_iops_sec=5000)) + disk("vdb"))
    policy = TOTAL + "disks: {vdb: {limit: {iops: 300}}}"
    xml = bench.render(theirs, policy)
    assert limits(xml, "vda") == limits(xml, "vdb") == COMMON
    assert "the lower of the two" in bench.state_of(xml, policy, "disks.vdb.limit")[1]
    assert bench.render(xml, None) == Definition(theirs).xml()


def test_render_says_when_it_leaves_the_shared_limit_to_the_kernel(kvm, tmp_path):
    kvm.policy("it", TOTAL)
    (tmp_path / "it.xml").write_text(domain(disk(inside=iotune(read_iops_sec=50))))
    assert "io.limit is not in the XML" in kvm.run("render", str(tmp_path / "it.xml"))[2]


@pytest.mark.parametrize("command", ["render", "apply", "status"])
def test_devices_that_the_guest_lacks_are_warned_of(kvm, tmp_path, command):
    kvm.define("web", "disks: {sda: {limit: {iops: 100}}}\nnetwork: {br0: {egress: 10Mbit/s}}")
    (tmp_path / "web.xml").write_text(kvm.libvirt.lookupByName("web").XMLDesc(0))
    said = "".join(kvm.run(command, *[str(tmp_path / "web.xml")] * (command == "render"))[1:])
    assert "warning: disks.sda matches nothing; the domain has vda" in said
    assert "warning: network.br0 matches nothing" in said


def test_a_transient_domain_is_not_told_to_wait_for_its_next_start(kvm):
    kvm.boot("one", "io: {weight: 200}\ndisks: {vda: {discard: unmap}}")
    assert kvm.findings("one")["disks.vda.discard"][0] == "drifted"
    kvm.libvirt.lookupByName("one").undefine()
    found = kvm.findings("one")
    assert found["io.weight"][0] == "enforced"
    state, reason = found["disks.vda.discard"]
    assert state == "unenforceable" and "transient" in reason and "vm-iopolicy render" in reason


def test_a_class_does_not_reach_cached_writes(kvm):
    kvm.define("db", "io: {class: idle}")
    redefine(kvm, "db", "cache='none'", "cache='writeback'")
    kvm.start("db")
    state, reason = kvm.findings("db")["io.class"]
    assert state == "unenforceable" and "cache: none" in reason
    kvm.policy("db", "io: {class: idle}\ndisks: {vda: {cache: none}}")
    kvm.apply()
    assert kvm.findings("db")["io.class"][0] == "pending"


def test_a_cached_disk_that_is_only_read_stops_no_strict_guest(kvm):
    kvm.define("db", "strict: true\nio: {class: idle}")
    redefine(kvm, "db", "cache='none'", "cache='writeback'")
    redefine(kvm, "db", "</disk>", "<readonly/></disk>")
    assert kvm.start("db") is None
    assert kvm.findings("db")["io.class"][0] == "enforced"


@pytest.mark.parametrize("kind", ["block", "network"])
def test_the_disk_beneath_a_data_store_gets_the_controller(kvm, kind):
    data = f"<dataStore type='{kind}'><source dev='{kvm.host.node('sdb')}'/></dataStore>"
    source = f"<source dev='{kvm.host.node('sda')}'>{data}</source>"
    xml = domain(disk("vda", "type='qcow2'", source, kind="block"))
    beneath, obstacles = guest_images.physical_disks(
        guest_description.guest_of(Definition(xml), running=False)
    )
    assert (beneath, bool(obstacles)) == (([kvm.sdb], False) if kind == "block" else ([], True))
