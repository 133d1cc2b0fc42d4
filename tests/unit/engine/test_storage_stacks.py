"""Limits and weights on storage where the physical disks alone would mislead."""

import os

import pytest

from tests.fakes import kvm_host
from tests.fakes.kvm_host import ACME
from tests.unit.engine.test_steering import WEIGHT, block, boot, image
from vm_iopolicy.engine.qos import qos_targets

kvm = kvm_host.kvm
HELD = {"riops": 1000}


@pytest.fixture(autouse=True)
def acme(kvm):
    kvm.file("groups.d/acme.yaml", "io: {limit: {read_iops: 1000}}")


def test_a_groups_limit_covers_a_backing_image_on_another_disk(kvm):
    overlay = image(kvm.host.mount("srv", "ext4", "sda") / "a", base=kvm.host.node("sdb"))
    boot(kvm, "db", "", overlay, "acme")
    assert kvm.host.io_max(ACME) == {"sda": HELD, "sdb": HELD}
    (member,) = kvm.qos_targets(qos_targets.SharedLimit)["acme"]
    assert member["devices"] == [kvm.sda.number, kvm.sdb.number]


def test_a_weight_says_that_it_misses_a_backing_image(kvm):
    kvm.host.drive("sdc")
    overlay = image(kvm.host.mount("srv", "ext4", "sda") / "a", base=kvm.host.node("sdc"))
    boot(kvm, "db", WEIGHT, overlay)
    state, reason = kvm.findings("db")["io.weight"]
    assert (state, "the backing image of vda are not weighted: sdc" in reason) == ("enforced", True)


@pytest.mark.parametrize("device", ["md0", "zd0"])
def test_a_strict_member_on_parity_raid_or_a_zvol_is_limited_on_its_own_device(kvm, device):
    kvm.host.raid5("md0")
    kvm.host.virtual("zd0")
    boot(kvm, "db", "strict: true", block(kvm.host.node(device)), "acme")
    assert kvm.host.io_max(ACME) == {device: HELD}
    found = kvm.findings("db")
    assert (found["group.limit"], found["group.weight"][0]) == (("enforced", ""), "not-applicable")
    kvm.stop("db")
    assert kvm.is_clean()


def test_only_a_weight_that_the_group_sets_is_a_fault_on_an_uncalibrated_disk(kvm):
    kvm.host.drive("sdc")
    kvm.boot("db", "", "acme", on=["sdc"])
    assert kvm.run("status", "--check")[0] == 0
    kvm.file("groups.d/acme.yaml", "io: {weight: 100}")
    assert kvm.findings("db")["group.weight"][0] == "unenforceable"


def test_a_disk_that_splits_requests_lets_the_pieces_of_a_volumes_requests_pass(kvm):
    kvm.host.set("sda", "queue/max_sectors_kb", 128)
    volume = kvm.host.logical_volume("vg-db", "sda")
    boot(kvm, "db", "", block(volume), "acme")
    assert kvm.host.io_max(ACME) == {"sda": {"riops": 8000}, os.path.basename(volume): HELD}


def test_a_limit_says_when_it_can_only_count_the_pieces(kvm):
    kvm.host.set("sda", "queue/max_sectors_kb", 128)
    kvm.boot("db", "", "acme")
    assert kvm.host.io_max(ACME) == {"sda": HELD}
    assert kvm.findings("db")["group.limit"][1].startswith("sda splits large requests")


def test_a_weight_and_a_limit_say_that_cached_writes_may_escape(kvm):
    cached = image(kvm.host.mount("srv", "ext4", "sda") / "a", cache="writeback")
    boot(kvm, "db", WEIGHT, cached, "acme")
    found = kvm.findings("db")
    for key in ("io.weight", "group.limit"):
        assert "may charge its writes to another cgroup" in found[key][1]
