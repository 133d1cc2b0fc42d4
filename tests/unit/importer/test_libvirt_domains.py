"""What is taken from a QEMU domain, and what is left out, against libvirt's test driver."""

import libvirt
import pytest

from tests.unit.hypervisors.libvirt.xml_bench import iotune, nic
from tests.unit.importer.hand_made import EVERYTHING, define, imported, outcome, redefine, xml
from vm_iopolicy.host.block import cost_models, disk_knobs

NATIVE = "cache='none' io='native'"
WEIGHT = "<blkiotune><weight>500</weight></blkiotune>"
THREADS = "<iothreads>2</iothreads>"
SLOW = iotune(read_iops_sec=7)
TUNED = """\
# Imported from db. Settings that this file does not name are left as they are.
# To change a setting below, edit this file. A change made with virsh or xl is undone.
# Disks: hdc (removable), vda, vdb
# Interfaces: net0 (52:54:00:00:00:01, br0), net1 (52:54:00:00:00:02, br0)
version: 1
iothreads:
  count: 2
  cpus: 2-3
hugepages: 2M
disks:
  "*":
    cache: none
    aio: native
  vda:
    discard: unmap
  vdb:
    limit: {iops: 5000, read_bandwidth: 64MiB/s, write_bandwidth: 200MB/s, request_size: 64K}
    burst: {iops: 10000, for: 30s}
network:
  "*":
    egress: 100Mbit/s
  "52:54:00:00:00:02":
    ingress: 1Gbit/s

# Left out. The guest keeps these as they are.
#   io.weight: 500
#     it would put all users of sda and sdb under an I/O controller
"""


def pins(*cpus):
    listed = (f"<iothreadpin iothread='{n}' cpuset='{c}'/>" for n, c in enumerate(cpus, 1))
    return f"<cputune>{''.join(listed)}</cputune>"


def rates(inside):
    return f"<bandwidth>{inside}</bandwidth>"


def pages(inside=""):
    return f"<memoryBacking><hugepages>{inside}</hugepages></memoryBacking>"


def test_every_key_is_written_as_people_write_it(kvm):
    kvm.host.boot_with(4)
    limit = iotune(
        total_iops_sec=5000,
        read_bytes_sec=64 << 20,
        write_bytes_sec=200_000_000,
        size_iops_sec=65536,
        total_iops_sec_max=10000,
        total_iops_sec_max_length=15,
    )
    egress = "<outbound average='12500'/>"
    define(
        kvm,
        f"{NATIVE} discard='unmap' iothread='1'",
        (f"{NATIVE} iothread='2'", limit),
        head=WEIGHT + THREADS + pins("2-3", "3,2") + pages("<page size='2' unit='M'/>"),
        devices=nic("01", rates(egress))
        + nic("02", rates(f"{egress}<inbound average='125000'/>"))
        + "<disk type='file' device='cdrom'><target dev='hdc' bus='ide'/></disk>",
    )
    assert imported(kvm)[0]["text"] == TUNED


@pytest.mark.parametrize("running", [False, True])
def test_defaults_that_a_definition_leaves_unsaid_stay_unsaid(kvm, running):
    kvm.host.boot_with(4)
    define(kvm, ("", iotune(read_iops_sec=10, read_iops_sec_max=20)), head=pages())
    assert not running or kvm.start("db") is None
    limited = {"limit": {"read_iops": 10}, "burst": {"read_iops": 20, "for": "1s"}}
    assert outcome(kvm) == ({"hugepages": "2M", "disks": {"vda": limited}}, {})
    assert {s for s, _ in kvm.findings("db").values()} == {"enforced" if running else "pending"}


def test_a_default_that_was_written_out_earlier_stays_so(kvm):
    domain = define(kvm, "", head=pages())
    kvm.policy("db", "hugepages: 2M")
    (kvm.etc / "db.xml").write_text(domain.XMLDesc(EVERYTHING))
    kvm.libvirt.defineXML(kvm.run("render", str(kvm.etc / "db.xml"))[1])
    assert "<page size='2048'" in domain.XMLDesc(EVERYTHING)
    assert kvm.run("apply")[1] == "the policy is already in force\n"


UNEVEN = iotune(
    total_iops_sec=5,
    total_iops_sec_max=9,
    total_iops_sec_max_length=7,
    total_bytes_sec=5000,
    total_bytes_sec_max=9000,
)
GROUPED = ("", iotune(total_iops_sec=50, group_name="both"))
BY_DEVICE = "<device><path>/dev/sda</path><read_iops_sec>9</read_iops_sec></device>"
CELLS = "".join(f"<cell id='{n}' cpus='{n}' memory='4096'/>" for n in (0, 1))
ONE_CELL = f"<vcpu>2</vcpu><cpu><numa>{CELLS}</numa></cpu>" + pages(
    "<page size='2048' nodeset='1'/>"
)


@pytest.mark.parametrize(
    ("disks", "head", "key", "reason"),
    [
        ([GROUPED, GROUPED], "", "disks.vdb.limit", "shares the throttle group both"),
        ([("", UNEVEN)], "", "disks.vda.limit", "its bursts last 1s and 16s"),
        ([("", iotune(total_bytes_sec=999))], "", "disks.vda.limit", "outside the range"),
        (["iothread='1'", ""], THREADS, "iothreads.count", "disk/vdb/iothread from unset to 2"),
        ([], "<iothreads>65</iothreads>", "iothreads.count", "from 1 to 64"),
        ([], THREADS + pins("1", "2"), "iothreads.cpus", "all iothreads alike"),
        ([], THREADS + pins("1"), "iothreads.cpus", "all iothreads alike"),
        ([], THREADS + pins("9", "9"), "iothreads.cpus", "only 0-3 online"),
        ([], pages(), "hugepages", "from 0 to 4"),
        ([], pages("<page size='16384'/>"), "hugepages", "expected 2M, 1G or off"),
        ([], ONE_CELL, "hugepages", "single NUMA nodes"),
        ([""], WEIGHT, "io.weight", "sda under an I/O controller"),
        ([NATIVE], WEIGHT, "io.weight", "iothreads from unset to 1"),
        ([""], f"<blkiotune>{BY_DEVICE}</blkiotune>", "<blkiotune><device>", "no key"),
        ([""], "<resource><partition>/machine/acme</partition></resource>", "group", "weight"),
    ],
)
def test_what_would_change_something_is_left_out(kvm, disks, head, key, reason):
    define(kvm, *disks, head=head)
    assert reason in outcome(kvm)[1][key]


def test_native_aio_is_kept_and_the_weight_that_would_add_a_thread_is_not(kvm):
    define(kvm, NATIVE, head=WEIGHT)
    assert outcome(kvm)[0] == {"disks": {"vda": {"cache": "none", "aio": "native"}}}


def test_a_request_size_that_no_file_can_say_stays_beside_the_limit(kvm):
    define(kvm, ("", iotune(total_iops_sec=9, size_iops_sec=512)))
    document, left_out = outcome(kvm)
    assert document == {"disks": {"vda": {"limit": {"iops": 9}}}}
    assert list(left_out) == ["disks.vda.limit.request_size"]


def test_a_burst_in_one_direction_only_is_left_out(kvm):
    both = "<inbound average='100' peak='200' burst='64'/><outbound average='128'/>"
    define(kvm, devices=nic("01", rates(both)))
    assert outcome(kvm) == (
        {"network": {"52:54:00:00:00:01": {"egress": "1024kbit/s"}}},
        {"network.52:54:00:00:00:01.ingress": "it would lose its burst=64"},
    )


def test_a_common_burst_and_a_peak_are_imported(kvm):
    both = "<inbound average='100' peak='200' burst='64'/><outbound average='128' burst='64'/>"
    define(kvm, devices=nic("01", rates(both)))
    policy, left_out = outcome(kvm)
    assert (set(policy["network"]["52:54:00:00:00:01"]), left_out) == (
        {"egress", "ingress", "peak", "burst"},
        {},
    )


def test_a_weight_is_left_out_where_it_would_turn_steering_on(kvm, monkeypatch):
    monkeypatch.setattr(cost_models, "load", lambda *_: None)
    define(kvm, "", head=WEIGHT)
    assert "the service cap the guests" in outcome(kvm)[1]["io.weight"]


def test_a_weight_is_left_out_where_it_would_outlast_another_guests_controller(kvm):
    kvm.boot("other", "io: {weight: 200}")
    define(kvm, "", head=WEIGHT)
    assert "sda under an I/O controller" in outcome(kvm)[1]["io.weight"]


@pytest.mark.parametrize("running", [False, True])
def test_a_weight_is_taken_where_the_administrator_runs_iocost(kvm, running):
    kvm.disks(sda="{controller: off}")
    disk_knobs.CostModel.of(kvm.sda).write("ctrl=user model=linear rbps=1")
    disk_knobs.CostControl.of(kvm.sda).write("enable=1 ctrl=user")
    define(kvm, "", head=WEIGHT)
    if running:
        kvm.start("db")
        unit = kvm.scopes["db"].rpartition("/")[2]
        kvm.host._run("systemctl", "set-property", "--runtime", "--", unit, "IOWeight=500")
    assert outcome(kvm) == ({"io": {"weight": 500}}, {})


def test_a_weight_is_left_out_where_bfq_would_get_more_at_the_next_start(kvm):
    kvm.disks(sda="{controller: off}")
    disk_knobs.Scheduler.of(kvm.sda).write(disk_knobs.FAIR_BFQ)
    define(kvm, "", head=WEIGHT)
    assert "BFQ" in outcome(kvm)[1]["io.weight"]


def test_what_differs_between_the_definition_and_the_guest_is_left_out(kvm):
    domain = define(kvm, ("cache='none' discard='unmap'", iotune(total_iops_sec=3)), ("", SLOW))
    kvm.start("db")
    redefine(kvm, domain, "cache='none'", "cache='writeback'")
    redefine(kvm, domain, "<total_iops_sec>3<", "<total_iops_sec>9<")
    redefine(kvm, domain, "<read_iops_sec>7<", "<read_iops_sec>0<")
    assert outcome(kvm) == (
        {"disks": {"vda": {"discard": "unmap"}}},
        {
            "disks.vda.cache": "the definition has writeback, but the running guest has none",
            "disks.vda.limit": "the definition has {iops: 9}, but the running guest has {iops: 3}",
            "disks.vdb.limit": "the definition has no such setting, "
            "but the running guest has {read_iops: 7}",
        },
    )


def test_a_transient_domain_gives_what_it_holds(kvm):
    domain = define(kvm, ("cache='none'", SLOW))
    kvm.start("db")
    domain.undefine()
    assert outcome(kvm) == ({"disks": {"vda": {"cache": "none", "limit": {"read_iops": 7}}}}, {})


def test_a_limit_that_qemu_does_not_hold_is_left_out(kvm, monkeypatch):
    define(kvm, ("", iotune(total_iops_sec=100)))
    kvm.start("db")
    monkeypatch.setattr(libvirt.virDomain, "blockIoTune", lambda *_: {"total_iops_sec": 7})
    assert "from iops=7 to iops=100" in outcome(kvm)[1]["disks.vda.limit"]


def test_what_a_restore_would_change_is_left_out(kvm, monkeypatch):
    define(kvm, ("cache='none' iothread='1'", iotune(total_iops_sec=100)), head=THREADS)
    saved = xml(kvm, ("cache='none'", iotune(total_iops_sec=30)), head=THREADS)
    monkeypatch.setattr(libvirt.virDomain, "hasManagedSaveImage", lambda *_: True)
    monkeypatch.setattr(libvirt.virDomain, "managedSaveGetXMLDesc", lambda *_: saved)
    document, left_out = outcome(kvm)
    assert document == {"disks": {"vda": {"cache": "none"}}}
    assert "its saved image has {iops: 30}" in left_out["disks.vda.limit"]
    assert left_out["iothreads.count"] == "it would change disk/vda/iothread in its saved image"


@pytest.mark.parametrize("removal", [["apply"], ["revert", "--for-removal"]])
def test_after_an_edit_deleting_the_file_or_the_package_brings_the_tuning_back(kvm, removal):
    domain = define(kvm, ("", iotune(total_iops_sec=100, total_iops_sec_max=200)))
    original = domain.XMLDesc(EVERYTHING)
    kvm.policy("db", imported(kvm)[0]["text"].replace("iops: 100", "iops: 50"))
    kvm.apply()
    assert "<total_iops_sec>50<" in domain.XMLDesc(EVERYTHING)
    if removal == ["apply"]:
        (kvm.etc / "domains.d/db.yaml").unlink()
    assert kvm.run(*removal)[0] == 0
    assert domain.XMLDesc(EVERYTHING) == original


def test_what_a_deleted_policy_has_left_is_not_taken_for_hand_made(kvm):
    define(kvm, "cache='writeback'")
    kvm.policy("db", "disks: {vda: {cache: none, discard: unmap}}")
    kvm.apply()
    (kvm.etc / "domains.d/db.yaml").unlink()
    (report,) = kvm.report("import")["domains"]
    found = [(each["key"], each["value"]) for each in report["imported"] + report["left_out"]]
    assert found == [("disks.vda.cache", "writeback")]
