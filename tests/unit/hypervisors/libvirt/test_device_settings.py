import errno
import os

import pytest

from tests.unit.hypervisors.libvirt.xml_bench import (
    Bench,
    at,
    disk,
    domain,
    edited,
    iotune,
    limits,
    nic,
)
from vm_iopolicy.engine.findings import DRIFTED, ENFORCED, NOT_APPLICABLE, PENDING, UNENFORCEABLE
from vm_iopolicy.hypervisors.libvirt.settings import render, verification


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


def test_driver_keys_reach_disks_and_only_the_cdroms_that_are_named(bench):
    cdroms = [disk(dev, bus="sata", device="cdrom") for dev in ("sda", "sdb")]
    policy = "disks: {'*': {cache: none, aio: native, discard: unmap}, sdb: {cache: directsync}}"
    assert at(bench.render(domain(disk() + "".join(cdroms)), policy), "//driver") == [
        {"name": "qemu", "cache": "none", "io": "native", "discard": "unmap"},
        {"name": "qemu"},
        {"name": "qemu", "cache": "directsync"},
    ]


def test_a_limit_replaces_the_old_one(bench):
    xml = domain(disk(inside=iotune(read_iops_sec=1, size_iops_sec=4096, group_name="own")))
    keys = "limit: {iops: 50, read_bandwidth: 2MB/s, write_bandwidth: 1MiB/s}"
    assert limits(
        bench.render(xml, f"disks: {{vda: {{{keys}, burst: {{iops: 99, for: 1min}}}}}}")
    ) == {
        "total_iops_sec": "50",
        "total_iops_sec_max": "99",
        "total_iops_sec_max_length": "30",
        "read_bytes_sec": "2000000",
        "write_bytes_sec": "1048576",
        "size_iops_sec": "4096",
        "group_name": "own",
    }
    assert at(bench.render(xml, "disks: {vda: {limit: {}}}"), "//iotune") == []


def test_a_request_size_goes_with_the_last_limit_on_requests(bench):
    xml = domain(disk(inside=iotune(total_iops_sec=1, size_iops_sec=4096)))
    rendered = bench.render(xml, "disks: {vda: {limit: {bandwidth: 1MB/s}}}")
    assert limits(rendered) == {"total_bytes_sec": "1000000"}


def test_a_comment_among_the_limits_stays(bench):
    xml = domain(disk(inside="<iotune><!-- why --><total_iops_sec>1</total_iops_sec></iotune>"))
    assert "<!-- why -->" in bench.render(xml, "disks: {vda: {limit: {iops: 2}}}")


GROUPED = iotune(total_iops_sec=5, group_name="both")
LIMIT = "limit: {iops: 9}"


@pytest.mark.parametrize(
    ("devices", "setting", "state", "reason"),
    [
        (disk(inside="<shareable/>"), "cache: writeback", UNENFORCEABLE, "shared"),
        (disk(driver="cache='none' io='native'"), "cache: unsafe", UNENFORCEABLE, "aio: threads"),
        (disk(), "aio: native", UNENFORCEABLE, "needs cache: none"),
        (disk(kind="network"), "aio: io_uring", NOT_APPLICABLE, "network storage"),
        (disk(kind="nvme"), "aio: threads", NOT_APPLICABLE, "nvme storage"),
        (disk(kind="vhostuser"), "cache: none", NOT_APPLICABLE, "another process"),
        (disk(kind="vhostuser"), LIMIT, UNENFORCEABLE, "another process"),
        (disk("sda", bus="sd"), LIMIT, UNENFORCEABLE, "SD card"),
        (disk("sda", bus="scsi", device="lun", kind="block"), LIMIT, UNENFORCEABLE, "LUN"),
        (disk(inside="<throttlefilters/>"), LIMIT, UNENFORCEABLE, "throttlefilters"),
        (disk(inside=GROUPED) + disk("vdb", inside=GROUPED), LIMIT, UNENFORCEABLE, "group both"),
    ],
)
def test_what_cannot_hold_is_said_and_not_written(bench, devices, setting, state, reason):
    xml = domain(devices)
    dev = at(xml, "//target/@dev")[0]
    policy = f"disks: {{{dev}: {{{setting}}}}}"
    found, why = bench.state_of(xml, policy, f"disks.{dev}.{setting.partition(':')[0]}")
    assert (found, reason in why) == (state, True)
    assert bench.revise(xml, policy).targets == {}


def test_a_network_disk_can_leave_native_aio(bench):
    xml = domain(disk(driver="cache='none' io='native'", kind="network"))
    rendered = bench.render(xml, "disks: {vda: {cache: writeback, aio: threads}}")
    assert at(rendered, "//driver") == [{"name": "qemu", "cache": "writeback", "io": "threads"}]


def test_a_filesystem_without_direct_io_keeps_its_cache_and_its_aio(bench, monkeypatch):
    bench.write("image", "")
    xml = domain(disk(inside=f"<source file='{bench.root}/image'/>"))
    policy = bench.policy("disks: {vda: {cache: none, aio: native}}")
    real = os.open

    def without_direct_io(path, flags, *rest, **named):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(path, flags, *rest, **named)

    monkeypatch.setattr(os, "open", without_direct_io)
    assert "has no direct I/O" in bench.state_of(xml, policy, "disks.vda.cache")[1]
    assert bench.revise(xml, policy).targets == {}


def test_rates_are_the_guests_in_kilobytes_and_only_the_floor_stays(bench):
    old = "<bandwidth><inbound average='1' peak='2' burst='3' floor='4'/></bandwidth>"
    xml = domain(nic("01", old) + nic("02"))
    rendered = bench.render(xml, "network: {net0: {egress: 100Mbit/s, ingress: 1Gbit/s}}")
    assert at(rendered, "//inbound") == [{"average": "125000", "floor": "4"}]
    assert at(rendered, "//outbound") == [{"average": "12500"}]


@pytest.mark.parametrize("selector", ["net1", "52:54:00:00:00:0a", "52:54:00:00:00:0A"])
def test_an_interface_is_chosen_by_position_or_address(bench, selector):
    rendered = bench.render(
        domain(nic("01") + nic("0A")), f"network: {{'{selector}': {{egress: 1MB/s}}}}"
    )
    assert at(rendered, "//interface[bandwidth]/mac/@address") == ["52:54:00:00:00:0A"]


@pytest.mark.parametrize("kind", ["user", "hostdev", "vhostuser", "vdpa", "mcast"])
def test_an_interface_without_a_host_device_cannot_be_shaped(bench, kind):
    policy = "network: {'*': {egress: 1MB/s}}"
    found = bench.state_of(domain(nic(kind=kind)), policy, "network.net0.egress")
    assert found == (UNENFORCEABLE, f"libvirt cannot shape an interface of type {kind}")


def test_a_group_is_a_partition(bench):
    assert at(bench.render(domain(), "group: acme"), "//partition/text()") == ["/machine/acme"]


def test_an_arriving_guest_keeps_its_idea_of_the_write_cache(bench):
    xml = domain(disk(driver="cache='writethrough'") + disk("vdb", "cache='writeback'"))
    arrived = bench.render(xml, "disks: {'*': {cache: none, aio: native}}", render.ARRIVING)
    assert at(arrived, "//driver") == [
        {"name": "qemu", "cache": "writethrough"},
        {"name": "qemu", "cache": "none", "io": "native"},
    ]


@pytest.mark.parametrize(("use", "original"), [(render.RUNNING, "1"), (render.STORED, "7")])
def test_a_foreign_value_is_drift_in_a_guest_and_the_original_in_a_definition(bench, use, original):
    policy = "disks: {vda: {limit: {iops: 5}}}"
    xml = bench.render(domain(disk(inside=iotune(total_iops_sec=1))), policy)
    repaired = bench.render(edited(xml, ">5<", ">7<"), policy, use)
    assert limits(repaired) == {"total_iops_sec": "5"}
    assert limits(bench.render(repaired, None, use)) == {"total_iops_sec": original}


@pytest.mark.parametrize(
    ("setting", "found", "running", "state", "shown"),
    [
        ("cache: none", "none", True, ENFORCED, "none"),
        ("cache: none", "none", False, PENDING, "none"),
        ("cache: none", None, True, PENDING, "the default"),
        ("cache: none", "unsafe", False, DRIFTED, "unsafe"),
        (LIMIT, {"total_bytes_sec": "2000000"}, True, DRIFTED, "bandwidth=2MB/s"),
    ],
)
def test_a_setting_is_compared_with_what_is_found(bench, setting, found, running, state, shown):
    (requirement,) = bench.revise(
        domain(disk()), f"disks: {{vda: {{{setting}}}}}"
    ).required.settings
    finding = verification.verify(requirement, dict.fromkeys(requirement.slots, found), running)
    assert (finding.state, finding.found) == (state, shown)


BURST = "{limit: {iops: 50}, burst: {iops: 80, for: 8s}}"


@pytest.mark.parametrize(
    ("policy", "key", "change", "has"),
    [
        (
            f"io: {BURST}",
            "io.burst",
            {"group_name": "other"},
            "iops=80 for=8s with group_name other instead of vm-iopolicy",
        ),
        (
            f"disks: {{vda: {BURST}}}",
            "disks.vda.limit",
            {"total_iops_sec_max": "90"},
            "iops=50 with total_iops_sec_max 90 instead of 80",
        ),
        (
            "network: {net0: {egress: 8Mbit/s}}",
            "network.net0.egress",
            {"peak": "5000"},
            "8Mbit/s with peak 5000 instead of unset",
        ),
    ],
)
def test_a_drift_shows_what_differs(bench, policy, key, change, has):
    settings = bench.revise(domain(disk() + nic("01")), policy).required.settings
    (setting,) = (each for each in settings if each.key == key)
    found = {slot: value | change for slot, value in setting.slots.items()}
    finding = verification.verify(setting, found, running=True)
    assert (finding.state, finding.reason) == (DRIFTED, f"the guest has {has}")
