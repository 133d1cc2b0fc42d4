"""Limits and weights on storage where the physical disks alone would mislead."""

import pytest

from tests.fakes import kvm_host
from tests.fakes.kvm_host import ACME
from tests.unit.engine.test_automatic_steering import participants
from tests.unit.engine.test_steering import WEIGHT, block, boot, define, entries, image, report
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.engine.qos import governor_status
from vm_iopolicy.governor.cycle import Cycle, QosTargets
from vm_iopolicy.host.block import cost_models, disk_knobs, disks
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


def on_luks(kvm, device="sda"):
    return block(kvm.host.logical_volume("vg-db", kvm.host.luks("vault", device)))


def on_thin_pool(kvm, *members):
    parts = [
        kvm.host.mapped(f"vg-p_{n}", members or ["sda"], f"LVM-{n}") for n in ("tmeta", "tdata")
    ]
    return block(kvm.host.logical_volume("vg-db", kvm.host.mapped("vg-p-tpool", parts, "LVM-p")))


def plain(kvm, name="web", device="sda"):
    return block(kvm.host.logical_volume(f"vg-{name}", device))


def has_iocost(kvm):
    return disk_knobs.iocost_is_on(disks.describe("sda"))


@pytest.mark.parametrize("stack", [on_luks, on_thin_pool])
def test_a_calibrated_disk_is_steered_as_a_whole_while_a_weight_needs_that(kvm, stack):
    boot(kvm, "web", "io: {weight: 200}", plain(kvm))
    boot(kvm, "bare", None, plain(kvm, "bare"))
    boot(kvm, "db", WEIGHT, stack(kvm))
    kvm.apply()
    report(kvm)
    assert participants(kvm) == {"sda": {"db": 400, "web": 200, "bare": 100}}
    for name in ("db", "web"):
        assert kvm.findings(name) == {"io.weight": ("enforced", "throttle on sda")}
    plan = kvm.report("plan")
    assert (plan["shares"], plan["datastore_shares"][0]["controller"]) == ([], "throttle")
    assert not has_iocost(kvm)
    kvm.stop("db")
    kvm.apply()
    assert kvm.findings("web") == {"io.weight": ("enforced", "iocost on sda")}
    assert has_iocost(kvm) and not participants(kvm)


def test_an_array_beneath_luks_is_steered_with_its_plain_volumes(kvm):
    kvm.host.virtual("md1", ["sda"], {"md/level": "raid1", "md/uuid": "mirror"})
    boot(kvm, "db", WEIGHT, on_luks(kvm, "md1"))
    boot(kvm, "web", "io: {weight: 200}", plain(kvm, device="md1"))
    assert participants(kvm) == {"md1": {"db": 400, "web": 200}}
    assert not has_iocost(kvm)


@pytest.mark.parametrize(("stack", "is_advised"), [(on_luks, False), (plain, True)])
def test_doctor_advises_calibration_only_where_iocost_would_be_used(kvm, stack, is_advised):
    kvm.host.drive("sdc")
    boot(kvm, "db", WEIGHT, stack(kvm, device="sdc"))
    assert ("calibrate sdc" in kvm.run("doctor")[1]) == is_advised


def test_guests_with_weights_do_not_keep_each_other_steered_on_a_disk_that_gets_a_model(kvm):
    sdc = kvm.host.drive("sdc")
    for name in ("db", "web"):
        boot(kvm, name, WEIGHT, plain(kvm, name, "sdc"))
    cost_models.save(kvm.paths, sdc, kvm_host.MODEL)
    kvm.apply()
    for name in ("db", "web"):
        assert kvm.findings(name) == {"io.weight": ("enforced", "iocost on sdc")}


def test_a_pool_on_two_disks_keeps_iocost(kvm):
    cost_models.save(kvm.paths, kvm.host.drive("sdc"), kvm_host.MODEL)
    boot(kvm, "db", WEIGHT, on_thin_pool(kvm, "sda", "sdc"))
    assert "one thread" in kvm.findings("db")["io.weight"][1]
    assert has_iocost(kvm) and not participants(kvm)


def test_the_same_minimums_fit_after_a_disk_has_left_iocost(kvm):
    most = int(0.9 * cost_models.small_requests(kvm_host.MODEL))
    kvm.file("host.yaml", "steering: off")
    boot(kvm, "db", f"io: {{minimum: {{iops: {most - 10}}}}}", on_luks(kvm))
    boot(kvm, "web", "io: {minimum: {iops: 5}}", plain(kvm))
    kvm.file("host.yaml", "{}")
    kvm.apply()
    report(kvm, capacity=10)
    boot(kvm, "fits", "strict: true\nio: {minimum: {iops: 5}}", plain(kvm, "fits"))
    assert entries(kvm)[0].minimums == {"db": most - 10, "web": 5, "fits": 5}
    define(kvm, "more", "io: {minimum: {iops: 5}}", plain(kvm, "more"))
    assert kvm.start("more") is not None


def test_a_strict_weight_on_a_calibrated_disk_starts_before_the_service(kvm):
    define(kvm, "db", "strict: true\n" + WEIGHT, on_luks(kvm))
    kvm.apply()
    kvm.host.stop_service()
    assert kvm.start("db") is None
    assert kvm.findings("db")["io.weight"][0] == "unenforceable"


def test_a_strict_disk_weight_starts_though_a_neighbour_has_its_disk_steered(kvm):
    boot(kvm, "db", WEIGHT, on_luks(kvm))
    folder = kvm.host.mount("srv", "ext4", "sda")
    policy = "strict: true\nio: {limit: {iops: 900}}\ndisks: {vda: {weight: 50}}"
    define(kvm, "web", policy, image(folder / "a") + image(folder / "b", "b"))
    kvm.apply()
    assert kvm.start("web") is None
    assert "shares its cap" in kvm.findings("web")["disks.vda.weight"][1]


@pytest.mark.parametrize(
    "settings",
    ["steering: off", "disks: {SDA: {controller: iocost}}", "disks: {SDA: {latency: 5ms}}"],
)
def test_a_weight_that_stays_on_iocost_says_that_one_thread_writes_for_all(kvm, settings):
    kvm.file("host.yaml", settings.replace("SDA", kvm.host.node("sda")))
    boot(kvm, "db", "strict: true\n" + WEIGHT, on_luks(kvm))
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
    assert "weights do not hold its writes" in found["io.weight"][1]
    for key in ("io.weight", "group.limit"):
        assert "may charge its writes to another cgroup" in found[key][1]
