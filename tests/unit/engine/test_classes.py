"""A class must neither starve a guest of its weight nor hold up the host for long."""

import pytest

from tests.fakes import kvm_host
from vm_iopolicy.engine import ledger
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import disk_knobs

kvm = kvm_host.kvm
REALTIME = "io: {class: realtime}"


def wait_file(name):
    return f"/sys/class/block/{name}/queue/iosched/prio_aging_expire"


def use_deadline(kvm):
    disk_knobs.Scheduler.of(kvm.sda).write("mq-deadline")


@pytest.mark.parametrize("io_class", ["idle", "realtime"])
def test_a_class_is_not_set_beside_a_weight(kvm, io_class):
    use_deadline(kvm)
    kvm.boot("db", f"io: {{weight: 25, class: {io_class}}}")
    assert set(kvm.host.priorities.values()) == {0}
    why = "not set, because weights rank the guests on sda"
    assert kvm.findings("db")["io.class"] == ("not-applicable", why)


def test_a_class_is_removed_when_another_guest_brings_weights(kvm):
    kvm.boot("urgent", REALTIME)
    assert set(kvm.host.priorities.values()) != {0}
    kvm.boot("db", "io: {weight: 400}")
    kvm.apply()
    assert set(kvm.host.priorities.values()) == {0}


@pytest.mark.parametrize("scheduler", ["none", "mq-deadline"])
def test_others_wait_briefly_for_as_long_as_a_realtime_guest_runs(kvm, scheduler):
    disk_knobs.Scheduler.of(kvm.sda).write(scheduler)
    before = kvm.host.snapshot()
    kvm.boot("a", REALTIME)
    kvm.boot("b", REALTIME)
    assert kvm.findings("a")["io.class"] == (
        "enforced",
        "it can keep others on sda waiting for 0.1 s",
    )
    kvm.stop("a")
    assert kernel_files.read(wait_file("sda")) == "100"
    kvm.stop("b")
    assert not ledger.Ledger(kvm.paths).knobs()
    assert kvm.host.snapshot()[0].items() >= before[0].items()
    assert disk_knobs.Scheduler.of(kvm.sda).read() == scheduler


@pytest.mark.parametrize(("rotational", "wait"), [(0, "100"), (1, "2500")])
def test_without_a_model_the_wait_follows_the_kind_of_disk(kvm, rotational, wait):
    kvm.host.drive("sdc")
    kvm.host.set("sdc", "queue/rotational", rotational)
    kvm.boot("db", REALTIME, on=["sdc"])
    assert kernel_files.read(wait_file("sdc")) == wait


def test_an_administrators_shorter_wait_stays(kvm):
    use_deadline(kvm)
    kernel_files.write(wait_file("sda"), "40")
    kvm.boot("db", REALTIME)
    assert kernel_files.read(wait_file("sda")) == "40"


def test_a_disk_that_is_to_be_left_alone_keeps_its_wait_and_status_reports_it(kvm):
    use_deadline(kvm)
    kvm.disks(sda="{controller: 'off'}")
    kvm.boot("db", REALTIME)
    assert kvm.findings("db")["io.class"][1].endswith("waiting for 10 s")


def test_an_idle_guest_leaves_the_wait_alone(kvm):
    kvm.boot("db", "io: {class: idle}")
    assert kernel_files.read(wait_file("sda")) == "10000"


def test_the_ledger_has_only_kinds_that_release_0_4_0_knows(kvm):
    kvm.boot("db", REALTIME)
    kinds = {knob.kind for knob in ledger.Ledger(kvm.paths).knobs()}
    assert kinds == {"scheduler", "ioprio"}
