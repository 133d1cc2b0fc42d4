"""Limits and weights on storage where the physical disks alone would mislead."""

import pytest

from tests.fakes import kvm_host
from tests.fakes.kvm_host import ACME
from tests.unit.engine.test_steering import WEIGHT, block, boot, image
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.engine.qos import governor_status
from vm_iopolicy.governor.cycle import Cycle, QosTargets
from vm_iopolicy.host.cgroup import hierarchy, io_max

kvm = kvm_host.kvm
HELD = {"riops": 1000}


@pytest.fixture(autouse=True)
def acme(kvm):
    kvm.file("groups.d/acme.yaml", "io: {limit: {read_iops: 1000}}")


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
    kvm.file("host.yaml", "steering: off")
    kvm.boot("db", "", "acme", on=["sdc"])
    assert kvm.run("status", "--check")[0] == 0
    kvm.file("groups.d/acme.yaml", "io: {weight: 100}")
    assert kvm.findings("db")["group.weight"][0] == "unenforceable"


def test_only_the_governor_lets_the_pieces_of_a_volumes_requests_pass(kvm):
    kvm.host.set("sda", "queue/max_sectors_kb", 128)
    volume = kvm.host.logical_volume("vg-db", "sda")
    scope = boot(kvm, "db", "", block(volume), "acme")
    assert kvm.host.io_max(ACME) == {"sda": HELD}
    cycle = Cycle()
    cycle.share(QosTargets.of(Ledger(kvm.paths)))
    lines = {file: io_max.limits_in(line) for (file, _), line in cycle.lines().items()}
    assert lines == {
        f"{hierarchy.TOP}{ACME}/io.max": {"riops": 8000},
        f"{hierarchy.TOP}{scope}/io.max": HELD,
    }


def test_a_limit_holds_for_a_partition_beside_volumes_on_a_disk_that_splits_requests(kvm):
    kvm.host.set("sda", "queue/max_sectors_kb", 128)
    for name in ("sda1", "sda2"):
        kvm.host.partition(name, "sda")
    kvm.host.logical_volume("vg-other", "sda2")
    boot(kvm, "db", "", block(kvm.host.node("sda1")), "acme")
    assert kvm.host.io_max(ACME) == {"sda": HELD}


def test_a_weight_says_that_one_thread_writes_for_all_guests_on_luks(kvm):
    volume = kvm.host.logical_volume("vg-db", kvm.host.luks("vault", "sda"))
    boot(kvm, "db", "strict: true\n" + WEIGHT, block(volume))
    state, reason = kvm.findings("db")["io.weight"]
    assert state == "enforced" and reason.startswith("iocost on sda; ") and "vault" in reason
    kvm.disks(sda="{controller: bfq}")
    kvm.apply("db")
    assert "vault" not in kvm.findings("db")["io.weight"][1]


def test_a_limit_on_a_volume_says_that_pieces_count_while_the_service_is_stopped(kvm, monkeypatch):
    kvm.host.set("sda", "queue/max_sectors_kb", 128)
    boot(kvm, "db", "", block(kvm.host.logical_volume("vg-db", "sda")), "acme")
    assert kvm.findings("db")["group.limit"] == ("enforced", "")
    monkeypatch.setattr(governor_status, "is_governed", lambda: False)
    assert "sda splits large requests" in kvm.findings("db")["group.limit"][1]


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
