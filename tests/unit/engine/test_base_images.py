"""Many guests read one base image, which must not decide whether they may start."""

import os

import pytest

from tests.fakes import kvm_host
from tests.fakes.kvm_host import ACME
from tests.unit.engine.test_steering import FILE, WEIGHT, boot, image
from tests.unit.hypervisors.test_backing_chains import qcow2
from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.host.block import disk_knobs, images

kvm = kvm_host.kvm
STRICT = "strict: true\n"


@pytest.fixture
def srv(kvm):
    kvm.file("groups.d/acme.yaml", "io: {limit: {read_iops: 1000}}")
    return kvm.host.mount("srv", "ext4", "sda")


def test_a_groups_limit_covers_a_base_on_another_disk(kvm, srv):
    boot(kvm, "db", "", image(srv / "a", base=kvm.host.node("sdb")), "acme")
    assert kvm.host.io_max(ACME) == {"sda": {"riops": 1000}, "sdb": {"riops": 1000}}
    (member,) = kvm.qos_targets(qos_targets.SharedLimit)["acme"]
    assert member["devices"] == [kvm.sda.number, kvm.sdb.number]


def test_a_strict_member_starts_with_a_base_on_nfs_and_its_limit_says_so(kvm, srv):
    (base := kvm.host.nfs() / "base").touch()
    boot(kvm, "db", STRICT, image(srv / "a", base=base), "acme")
    state, reason = kvm.findings("db")["group.limit"]
    assert state == "enforced" and "the backing image of vda are not limited" in reason


@pytest.mark.parametrize("controller", ["auto", "iocost", "bfq"])
def test_nothing_is_reserved_or_required_on_the_disk_of_a_base(kvm, srv, controller):
    kvm.disks(sdb=f"{{controller: {controller}}}")
    policy = STRICT + "io: {weight: 2000, minimum: {iops: 3000}}"
    boot(kvm, "db", policy, image(srv / "a", base=kvm.host.node("sdb")))
    assert kvm.reservations() == {"sda": {"db": 3000}}
    assert "backing image" in kvm.findings("db")["io.minimum"][1]


def test_the_disk_of_a_base_gets_iocost_only_if_host_yaml_asks_for_it(kvm, srv):
    boot(kvm, "db", WEIGHT, image(srv / "a", base=kvm.host.node("sdb")))
    state, reason = kvm.findings("db")["io.weight"]
    assert state == "enforced" and "the backing image of vda are not weighted: sdb" in reason
    kvm.boot("urgent", STRICT + "io: {class: realtime}", on=["sdb"])
    kvm.stop("urgent")
    kvm.disks(sdb="{controller: iocost}")
    kvm.apply("db")
    assert disk_knobs.iocost_is_on(kvm.sdb)
    assert kvm.findings("db")["io.weight"] == ("enforced", "iocost on sda, iocost on sdb")


def test_a_class_holds_although_weights_share_the_disk_of_the_base(kvm, srv):
    kvm.boot("other", WEIGHT, on=["sdb"])
    boot(kvm, "db", STRICT + "io: {class: realtime}", image(srv / "a", base=kvm.host.node("sdb")))
    assert kvm.findings("db")["io.class"][0] == "enforced"


def test_the_weights_of_two_disks_do_not_clash_over_a_base(kvm, srv):
    data = kvm.host.mount("srv/data", "ext4", "sdb")
    disks = image(srv / "a", base=kvm.host.node("sdb")) + image(data / "b", "b")
    boot(kvm, "db", STRICT + "disks: {vda: {weight: 400}, vdb: {weight: 200}}", disks)
    assert {state for state, _ in kvm.findings("db").values()} == {"enforced"}


@pytest.mark.parametrize(
    "name",
    [r'json:{"filename": "/\ud800"}', r'json:{"filename": "/\udcff\n"}', "a" * 9000, "fifo"],
    ids=["surrogate", "unprintable", "long", "fifo"],
)
def test_no_name_in_a_header_upsets_a_start_or_its_finding(kvm, srv, name):
    os.mkfifo(srv / "fifo")
    path = qcow2(srv / "a", name)
    disk = FILE.format(path=path, letter="a", cache="none", inside="", format="qcow2")
    boot(kvm, "db", STRICT + WEIGHT, disk)
    state, reason = kvm.findings("db")["io.weight"]
    assert (state, reason.isprintable(), len(reason) < 1200) == ("enforced", True, True)


def test_a_kernel_file_that_a_header_names_is_not_read():
    assert images.first_bytes("/proc/self/status", 64) == b""
