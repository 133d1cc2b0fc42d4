"""disks.NAME.weight: one weight for a guest on each physical disk."""

from tests.fakes import kvm_host
from vm_iopolicy.host.block import cost_models, disks

kvm = kvm_host.kvm
BOTH = ("sda", "sdb")


def test_a_disks_weight_replaces_the_guests_on_its_own_physical_disk_only(kvm):
    scope = kvm.boot("db", "io: {weight: 400}\ndisks: {vdb: {weight: 50}}", on=BOTH)
    assert kvm.host.weights(scope) == {"default": 400, "sdb": 50}
    assert kvm.findings("db") == {
        "io.weight": ("enforced", "on sdb, vdb's weight applies instead"),
        "disks.vdb.weight": ("enforced", "iocost on sdb"),
    }
    kvm.policy("db", "disks: {vda: {weight: 700}}")
    kvm.apply()
    assert kvm.host.weights(scope) == {"default": 100, "sda": 700}
    assert kvm.host.cost("qos", kvm.sdb)["enable"] == "0"
    kvm.run("revert")
    assert kvm.host.weights(scope) == {"default": 100}


def test_a_disk_that_spans_two_physical_ones_has_its_weight_on_both(kvm):
    kvm.host.virtual("md0", BOTH)
    scope = kvm.boot("db", "disks: {'*': {weight: 300}}", on=["md0"])
    assert kvm.host.weights(scope) == {"default": 100, "sda": 300, "sdb": 300}


def test_of_two_disks_on_one_physical_disk_the_higher_weight_applies(kvm):
    kvm.host.virtual("dm-0", ["sda"])
    scope = kvm.boot("db", "disks: {vda: {weight: 50}, vdb: {weight: 300}}", on=["sda", "dm-0"])
    assert kvm.host.weights(scope) == {"default": 100, "sda": 300}
    assert kvm.findings("db") == {
        "disks.vda.weight": ("unenforceable", "it shares sda with vdb, whose weight 300 applies"),
        "disks.vdb.weight": ("enforced", "iocost on sda"),
    }


def test_one_disk_on_bfq_and_one_on_iocost(kvm):
    kvm.disks(sdb="{controller: bfq}")
    scope = kvm.boot("db", "disks: {vda: {weight: 200}, vdb: {weight: 600}}", on=BOTH)
    assert kvm.host.weights(scope) == {"default": 100, "sda": 200}
    assert kvm.host.weights(scope, "io.bfq.weight") == {"default": 100, "sdb": 600}
    assert kvm.findings("db")["disks.vdb.weight"] == ("enforced", "bfq on sdb")
    kvm.policy("db", "disks: {vdb: {weight: 2000}}")
    assert "BFQ's highest weight is 1000" in kvm.apply()
    assert kvm.host.weights(scope, "io.bfq.weight")["sdb"] == 1000


def test_a_bfq_scheduler_beneath_iocost_takes_no_weight_of_its_own(kvm):
    kvm.host.kernel_write("/sys/class/block/sda/queue/scheduler", "bfq")
    scope = kvm.boot("db", "disks: {vda: {weight: 300}}")
    assert kvm.host.weights(scope) == {"default": 100}
    assert kvm.findings("db")["disks.vda.weight"] == (
        "unenforceable",
        "sda has the BFQ scheduler; change that, or set controller: bfq",
    )


def test_a_weight_that_would_freeze_qemu_is_raised_to_20(kvm):
    policy = "io: {weight: 400}\ndisks: {vdb: {weight: 5}}"
    exposed, safe = kvm.boot("a", policy, on=BOTH, aio="native"), kvm.boot("b", policy, on=BOTH)
    assert kvm.host.weights(exposed) == {"default": 400, "sdb": 20}
    assert kvm.host.weights(safe) == {"default": 400, "sdb": 5}
    findings = kvm.findings("a")
    assert findings["io.weight"][0] == "enforced"
    assert findings["disks.vdb.weight"] == (
        "pending",
        "raised to 20 until the next start: less would freeze the guest",
    )


def test_a_weight_on_an_uncalibrated_disk_costs_the_guest_nothing_else(kvm):
    kvm.host.drive("sdc")
    scope = kvm.boot("db", "disks: {vda: {weight: 300}, vdb: {weight: 50}}", on=["sda", "sdc"])
    assert kvm.host.weights(scope) == {"default": 100, "sda": 300}
    assert kvm.findings("db")["disks.vdb.weight"] == ("pending", "the service has not seen sdc yet")


def test_io_weight_says_when_a_disks_weight_has_taken_its_only_physical_disk(kvm):
    kvm.host.virtual("dm-0", ["sda"])
    scope = kvm.boot("db", "io: {weight: 800}\ndisks: {vdb: {weight: 50}}", on=["sda", "dm-0"])
    assert kvm.host.weights(scope) == {"default": 800, "sda": 50}
    assert kvm.findings("db")["io.weight"] == (
        "not-applicable",
        "on sda, vdb's weight applies instead",
    )


def test_a_disks_weight_lands_on_a_multipath_device_that_has_one_path(kvm):
    queue = {"queue/scheduler": "[none] mq-deadline bfq", "mq/0/cpu_list": "0"}
    kvm.host.virtual("dm-0", ["sda"], {**queue, "dm/uuid": "mpath-36001"})
    cost_models.save(kvm.paths, disks.describe("dm-0"), kvm_host.MODEL)
    scope = kvm.boot("db", "disks: {vda: {weight: 300}}", on=["dm-0"])
    assert kvm.host.weights(scope) == {"default": 100, "dm-0": 300}
    assert kvm.findings("db") == {"disks.vda.weight": ("enforced", "iocost on dm-0")}
    kvm.run("revert")
    assert kvm.host.weights(scope) == {"default": 100}
