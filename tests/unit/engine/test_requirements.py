from functools import partial
from types import SimpleNamespace

import pytest

from vm_iopolicy.engine import ledger, requirement_checks, requirements
from vm_iopolicy.engine.guest import GuestDisk
from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.engine.settings import disk_controllers
from vm_iopolicy.engine.settings.guest_images import Cap
from vm_iopolicy.host import ioprio, kernel_files
from vm_iopolicy.host.block import cost_models, disk_knobs
from vm_iopolicy.policy.runtime.resolved import Policy

MODEL = dict.fromkeys(cost_models.KEYS, 5000)
WEIGHT = {"weight": 400}


class Case:
    def __init__(self, engine, sda):
        self.engine, self.host, self.sda = engine, engine.host, sda
        self.process = self.host.spawn("db")
        self.entry = {}
        self.steering = "auto"
        self.joined = None
        self.exposed = False
        self.put_on(self.host.node("sda"))

    def put_on(self, path, direct=True, kind="block"):
        self.disk = GuestDisk("vda", path and str(path), kind, False, direct)

    def image_on(self, filesystem):
        image = self.host.mount("images", filesystem, "sda" if filesystem == "ext4" else "") / "a"
        image.touch()
        return image

    def calibrate(self):
        cost_models.save(self.engine.paths, self.sda, MODEL)

    def assess(self, io=None, disk=None, group=None):
        settings = {"io": io or {}} | ({"group": group} if group else {})
        shares = {"group_weight": group and 200, "group_limit": {}, "disk_weights": []}
        policy = SimpleNamespace(settings=settings, disk=lambda *_: disk or {}, **shares)
        policy.is_weighted = Policy.is_weighted.fget(policy)
        policy.has_weight_for = partial(Policy.has_weight_for, policy)
        self.guest = self.engine.guest("db", self.process)._replace(
            disks=[self.disk], group=self.joined, sleeps_with_requests=lambda: self.exposed
        )
        host = disk_controllers.HostDisks(
            {"disks": {self.host.node("sda"): self.entry}, "steering": self.steering},
            self.engine.paths,
        )
        return requirements.assess(self.guest, policy, host, lambda *_: Cap(throttle="vda"))

    def verify(self, setting):
        finding = requirement_checks.verify(setting, self.guest, ledger.Ledger(self.engine.paths))
        return f"{finding.state}: {finding.reason}"

    def status(self, **policy):
        """Of the only setting, once it has been applied."""
        (setting,) = self.assess(**policy)
        self.engine.apply("db", setting.targets, self.process)
        return self.verify(setting)


@pytest.fixture
def case(engine, sda):
    return Case(engine, sda)


def test_a_weight_without_a_model_or_steering_is_unenforceable_and_no_rate_is_fixed(case, sda):
    case.steering = "off"
    assert case.status(io=WEIGHT) == (
        "unenforceable: sda has no I/O controller; run: vm-iopolicy calibrate sda; "
        "to have the service steer it, remove from host.yaml: steering: off"
    )
    assert not disk_knobs.iocost_is_on(sda)


def test_a_weight_sets_the_model_before_the_rate_on_the_disk_beneath(case, host):
    case.calibrate()
    host.virtual("dm-0", ["sda"])
    case.put_on(host.node("dm-0"))
    writes = []
    host.after_write = lambda name, _: writes.append(name.rpartition("/")[2])
    assert case.status(io=WEIGHT) == "enforced: iocost on sda"
    assert writes == ["io.cost.model", "io.cost.qos", "systemctl"]


def test_the_rate_yields_once_ten_requests_wait_in_the_disk_and_never_passes_the_model():
    line = disk_knobs.CostControl.line(MODEL | {"rrandiops": 100})
    assert line.endswith("rpct=90.00 rlat=100000 wpct=90.00 wlat=25000 min=90.00 max=10000.00")


def test_a_weight_whose_controller_was_switched_off_has_drifted(case, sda):
    case.entry = {"model": MODEL}
    case.status(io=WEIGHT)
    disk_knobs.CostControl.of(sda).write("enable=0 ctrl=auto")
    assert case.verify(*case.assess(io=WEIGHT)).startswith("drifted: the iocost controller of sda")


def test_a_shut_off_guests_weight_is_pending(case):
    case.calibrate()
    case.process = None
    assert case.verify(*case.assess(io=WEIGHT)) == "pending: takes effect at the next start"


def test_a_kernel_without_iocost(case, host):
    case.calibrate()
    (host.root / "sys/fs/cgroup/io.cost.qos").unlink()
    host.write("sys/fs/cgroup/cgroup.controllers", "io")
    assert isinstance(case.assess(io=WEIGHT)[0].targets[0].knob, qos_targets.Steering)
    case.steering = "off"
    assert case.status(io=WEIGHT).startswith("unenforceable: this kernel has no iocost")


def test_controller_off_leaves_the_disk_alone_and_counts_the_administrators_own(case, sda):
    case.calibrate()
    case.entry = {"controller": "off"}
    assert case.status(io=WEIGHT) == (
        "unenforceable: sda has no I/O controller, and host.yaml says off"
    )
    assert not disk_knobs.iocost_is_on(sda)
    disk_knobs.Scheduler.of(sda).write(disk_knobs.FAIR_BFQ)
    assert case.status(io=WEIGHT) == "enforced: bfq on sda"


@pytest.mark.parametrize(
    ("weight", "expected"),
    [(1000, "enforced: bfq on sda"), (1001, "unenforceable: BFQ's highest weight is 1000")],
)
def test_controller_bfq(case, sda, weight, expected):
    case.entry = {"controller": "bfq"}
    assert case.status(io={"weight": weight}) == expected
    assert kernel_files.read("/sys/class/block/sda/queue/iosched/low_latency") == "0"


def test_a_weight_on_nfs_or_network_storage_is_unenforceable_without_steering(case):
    case.steering = "off"
    case.calibrate()
    case.put_on(case.image_on("nfs4"))
    assert case.status(io=WEIGHT).startswith(f"unenforceable: vda: {case.disk.path} is on nfs4")
    case.put_on(None, kind="network")
    assert case.status(io=WEIGHT).startswith("unenforceable: vda is network storage")


def test_a_weight_on_a_lun_that_is_passed_through_is_unenforceable(case):
    case.calibrate()
    case.disk = case.disk._replace(passthrough=True)
    assert case.status(io=WEIGHT).startswith("unenforceable: vda is a LUN")


@pytest.mark.parametrize(
    ("exposed", "held", "state"), [(True, 20, "pending"), (False, 1, "enforced")]
)
def test_a_weight_that_would_freeze_a_running_guest_waits(case, exposed, held, state):
    case.calibrate()
    case.exposed = exposed
    assert case.status(io={"weight": 1}).startswith(state)
    assert case.assess(io={"weight": 1})[0].targets[-1].knob.read()["weight"] == held


def test_a_groups_weight_waits_for_the_guest_to_join(case, host):
    case.calibrate()
    host.cgroup("/machine.slice")
    assert case.status(group="acme") == "pending: the guest joins the group at its next start"
    assert kernel_files.read("/sys/fs/cgroup/machine.slice/io.weight") == "default 100"


def test_a_groups_weight_goes_on_the_slice(case, host):
    case.calibrate()
    group = host.cgroup("/machine.slice/machine-acme.slice")
    host.scope = lambda pid: f"{group}/machine-qemu-{pid}.scope"
    case.joined = "acme"
    assert case.status(group="acme") == "enforced: iocost on sda"
    assert kernel_files.read(f"/sys/fs/cgroup{group}/io.weight") == "default 200"


def test_a_class_reaches_every_thread_and_brings_mq_deadline(case, host, sda):
    assert case.status(io={"io_class": "idle"}) == "enforced: "
    assert list(host.priorities.values()) == [3 << ioprio.CLASS_SHIFT] * 2
    assert disk_knobs.Scheduler.of(sda).read() == "mq-deadline"


def test_a_class_cannot_rank_where_the_scheduler_may_not_change(case):
    case.entry = {"controller": "off"}
    assert case.status(io={"io_class": "idle"}) == (
        "unenforceable: sda is not on mq-deadline, and host.yaml says off"
    )


def test_a_class_cannot_rank_where_weights_do(case, sda):
    case.calibrate()
    assert case.assess(io={"io_class": "idle", **WEIGHT})[1].state == "not-applicable"
    disk_knobs.CostControl.of(sda).write(disk_knobs.CostControl.line(MODEL))
    assert case.status(io={"io_class": "idle"}) == (
        "unenforceable: not set, because weights rank the guests on sda; "
        "give this guest an io.weight"
    )


def test_a_priority_is_set_and_said_to_rank_nothing(case, host):
    assert case.status(io={"priority": 7}).startswith("not-applicable: set on every thread")
    assert set(host.priorities.values()) == {2 << ioprio.CLASS_SHIFT | 7}


@pytest.mark.parametrize(
    ("where", "direct", "expected"),
    [
        ("disk", True, "enforced"),
        ("disk", False, "pending: the guest opened the device before it was set"),
        ("partition", False, "unenforceable: read-ahead can be set only for the whole disk"),
        ("file", False, "unenforceable: read-ahead can be set only for the whole filesystem"),
        ("file", True, "not-applicable: direct I/O reads nothing ahead"),
        ("network", False, "not-applicable: it has no device on this host"),
    ],
)
def test_read_ahead(case, host, sda, monkeypatch, where, direct, expected):
    monkeypatch.setattr(ledger, "now", lambda: case.process.started_at() + 1)
    host.partition("sda1", "sda")
    paths = {"disk": host.node("sda"), "partition": host.node("sda1"), "network": None}
    case.put_on(paths.get(where, case.image_on("ext4")), direct)
    assert case.status(disk={"read_ahead": 1 << 20}).startswith(expected)
    assert disk_knobs.ReadAhead.of(sda).read() == (1024 if where == "disk" else 128)


def test_read_ahead_that_another_guest_sets_higher(case, engine, sda):
    engine.apply("other", case.assess(disk={"read_ahead": 1 << 20})[0].targets)
    assert case.status(disk={"read_ahead": 0}).startswith("unenforceable: another guest")


@pytest.mark.parametrize("wanted", ["phy", "tap", "loop"])
def test_backing(case, host, wanted):
    image = case.image_on("ext4")
    host.loop("loop0", image)
    paths = {"phy": host.node("sda"), "tap": image, "loop": host.node("loop0"), "": f"{image}.gone"}
    for kind, path in paths.items():
        case.put_on(path)
        state = "enforced" if kind == wanted else "unenforceable"
        assert case.status(disk={"backing": wanted}).startswith(state)
