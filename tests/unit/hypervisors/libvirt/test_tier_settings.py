"""Limits that follow a disk's size."""

import os

import pytest

from tests.unit.hypervisors.libvirt.xml_bench import Bench, disk, domain, iotune, limits
from vm_iopolicy.hypervisors.libvirt.settings import render
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition

TIER = """
disks:
  "*":
    limit: {per_gib: {iops: 3}, floor: {iops: 100}, iops: 16000}
    burst: {iops: 3000, for: 30min}
"""
REMOTE = "<source protocol='nbd' name='a'/>"
MISSING = "<source file='/missing.img'/>"


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


def image(bench, name, gib):
    path = bench.root / f"{name}.img"
    path.touch()
    os.truncate(path, gib << 30)
    return disk(name, "type='raw'", f"<source file='{path}'/>")


def test_a_growing_disk_leaves_its_floor_and_then_its_burst(bench):
    policy, xml = bench.policy(TIER), domain(image(bench, "vda", 1))
    for gib, rate, length in [(1, "100", "1740"), (200, "600", "1440"), (1000, "3000", None)]:
        burst = {"total_iops_sec_max": "3000", "total_iops_sec_max_length": length}
        image(bench, "vda", gib)
        xml = bench.render(xml, policy)
        assert limits(xml) == {"total_iops_sec": rate, **(burst if length else {})}
    assert limits(bench.render(xml, None)) == {}


def test_a_qcow2_disk_goes_by_its_header(bench):
    path = bench.root / "a.qcow2"
    path.write_bytes(b"QFI\xfb" + bytes(20) + (50 << 30).to_bytes(8, "big"))
    xml = domain(disk("vda", "type='qcow2'", f"<source file='{path}'/>"))
    assert limits(bench.render(xml, TIER))["total_iops_sec"] == "150"


def test_the_shared_limit_goes_by_the_size_of_all_disks_but_cdroms(bench):
    cdrom = disk("sda", bus="sata", device="cdrom")
    xml = domain(image(bench, "vda", 10) + image(bench, "vdb", 30) + cdrom)
    xml = bench.render(xml, "io: {limit: {per_gib: {iops: 5}}}")
    assert limits(xml, "vdb") == {"total_iops_sec": "200", "group_name": "vm-iopolicy"}


def test_a_disk_of_unknown_size_gets_the_ceiling(bench):
    xml, policy = domain(disk("vda", inside=MISSING)), bench.policy(TIER)
    assert limits(bench.render(xml, policy)) == {"total_iops_sec": "16000"}
    assert bench.state_of(xml, policy, "disks.vda.limit.per_gib") == (
        "unenforceable",
        "the size of vda cannot be read here",
    )


def test_one_unknown_size_leaves_the_shared_limit_at_its_ceiling(bench):
    xml = domain(image(bench, "vda", 10) + disk("vdb", inside=MISSING))
    policy = bench.policy("io: {limit: {per_gib: {iops: 5}, iops: 7000}}")
    assert limits(bench.render(xml, policy))["total_iops_sec"] == "7000"
    assert bench.state_of(xml, policy, "io.limit.per_gib")[1].startswith("the size of vdb cannot")


def test_with_neither_size_nor_ceiling_a_disk_keeps_what_it_has(bench):
    xml = domain(disk("vda", inside=REMOTE + iotune(total_iops_sec=50), kind="network"))
    policy = "disks: {vda: {limit: {per_gib: {iops: 3}, request_size: 64K}, burst: {iops: 900}}}"
    assert limits(bench.render(xml, policy)) == {"total_iops_sec": "50"}


def sized_by_the_service(bench, policy, *names):
    definition = Definition(domain("".join(disk(n, inside=REMOTE, kind="network") for n in names)))
    definition.sizes = dict.fromkeys(names, 100 << 30)
    render.revise(definition, bench.policy(policy), {}, render.STORED).write_to(definition)
    return definition.xml()


def test_a_network_disk_has_the_ceiling_until_its_size_is_known(bench):
    xml = domain(disk("vda", inside=REMOTE, kind="network"))
    assert limits(bench.render(xml, TIER)) == {"total_iops_sec": "16000"}
    assert bench.state_of(xml, TIER, "disks.vda.limit.per_gib")[0] == "pending"


@pytest.mark.parametrize("use", [render.STORED, render.ARRIVING])
@pytest.mark.parametrize(
    ("policy", "iops"),
    [
        (TIER, "300"),
        ("disks: {vda: {limit: {per_gib: {iops: 3}}}}", "300"),
        ("io: {limit: {per_gib: {iops: 3}}}", "600"),
        ("io: {limit: {per_gib: {iops: 3}, iops: 5000}}", "600"),
    ],
)
def test_a_hook_keeps_the_limit_that_follows_a_network_disk(bench, policy, iops, use):
    xml = sized_by_the_service(bench, policy, "vda", "vdb")
    assert limits(xml)["total_iops_sec"] == iops
    assert bench.render(xml, policy, use) == xml
    assert limits(bench.render(xml, None)) == {}


def test_a_kept_limit_gives_way_to_a_lower_ceiling(bench):
    xml = sized_by_the_service(bench, TIER, "vda")
    lower = "disks: {vda: {limit: {per_gib: {iops: 3}, iops: 200}}}"
    assert limits(bench.render(xml, lower)) == {"total_iops_sec": "200"}
