"""io.limit as one throttle group."""

import pytest

from tests.unit.hypervisors.libvirt.xml_bench import Bench, disk, domain, edited, iotune, limits
from vm_iopolicy.hypervisors.libvirt.settings import limits as limit_settings
from vm_iopolicy.hypervisors.libvirt.settings.slot_requirements import XmlRequirements
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition

TOTAL = "io: {limit: {iops: 900}}\n"
COMMON = {"total_iops_sec": "900", "group_name": "vm-iopolicy"}
TWO = domain(disk("vda") + disk("vdb"))
CDROM = disk("sda", bus="sata", device="cdrom")


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


def as_written(xml):
    return Definition(xml).xml()


def by_qemu(bench, xml, policy):
    return limit_settings.qemu_enforces_io_limit(Definition(xml), bench.policy(policy))


def test_every_disk_joins_one_group_once_and_leaves_it_without_a_trace(bench):
    policy = bench.policy(
        "io: {limit: {iops: 900, request_size: 64K, bandwidth: 5MB/s}, burst: {iops: 2000, for: 9}}"
    )
    xml = bench.render(TWO, policy)
    burst = {"total_iops_sec_max": "2000", "total_iops_sec_max_length": "5"}
    wanted = COMMON | burst | {"size_iops_sec": "65536", "total_bytes_sec": "5000000"}
    assert limits(xml, "vda") == limits(xml, "vdb") == wanted
    assert bench.render(xml, policy) == xml
    assert bench.render(xml, "{}") == bench.render(xml, None) == as_written(TWO)


def test_a_disks_limit_in_the_policy_hands_the_shared_limit_to_the_kernel_and_back(bench):
    together, own = bench.render(TWO, TOTAL), TOTAL + "disks: {vda: {limit: {iops: 100}}}"
    assert not by_qemu(bench, together, own)
    apart = bench.render(together, own)
    assert (limits(apart, "vda"), limits(apart, "vdb")) == ({"total_iops_sec": "100"}, {})
    assert by_qemu(bench, apart, TOTAL)
    assert limits(bench.render(apart, TOTAL), "vda") == COMMON


def test_an_administrators_limit_stays_unless_the_policy_removes_it(bench):
    theirs = domain(disk("vda", inside=iotune(read_iops_sec=50)) + disk("vdb"))
    assert not by_qemu(bench, theirs, TOTAL)
    assert bench.render(theirs, TOTAL) == as_written(theirs)
    cleared = bench.render(theirs, TOTAL + "disks: {vda: {limit: {}}}")
    assert limits(cleared, "vda") == limits(cleared, "vdb") == COMMON
    assert not by_qemu(bench, cleared, TOTAL)
    assert bench.render(cleared, TOTAL) == as_written(theirs)


@pytest.mark.parametrize(
    "other",
    [disk("sda", bus="scsi", device="lun", kind="block"), disk("vdb", kind="vhostuser")],
    ids=["lun", "vhostuser"],
)
def test_qemu_holds_no_shared_limit_that_a_disk_would_escape(bench, other):
    assert limits(bench.render(domain(disk("vda") + other), TOTAL)) == {}


def test_an_added_disk_joins_the_group(bench):
    xml = edited(bench.render(domain(disk("vda")), TOTAL), "</devices>", f"{disk('vdb')}</devices>")
    xml = bench.render(xml, TOTAL)
    assert limits(xml, "vda") == limits(xml, "vdb") == COMMON
    assert bench.render(xml, None) == as_written(TWO)


def test_an_added_disk_with_a_limit_of_its_own_dissolves_the_group(bench):
    added = disk("vdc", inside=iotune(total_iops_sec=50))
    xml = bench.render(edited(bench.render(TWO, TOTAL), "</devices>", f"{added}</devices>"), TOTAL)
    assert xml == as_written(domain(disk("vda") + disk("vdb") + added))


def test_a_removed_disk_is_forgotten(bench):
    xml = bench.render(TWO, TOTAL)
    xml = xml[: xml.rindex("<disk ")] + xml[xml.index("</devices>") :]
    assert bench.render(xml, TOTAL) == bench.render(domain(disk("vda")), TOTAL)


def test_a_rate_that_someone_changed_for_the_whole_group_is_still_ours(bench):
    xml = bench.render(TWO, TOTAL)
    tuned = xml.replace("<total_iops_sec>900<", "<total_iops_sec>77<")
    assert tuned != xml
    assert (bench.render(tuned, TOTAL), bench.render(tuned, None)) == (xml, as_written(TWO))


def test_a_cdrom_stays_outside_and_may_have_a_limit_of_its_own(bench):
    xml = domain(disk("vda") + CDROM)
    assert limits(bench.render(xml, TOTAL), "sda") == {}
    named = bench.render(xml, TOTAL + "disks: {sda: {limit: {iops: 5}}}")
    assert (limits(named, "vda"), limits(named, "sda")) == (COMMON, {"total_iops_sec": "5"})
    assert not by_qemu(bench, domain(CDROM), TOTAL)


def test_a_disk_copied_from_a_member_leaves_our_group_with_the_others(tmp_path, monkeypatch):
    bench = Bench(tmp_path, monkeypatch)
    xml = bench.render(domain(disk("vda")), TOTAL)
    copy = disk("vdb", inside=iotune(**limits(xml)))
    xml = bench.render(edited(xml, "</devices>", f"{copy}</devices>"), TOTAL)
    xml = bench.render(xml, None)
    assert (limits(xml, "vda"), limits(xml, "vdb")) == ({}, {})


TIER = "io: {limit: {iops: 100}, burst: {iops: 3000, for: 30}}\n"


@pytest.mark.parametrize("xml", [domain(disk("vda")), TWO], ids=["one disk", "two disks"])
def test_a_burst_above_a_disks_limit_stays_in_qemu_at_that_limit(bench, xml):
    policy = TIER + "disks: {vda: {limit: {iops: 500}}}"
    assert limits(bench.render(xml, policy)) == COMMON | {
        "total_iops_sec": "100",
        "total_iops_sec_max": "500",
        "total_iops_sec_max_length": str(29 * 3000 // 500),
    }


def test_a_burst_that_is_lost_to_the_kernel_gets_a_warning(bench):
    required = XmlRequirements()
    policy = bench.policy(TIER + "disks: {vda: {limit: {iops: 50}}}")
    limit_settings.require_limits(Definition(TWO), policy, required)
    assert required.warnings == [
        "io.burst has no effect, because the kernel has to enforce io.limit: QEMU cannot combine "
        "it with the limit of vda; set limit: {} there to keep the burst"
    ]
