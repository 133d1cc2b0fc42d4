"""What guests on a steered datastore put in the ledger, and when their settings are enforced."""

import os
import uuid

import pytest

from tests.fakes import kvm_host
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.engine.qos import qos_targets, steered_datastores
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import disk_knobs
from vm_iopolicy.hypervisors.libvirt.guest_description import disks_of
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.migration import incoming_policy
from vm_iopolicy.policy import store
from vm_iopolicy.policy.runtime.domain_id import DomainId
from vm_iopolicy.util import files

kvm = kvm_host.kvm
WEIGHT = "io: {weight: 400}\n"
FILE = """<disk type='file'><driver name='qemu' type='{format}' cache='{cache}'/>
<source file='{path}'/>{inside}<target dev='vd{letter}' bus='virtio'/></disk>"""
NBD = """<disk type='network'><source protocol='nbd' name='a'><host name='filer'/></source>
<target dev='vda' bus='virtio'/></disk>"""


def image(path, letter="a", cache="none", base=None):
    path.touch()
    chain = f"<backingStore type='block'><format type='raw'/><source dev='{base}'/></backingStore>"
    inside, kind = (chain, "qcow2") if base else ("", "raw")
    return FILE.format(path=path, letter=letter, cache=cache, inside=inside, format=kind)


def block(path, letter="a"):
    return kvm_host.DISK.format(aio="threads", path=path, letter=letter)


def define(kvm, name, policy, disks):
    identity = uuid.uuid5(uuid.NAMESPACE_OID, name)
    kvm.libvirt.defineXML(kvm_host.DOMAIN.format(name=name, uuid=identity, disks=disks))
    if policy is not None:
        kvm.policy(name, policy)


def boot(kvm, name, policy, disks, group=None):
    define(kvm, name, f"group: {group}\n{policy}" if group else policy, disks)
    if group:
        kvm.apply(name)
    assert kvm.start(name, group) is None
    return kvm.scopes[name]


def steer(kvm, path, more=""):
    kvm.file("host.yaml", f"datastores: {{san: {{match: [{path}], controller: throttle, {more}}}}}")


def entries(kvm):
    return steered_datastores.datastores(Ledger(kvm.paths))


def report(kvm, own=(), **fields):
    """Write the report of a service that sees everything in the ledger."""
    seen = {
        each.id: {"trouble": None, "latency": 9000, "misses_target": False, "capacity": None}
        | {"congested": False, "threshold": None}
        | {
            "participants": {
                guest["key"]: {"trouble": None, "unmet": None, "caps": {}}
                | {"iops": 0, "bandwidth": 0, **dict(own)}
                for guest in each.participants
            }
        }
        | fields
        for each in entries(kvm)
    }
    files.write_record(
        kernel_files.path(steered_datastores.REPORT),
        steered_datastores.REPORT_VERSION,
        {"datastores": seen},
    )


@pytest.fixture
def nfs(kvm):
    folder = kvm.host.nfs()
    steer(kvm, folder)
    return folder


def test_a_weight_is_enforced_only_while_the_service_reports_the_guest(kvm, nfs):
    boot(kvm, "db", "strict: true\n" + WEIGHT, image(nfs / "db"))
    assert kvm.findings("db")["io.weight"] == ("pending", "the service has not seen san yet")
    report(kvm, participants={})
    assert kvm.findings("db")["io.weight"][0] == "pending"
    report(kvm)
    assert kvm.findings("db")["io.weight"] == ("enforced", "throttle on san")
    os.utime(kernel_files.path(steered_datastores.REPORT), (0, 0))
    assert "has done nothing for" in kvm.findings("db")["io.weight"][1]
    for trouble in ({"trouble": "it hangs"}, {"own": {"trouble": "it hangs"}}):
        report(kvm, **trouble)
        state, reason = kvm.findings("db")["io.weight"]
        assert (state, reason.endswith("it hangs")) == ("unenforceable", True)
    kvm.host.stop_service()
    assert kvm.findings("db")["io.weight"][0] == "unenforceable"
    kvm.stop("db")
    assert kvm.is_clean()


def test_the_entry_has_all_that_the_service_needs(kvm, nfs):
    steer(kvm, nfs, "latency: 30ms, capacity: {iops: 1000}")
    kvm.file("groups.d/acme.yaml", "io: {weight: 200, limit: {iops: 700}}")
    policy = "io: {weight: 400, minimum: {iops: 50}}\ndisks: {vda: {weight: 30}, vdb: {weight: 60}}"
    scope = boot(kvm, "db", policy, image(nfs / "a") + image(nfs / "b", "b"), "acme")
    (san,) = entries(kvm)
    assert (san.name, san.minimums) == ("san", {"db": 50})
    assert san.settings == {
        "devices": [],
        "nfs_servers": ["nfs://192.0.2.10"],
        "latency": 30000,
        "capacity": {"iops": 1000},
    }
    assert san.participants == [
        {
            "name": "db",
            "key": kvm.libvirt.lookupByName("db").UUIDString(),
            "cgroup": scope,
            "weight": 400,
            "group": {"name": "acme", "weight": 200, "limit": {"iops": 700}},
            "disks": [
                {"name": "vda", "weight": 30, "device": None, "cgroup": None},
                {"name": "vdb", "weight": 60, "device": None, "cgroup": None},
            ],
        }
    ]
    report(kvm)
    assert {state for state, _ in kvm.findings("db").values()} == {"enforced"}


@pytest.mark.parametrize(("of_guest", "of_vdb"), [(100, "weight: 60"), (60, "")])
def test_disks_in_one_throttle_cannot_have_two_weights(kvm, nfs, of_guest, of_vdb):
    policy = f"io: {{weight: {of_guest}, limit: {{iops: 900}}}}\n"
    policy += f"disks: {{vda: {{weight: 30}}, vdb: {{{of_vdb}}}}}"
    boot(kvm, "db", policy, image(nfs / "a") + image(nfs / "b", "b"))
    assert kvm.findings("db")["disks.vda.weight"] == (
        "unenforceable",
        "it shares its cap with vdb, whose weight 60 applies",
    )


def test_a_disk_moves_from_iocost_to_throttle_and_back_beside_one_that_stays(kvm):
    volume = kvm.host.logical_volume("vg-db", "sdb")
    scope = boot(kvm, "db", WEIGHT, block(kvm.host.node("sda")) + block(volume, "b"))
    kvm.disks(sdb="{controller: throttle}")
    kvm.apply()
    report(kvm)
    assert kvm.findings("db")["io.weight"] == ("enforced", "iocost on sda, throttle on sdb")
    assert (disk_knobs.iocost_is_on(kvm.sda), disk_knobs.iocost_is_on(kvm.sdb)) == (True, False)
    assert list(kvm.qos_targets(qos_targets.AdaptiveRate)) == ["sda"]
    number = kernel_files.read(f"/sys/class/block/{os.path.basename(volume)}/dev")
    assert entries(kvm)[0].participants[0]["disks"] == [
        {"name": "vdb", "weight": None, "device": number, "cgroup": scope}
    ]
    kvm.file("host.yaml", "{}")
    kvm.apply()
    assert (kvm.qos_targets(qos_targets.Steering), disk_knobs.iocost_is_on(kvm.sdb)) == ({}, True)


def test_guests_without_a_weight_take_part_only_beside_one_that_has(kvm, nfs):
    boot(kvm, "bare", None, image(nfs / "bare"))
    boot(kvm, "web", "{}", image(nfs / "web"))
    kvm.apply()
    assert entries(kvm) == []
    boot(kvm, "db", WEIGHT, image(nfs / "db"))
    weights = {each["name"]: each["weight"] for each in entries(kvm)[0].participants}
    assert weights == {"bare": 100, "web": 100, "db": 400}
    assert kvm.report("status")["unmanaged"] == ["bare"]
    kvm.run("revert")
    assert entries(kvm) == []


def test_a_disk_that_nothing_can_cap_is_unenforceable(kvm):
    kvm.disks(sda="{controller: throttle}")
    lun = block(kvm.host.node("sda")).replace("'block'", "'block' device='lun'")
    boot(kvm, "db", WEIGHT, lun.replace("vda", "sda").replace("virtio", "scsi"))
    assert kvm.findings("db")["io.weight"] == (
        "unenforceable",
        "sda cannot be steered: a LUN's SCSI commands pass by QEMU's limits",
    )


def test_the_line_that_the_reason_suggests_turns_steering_on(kvm):
    folder = kvm.host.nfs()
    kvm.file("host.yaml", f"datastores: {{a: {{match: [{folder}], controller: iocost}}}}")
    boot(kvm, "db", WEIGHT, image(folder / "db"))
    state, reason = kvm.findings("db")["io.weight"]
    assert (state, entries(kvm)) == ("unenforceable", [])
    kvm.file("host.yaml", reason.partition("add to host.yaml: ")[2].replace("NAME", "filer"))
    kvm.apply()
    assert [each.name for each in entries(kvm)] == ["filer"]


def test_minimums_are_refused_beyond_a_stated_capacity(kvm, nfs):
    steer(kvm, nfs, "capacity: {iops: 1000}")
    boot(kvm, "a", "io: {minimum: {iops: 600}}", image(nfs / "a"))
    define(kvm, "b", "io: {minimum: {iops: 301}}", image(nfs / "b"))
    assert "san cannot keep a minimum of 301 IOPS: it can reserve 900" in kvm.start("b")
    report(kvm, {"unmet": 420})
    assert kvm.findings("a")["io.minimum"][1] == "unmet: it gets about 420 IOPS from san"


def test_a_migration_is_checked_against_the_minimums_on_its_network_disks(kvm):
    steer(kvm, "'nbd://filer'", "capacity: {iops: 1000}")
    boot(kvm, "a", "io: {minimum: {iops: 600}}", NBD)
    definition = Definition(kvm.libvirt.lookupByName("a").XMLDesc(0))
    policy, remote = store.load(kvm.paths).resolve(DomainId("a")), disks_of(definition)
    why = incoming_policy.overbooking(kvm.paths, "arriving", policy, None, remote)
    assert why.endswith("it can reserve 900 IOPS in all, and has reserved 600 for a")


def test_a_learnt_capacity_refuses_minimums_and_is_not_drift(kvm, nfs):
    boot(kvm, "a", "strict: true\nio: {minimum: {iops: 600}}", image(nfs / "a"))
    report(kvm)
    assert "san has no known capacity" in kvm.findings("a")["io.minimum"][1]
    report(kvm, capacity=1000)
    assert kvm.findings("a")["io.minimum"] == ("enforced", "throttle on san")
    define(kvm, "b", "io: {minimum: {iops: 301}}", image(nfs / "b"))
    assert "it can reserve 900" in kvm.start("b")


def test_a_latency_target_needs_steering_and_is_checked_against_the_report(kvm, nfs):
    entry = f"datastores: {{san: {{match: [{nfs}], latency: 5ms}}}}"
    kvm.file("host.yaml", f"steering: off\n{entry}")
    assert kvm.host_findings()["san", "latency"][0] == "unenforceable"
    kvm.file("host.yaml", entry)
    kvm.apply()
    report(kvm)
    assert kvm.host_findings() == {("san", "latency"): ("enforced", "throttle on san")}
    report(kvm, misses_target=True)
    assert kvm.host_findings()["san", "latency"][1].startswith("unmet: requests take 9 ms")


def test_an_entry_without_steering_applies_to_the_disk_beneath(kvm):
    kvm.file("host.yaml", f"datastores: {{a: {{match: [{kvm.host.node('sda')}], latency: 5ms}}}}")
    kvm.apply()
    assert kvm.host_findings() == {("sda", "latency"): ("enforced", "iocost on sda")}


def test_a_groups_job_takes_part_on_a_steered_disk(kvm):
    kvm.disks(sda="{controller: throttle}")
    kvm.file("groups.d/acme.yaml", "io: {weight: 50}")
    job = kvm.host.unit("backup.service", "acme")
    kvm.apply()
    (only,) = entries(kvm)[0].participants
    assert (only["key"], only["group"]["weight"]) == (job, 50)
    assert (only["disks"][0]["device"], disk_knobs.iocost_is_on(kvm.sda)) == (kvm.sda.number, False)


def test_a_groups_total_counts_each_disk_once_in_qemu_or_on_its_device(kvm, nfs):
    kvm.file("groups.d/acme.yaml", "io: {limit: {iops: 700}}")
    boot(kvm, "db", "", image(nfs / "a") + block(kvm.host.node("sda"), "b"), "acme")
    report(kvm)
    assert kvm.findings("db")["group.limit"] == ("enforced", "")
    assert kvm.qos_targets(qos_targets.SharedLimit)["acme"][0]["devices"] == [kvm.sda.number]
    kvm.host.stop_service()
    assert kvm.findings("db")["group.limit"][0] == "unenforceable"


@pytest.mark.parametrize(("earlier", "weight"), [(None, 100), ("io: {weight: 300}", 300)])
def test_a_guest_whose_policy_is_refused_is_steered_beside_its_neighbour(kvm, earlier, weight):
    folder = kvm.host.nfs()
    boot(kvm, "web", earlier, image(folder / "web"))
    for name, value in (("one", 200), ("other", 500)):
        kvm.file(f"domains.d/{name}.yaml", f"match: ['w*']\nio: {{weight: {value}}}")
    boot(kvm, "db", WEIGHT, image(folder / "db"))
    assert kvm.run("apply", "web")[0]
    (datastore,) = entries(kvm)
    weights = {each["name"]: each["weight"] for each in datastore.participants}
    assert weights == {"db": 400, "web": weight}
