"""When `controller: auto` chooses steering, and what it leaves as it is."""

import os

import pytest

from tests.fakes import kvm_host
from tests.unit.engine.test_steering import (
    NBD,
    WEIGHT,
    block,
    boot,
    define,
    entries,
    image,
    report,
)
from vm_iopolicy.actions import package_removal
from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.host.block import cost_models, disk_knobs, remote_devices
from vm_iopolicy.hypervisors.libvirt.connection import DomainHandle
from vm_iopolicy.policy import store
from vm_iopolicy.service import loop

kvm = kvm_host.kvm


@pytest.fixture
def sdc(kvm):
    return kvm.host.drive("sdc")


def volume(kvm, name, *members):
    return block(kvm.host.logical_volume(f"vg-{name}", *members or ["sdc"]))


def participants(kvm):
    return {
        each.name: {guest["name"]: guest["weight"] for guest in each.participants}
        for each in entries(kvm)
    }


@pytest.mark.parametrize("name", ["sdc", "md0", "nfs://filer", "nbd://filer"])
def test_a_weight_alone_has_its_storage_steered_until_one_line_turns_that_off(kvm, sdc, name):
    kvm.host.raid5()
    disk = {"nfs://filer": image(kvm.host.nfs() / "db"), "nbd://filer": NBD}.get(name)
    boot(kvm, "db", "strict: true\n" + WEIGHT, disk or volume(kvm, "db", name))
    report(kvm)
    assert kvm.findings("db") == {"io.weight": ("enforced", f"throttle on {name}")}
    assert kvm.report("plan")["datastore_shares"][0]["controller"] == "throttle"
    kvm.file("host.yaml", "steering: off\ndatastores: {md0: {controller: throttle}}")
    kvm.run("apply")
    state, reason = kvm.findings("db")["io.weight"]
    assert (state, reason.endswith("steering: off"), entries(kvm)) == ("unenforceable", True, [])


@pytest.mark.parametrize("controller", ["off", "iocost"])
def test_a_disk_with_another_controller_is_not_steered(kvm, sdc, controller):
    kvm.disks(sdc=f"{{controller: {controller}}}")
    boot(kvm, "db", WEIGHT, volume(kvm, "db"))
    assert (kvm.findings("db")["io.weight"][0], entries(kvm)) == ("unenforceable", [])


def test_nothing_is_recorded_or_shown_while_no_setting_needs_steering(kvm, sdc):
    kvm.file("groups.d/acme.yaml", "io: {limit: {iops: 700}}")
    boot(kvm, "bare", None, volume(kvm, "bare"))
    boot(kvm, "member", "", volume(kvm, "member"), "acme")
    boot(kvm, "limited", "disks: {vda: {cache: none}}", image(kvm.host.nfs() / "a"))
    boot(kvm, "calibrated", WEIGHT, block(kvm.host.node("sda")))
    boot(kvm, "volatile", WEIGHT, image(kvm.host.mount("ram", "tmpfs", "none") / "a"))
    kvm.apply()
    assert kvm.qos_targets(qos_targets.Steering) == {}
    assert {each["controller"] for each in kvm.report("status")["datastores"]} == {None}


def test_neighbours_and_jobs_take_part_only_while_a_guest_has_a_weight(kvm, sdc):
    kvm.file("groups.d/acme.yaml", "{}")
    kvm.host.unit("backup.service", "acme")
    boot(kvm, "bare", None, volume(kvm, "bare"))
    boot(kvm, "web", "{}", volume(kvm, "web"))
    boot(kvm, "db", WEIGHT, volume(kvm, "db"))
    assert participants(kvm) == {"sdc": {"db": 400}}
    assert kvm.run("status", "--check", "web")[0] == 0
    assert kvm.apply() == ""
    assert participants(kvm) == {"sdc": {"db": 400, "bare": 100, "web": 100, "backup.service": 100}}
    kvm.stop("db")
    assert entries(kvm) == []
    assert kvm.run("status", "--check", "web", "bare")[0] == 0
    kvm.apply()
    assert kvm.qos_targets(qos_targets.Steering) == {}


def test_the_service_looks_at_every_guest_when_steering_begins_or_ends(kvm, monkeypatch):
    service, sweeps = loop.Service(kvm.paths), []
    monkeypatch.setattr(service._connections, "connect", lambda may_start: False)
    monkeypatch.setattr(service, "_schedule_domains", lambda _, only: sweeps.append(only))
    boot(kvm, "db", WEIGHT, NBD)
    service._find_work(files_changed=True)
    for change in (lambda: None, lambda: kvm.stop("db")):
        change()
        service._governor._refresh()
        for _ in range(2):
            service._find_work(files_changed=False)
    assert sweeps == [None] * 3


@pytest.mark.parametrize(
    ("before", "edits", "is_steered"),
    [
        ("{}", ["steering: off"], False),
        ("{}", ["steering: off", "{}"], True),
        ("{}", ["steering: off", "steering: ["], False),
        ("apply: manual", ["apply: manual\nsteering: off"], True),
    ],
)
def test_the_service_obeys_steering_off_whatever_the_ledger_has(
    kvm, sdc, before, edits, is_steered
):
    kvm.file("host.yaml", before)
    define(kvm, "db", WEIGHT, volume(kvm, "db"))
    kvm.apply()
    assert kvm.start("db") is None
    service = loop.Service(kvm.paths)
    for text in (before, *edits):
        kvm.file("host.yaml", text)
        service._repair_host(store.load(kvm.paths))
        service._governor.run_cycle()
    assert participants(kvm) == {"sdc": {"db": 400}}
    assert bool(service._governor._steering) == is_steered


def test_a_busy_neighbour_joins_and_leaves_without_waiting(kvm, sdc, monkeypatch):
    boot(kvm, "web", None, volume(kvm, "web"))
    boot(kvm, "db", WEIGHT, volume(kvm, "db"))
    jobs = {"web": "has a job running"}
    monkeypatch.setattr(DomainHandle, "why_busy", lambda domain: jobs.get(domain.name))
    assert kvm.apply() == ""
    assert participants(kvm) == {"sdc": {"db": 400, "web": 100}}
    kvm.stop("db")
    kvm.apply()
    assert kvm.qos_targets(qos_targets.Steering) == {}


def test_status_names_a_neighbour_that_cannot_be_capped(kvm):
    boot(kvm, "db", WEIGHT, NBD)
    boot(kvm, "web", None, NBD)
    kvm.apply()
    report(kvm, {"trouble": "the domain has a job running"})
    assert "web is not being steered: the domain has a job running" in kvm.run("status")[1]


def test_a_model_moves_running_guests_to_iocost_and_its_removal_moves_them_back(kvm, sdc):
    boot(kvm, "db", WEIGHT, volume(kvm, "db"))
    boot(kvm, "web", None, volume(kvm, "web"))
    kvm.apply()
    cost_models.save(kvm.paths, sdc, kvm_host.MODEL)
    kvm.apply()
    assert kvm.findings("db")["io.weight"] == ("enforced", "iocost on sdc")
    assert kvm.qos_targets(qos_targets.Steering) == {}
    os.remove(cost_models.record_path(kvm.paths, sdc))
    kvm.apply("db")
    kvm.apply("web")
    assert participants(kvm) == {"sdc": {"db": 400, "web": 100}}
    assert not disk_knobs.iocost_is_on(sdc)


def test_a_latency_target_steers_an_uncalibrated_disk(kvm, sdc):
    kvm.disks(sdc="{latency: 5ms}")
    boot(kvm, "web", None, volume(kvm, "web"))
    kvm.apply()
    report(kvm)
    assert kvm.host_findings() == {("sdc", "latency"): ("enforced", "throttle on sdc")}
    assert participants(kvm) == {"sdc": {"web": 100}}


def test_an_encrypted_device_and_a_plain_volume_on_one_disk_are_steered_together(kvm, sdc):
    crypt = os.path.basename(kvm.host.luks("secret", "sdc"))
    boot(kvm, "db", WEIGHT, volume(kvm, "db", crypt))
    boot(kvm, "web", None, volume(kvm, "web"))
    kvm.apply()
    assert participants(kvm) == {"sdc": {"db": 400, "web": 100}}
    assert [each["name"] for each in kvm.report("status")["datastores"]] == ["sdc"]


def test_a_backing_image_is_steered_only_beneath_an_image_that_is(kvm, sdc):
    local = kvm.host.mount("srv", "ext4", "sda")
    boot(kvm, "a", WEIGHT, image(local / "a", base=kvm.host.node("sdc")))
    assert (kvm.findings("a")["io.weight"][0], entries(kvm)) == ("enforced", [])
    boot(kvm, "b", WEIGHT, image(kvm.host.nfs() / "b", base=kvm.host.node("sdc")))
    kvm.apply()
    assert participants(kvm) == {"nfs://filer": {"b": 400}, "sdc": {"b": 400}}


@pytest.mark.parametrize(("local", "steered"), [(["sda"], []), (["sdc"], ["sdc"]), ([], [])])
def test_the_lun_of_a_migration_is_not_steered(kvm, sdc, local, steered):
    kvm.host.iscsi_lun("sdd")
    target = f"{remote_devices.MIGRATION_TARGET}:1"
    kvm.host.write("sys/class/iscsi_session/session1/targetname", target)
    boot(kvm, "db", WEIGHT, volume(kvm, "db", *local, "sdd"))
    assert [*participants(kvm)] == steered


def test_a_learnt_capacity_refuses_no_start(kvm):
    boot(kvm, "a", "io: {minimum: {iops: 600}}", NBD)
    report(kvm, capacity=1000)
    boot(kvm, "b", "io: {minimum: {iops: 600}}", NBD)
    assert entries(kvm)[0].minimums == {"a": 600, "b": 600}


@pytest.mark.parametrize(
    ("entry", "starts"), [("{latency: 5ms}", True), ("{controller: throttle}", False)]
)
def test_a_latency_target_does_not_let_a_learnt_capacity_refuse_a_start(kvm, sdc, entry, starts):
    kvm.disks(sdc=entry)
    boot(kvm, "a", "io: {minimum: {iops: 600}}", volume(kvm, "a"))
    report(kvm, capacity=1000)
    define(kvm, "b", "io: {minimum: {iops: 600}}", volume(kvm, "b"))
    assert (kvm.start("b") is None) == starts


def test_a_strict_member_with_only_a_limit_starts_before_the_service(kvm, sdc):
    kvm.disks(sdc="{latency: 5ms}")
    kvm.file("groups.d/acme.yaml", "io: {limit: {iops: 700}}")
    local = kvm.host.mount("srv", "ext4", "sdc")
    define(kvm, "db", "strict: true\ngroup: acme", image(local / "db"))
    kvm.apply()
    kvm.host.stop_service()
    assert kvm.start("db", "acme") is None


def test_a_groups_limit_has_network_storage_steered(kvm):
    kvm.file("groups.d/acme.yaml", "io: {limit: {iops: 700}}")
    boot(kvm, "db", "", NBD, "acme")
    report(kvm)
    assert kvm.findings("db")["group.limit"] == ("enforced", "")


def test_a_steered_weight_replaces_the_guests_class(kvm, sdc):
    boot(kvm, "db", "io: {weight: 400, class: realtime}", volume(kvm, "db"))
    assert kvm.findings("db")["io.class"][0] == "not-applicable"


def test_a_class_is_unenforceable_beside_a_weight_but_a_strict_guest_starts(kvm, sdc):
    boot(kvm, "db", WEIGHT, volume(kvm, "db"))
    boot(kvm, "web", "strict: true\nio: {class: realtime}", volume(kvm, "web"))
    state, reason = kvm.findings("web")["io.class"]
    assert (state, reason.endswith("give this guest an io.weight")) == ("unenforceable", True)
    kvm.stop("db")
    assert kvm.findings("web")["io.class"][0] == "enforced"


def test_removing_the_package_leaves_nothing(kvm, sdc):
    boot(kvm, "db", WEIGHT, volume(kvm, "db"))
    boot(kvm, "web", None, volume(kvm, "web"))
    kvm.apply()
    assert [*package_removal.revert_everything(kvm.paths)] == []
    assert kvm.qos_targets(qos_targets.Steering) == {}
