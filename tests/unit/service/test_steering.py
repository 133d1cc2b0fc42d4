"""The service steers guests on NFS with QEMU's throttle, and guests on RAID 5 with io.max."""

import libvirt
import pytest
from pytest import approx

from tests.fakes import kvm_host
from tests.unit.service import steered_host
from tests.unit.service.steered_host import CAPACITY, SteeredHost
from vm_iopolicy.engine.qos import steered_datastores
from vm_iopolicy.host import datastore_counters, kernel_files
from vm_iopolicy.host.cgroup import adjustments
from vm_iopolicy.hypervisors.libvirt import CAPS_NAMESPACE, connection, throttle_caps
from vm_iopolicy.hypervisors.libvirt.migrate import manifest
from vm_iopolicy.service import governor_thread
from vm_iopolicy.service.steering import datastore, qemu_throttles, steering
from vm_iopolicy.service.steering.qemu_guest import Request, ThrottleCap
from vm_iopolicy.service.steering.throttle_types import InQemu
from vm_iopolicy.state import capped_domains
from vm_iopolicy.util.threads import in_background

kvm = kvm_host.kvm
SETTLED = 16  # Seconds.
OWN_LIMIT = "<total_iops_sec>800</total_iops_sec><total_iops_sec_max>900</total_iops_sec_max>"
OWN_RATES = {"total_iops_sec": 800, "total_iops_sec_max": 900}


@pytest.fixture
def host(kvm, monkeypatch):
    monkeypatch.setattr(qemu_throttles, "INTERVAL", 0.002)
    made = SteeredHost(kvm, monkeypatch)
    yield made
    made.qemu.thaw()


def contend(host, policy="io: {weight: 100}", **options):
    """Let `low` compete with a guest of four times its weight, until it has a cap."""
    host.boot("high", "io: {weight: 400}")
    host.boot("low", policy, **options)
    host.run(SETTLED)
    assert host.throttle("low")["total_iops_sec"] == approx(CAPACITY / 5, rel=0.15)


@pytest.mark.parametrize("storage", ["nfs", "raid"])
def test_shares_follow_the_weights_and_a_guest_without_a_policy_has_100(host, storage):
    for name, policy in (("a", "io: {weight: 400}"), ("b", "io: {weight: 200}"), ("c", None)):
        host.boot(name, policy, [storage])
    host.run(SETTLED)
    got = host.run(10)
    assert [got[name] for name in "abc"] == approx([571, 286, 143], abs=30)
    seen = host.report("c", storage)
    cap = seen["caps"]["vda"]["iops" if storage == "nfs" else "read_iops"]
    assert (seen["iops"], cap) == approx((143, 143), abs=30)
    assert host.report(datastore=storage)["congested"]
    assert not host.foreign_events
    assert host.kvm.run("service", "--ended")[0] == 0
    assert not (
        host.has_traces() or adjustments.places() or kernel_files.exists(steered_datastores.REPORT)
    )
    assert host.run(1)["c"] == approx(CAPACITY / 3, abs=1)


@pytest.mark.parametrize("policy", ["io: {weight: 100}", "io: {weight: 100, limit: {iops: 5000}}"])
def test_the_weight_is_that_of_all_the_guests_disks_together(host, policy):
    host.boot("high", "io: {weight: 400}")
    host.boot("low", policy, ["nfs", "nfs"])
    host.run(SETTLED + 10)
    assert host.run(4)["low"] == approx(200, abs=30)


def test_a_cap_is_neither_drift_nor_an_original_and_a_new_policy_wins(host):
    policy = "io: {weight: 100}\ndisks: {vda: {limit: {iops: %d}}}"
    contend(host, policy % 700, iotune=OWN_LIMIT)
    capped = host.throttle("low")
    assert {state for state, _ in host.kvm.findings("low").values()} == {"enforced"}
    host.kvm.apply("low")
    assert host.throttle("low") == capped
    host.kvm.policy("low", policy % 90)
    host.kvm.apply("low")
    assert host.run(4)["low"] <= 90
    host.kvm.run("service", "--ended")
    assert host.throttle("low") == {"total_iops_sec": 90}
    host.kvm.run("revert", "low")
    assert host.throttle("low") == OWN_RATES


def test_a_limit_set_by_hand_during_a_cap_is_capped_again_and_then_stays(host):
    contend(host, None, iotune=OWN_LIMIT)
    host.tune("low", total_iops_sec=600)
    host.run(SETTLED)
    assert (host.foreign_events, host.run(2)["low"]) == (["low"], approx(200, abs=30))
    host.kvm.run("service", "--ended")
    assert host.throttle("low") == OWN_RATES | {"total_iops_sec": 600}


def test_a_pause_ends_the_caps_until_it_is_over(host):
    contend(host, iotune=OWN_LIMIT)
    host.kvm.run("pause")
    host.run(1)
    assert (host.throttle("low"), host.has_traces()) == (OWN_RATES, False)
    assert host.report()["trouble"] == steering.PAUSED
    host.kvm.run("resume")
    host.run(SETTLED)
    assert host.run(2)["low"] == approx(200, abs=30)


def test_on_storage_that_does_not_answer_caps_end_without_a_call_that_would_hang(host):
    contend(host)
    host.capacity, asked = 0, host.qemu.calls["statistics", "low"]
    host.run(10)
    assert host.throttle("low") == {"total_iops_sec": 999_999_999}
    assert (host.qemu.turned_off, host.qemu.calls["statistics", "low"]) == ([], asked)
    host.capacity, host.demands["high", "vda"] = CAPACITY, 0
    host.run(2)
    assert (host.throttle("low"), host.has_traces()) == ({}, False)


def test_a_frozen_qemu_holds_up_no_other_guest_and_loses_its_cap_when_it_wakes(host, monkeypatch):
    monkeypatch.setattr(steering, "LONGEST_WAIT", 0.05)
    contend(host)
    host.qemu.freeze("low")
    host.demands["low", "vda"] = 0
    host.boot("other", "io: {weight: 100}")
    host.run(SETTLED + 10)
    assert host.run(2)["other"] == approx(200, abs=30)
    assert (host.report("low")["trouble"], host.report()["trouble"]) == (connection.SILENT, None)
    host.qemu.thaw()
    host.run(3)
    assert (host.throttle("low"), host.report("low")["trouble"]) == ({}, None)


def test_a_cap_that_could_not_be_removed_is_removed_by_the_next_run(host):
    contend(host)
    host.has_libvirtd = False
    host.kvm.run("service", "--ended")
    host.kvm.file("host.yaml", "steering: off")
    host.kvm.apply()
    host.restart_service()
    host.run(3)
    assert host.throttle("low")
    host.has_libvirtd = True
    host.run(5)
    assert (host.throttle("low"), host.has_traces(), host.governor._steering) == ({}, False, None)


@pytest.mark.parametrize("phase", ["migrate", "restore"])
@pytest.mark.parametrize("policy", [None, "io: {weight: 100}"])
def test_a_guest_arrives_without_its_cap(host, phase, policy):
    contend(host, policy, iotune=OWN_LIMIT)
    host.kvm.file("host.yaml", "steering: off")
    host.kvm.capsys.readouterr()
    assert host.kvm.hook("low", phase) == 0
    xml = host.kvm.capsys.readouterr().out
    assert "<total_iops_sec>800<" in xml
    assert "total_bytes_sec" not in xml and CAPS_NAMESPACE not in xml


def test_a_cap_is_not_imported_or_shown_to_the_destination_of_a_migration(host):
    contend(host, None)
    status, printed, errors = host.kvm.run("import", "--dry-run", "low")
    assert (status, "iops" in printed) == (0, False), errors
    domain = connection.DomainHandle(connection.Connection(), host.domain("low"))
    assert "iotune" not in manifest._without_caps(domain.live_xml())


def test_a_migration_begins_without_caps(host):
    contend(host)
    domain = connection.DomainHandle(connection.Connection(), host.domain("low"))
    job = throttle_caps.start_without_caps(
        domain, host.kvm.paths, lambda: in_background(host.has_traces)
    )
    job.result()
    assert (host.throttle("low"), CAPS_NAMESPACE in domain.live_xml()) == ({}, False)


@pytest.mark.parametrize("remover", ["service", "package"])
def test_caps_that_came_with_a_definition_are_removed(host, remover):
    contend(host, None)
    host.kvm.libvirt.defineXML(host.domain("low").XMLDesc(0))
    capped_domains.unmark(host.domain("low").UUIDString())
    if remover == "package":
        host.kvm.run("revert", "--for-removal")
    else:
        host.reconcile()
    stored = host.domain("low").XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE)
    assert (host.throttle("low"), host.has_traces(), "iotune" in stored) == ({}, False, False)


@pytest.mark.parametrize("second", ["nfs", "raid"])
def test_a_tenants_limit_covers_all_of_its_datastores(host, second):
    host.kvm.file("groups.d/acme.yaml", "io: {limit: {iops: 400}}")
    host.boot("a", "io: {weight: 300}", group="acme")
    host.boot("b", "io: {weight: 100}", [second], group="acme")
    host.run(SETTLED)
    assert host.run(10) == approx({"a": 300, "b": 100}, rel=0.05)


def test_a_tenants_caps_are_not_rewritten_when_a_member_stalls_for_a_moment(host):
    """QEMU lets extra requests through after each write, which adds up under a low limit."""
    host.kvm.file("groups.d/acme.yaml", "io: {limit: {iops: 18}}")
    host.boot("a", "io: {weight: 400}", group="acme")
    host.boot("b", "io: {weight: 200}", group="acme")
    host.run(SETTLED + 1)  # The limit is divided in every second cycle, and has just been.
    writes = host.qemu.calls["set", "b"]
    for demand in (9, 100, 100, 100, 100) * 3:
        host.demands["a", "vda"] = demand
        host.run(2)
    assert (host.qemu.calls["set", "b"], host.throttle("b")) == (writes, {"total_iops_sec": 6})


def test_the_service_removes_its_caps_itself_when_it_is_stopped(host):
    contend(host, iotune=OWN_LIMIT)
    host.governor.start()
    host.governor.stop()
    assert (host.throttle("low"), host.has_traces()) == (OWN_RATES, False)


def test_a_guest_is_capped_again_after_a_restart(host):
    contend(host)
    host.kvm.stop("low")
    host.qemu.forget("low")
    host.kvm.start("low")
    host.governor.events.is_own(host.domain("low").UUIDString(), 0)
    host.run(SETTLED)
    assert host.run(2)["low"] == approx(200, abs=30)


def test_a_change_whose_event_was_lost_is_noticed_within_a_minute(host):
    contend(host)
    host.qemu.on_event = lambda *_: None
    host.tune("low", total_iops_sec=0)
    host.run(60)
    assert host.run(2)["low"] == approx(200, abs=30)


def test_many_guests_on_quiet_storage_are_seldom_asked(host, monkeypatch):
    monkeypatch.setattr(datastore, "FEW_PARTICIPANTS", 1)
    for name in "ab":
        host.boot(name, "io: {weight: 100}")
        host.demands[name, "vda"] = 10
    host.run(30)
    assert 4 <= host.qemu.calls["statistics", "a"] <= 7
    assert (host.report("a")["iops"], host.qemu.calls["set", "a"]) == (10, 0)


def test_an_error_in_a_cycle_ends_the_caps(host, monkeypatch):
    def fail(*_):
        host.governor._stopping.set()
        raise ValueError

    contend(host, iotune=OWN_LIMIT)
    monkeypatch.setattr(governor_thread, "CYCLE", 0)
    monkeypatch.setattr(datastore_counters, "read", fail)
    host.governor._run()
    host.governor._steering._qemu.wait(5)
    assert host.throttle("low") == OWN_RATES


def test_without_a_steered_datastore_nothing_is_steered_or_reported(host):
    host.kvm.file("host.yaml", "steering: off")
    host.boot("a", "io: {weight: 400}")
    host.run(3)
    assert not (
        host.governor._steering or host.qemu.calls or kernel_files.exists(steered_datastores.REPORT)
    )


def test_a_guest_is_still_counted_after_it_has_joined_the_guests_of_other_storage(host):
    host.boot("both", "io: {weight: 100}", ["nfs", "nfs"])
    host.boot("low", "io: {weight: 100}")
    host.demands |= dict.fromkeys(host.demands, 10)
    both, low = (host.domain(name).UUIDString() for name in ("both", "low"))
    host.run(1)
    for datastores in ({"datastore:nfs"}, {"datastore:nfs", "datastore:other"}):
        host.governor._steering._in_qemu |= {
            both: InQemu(
                frozenset({"vda", "vdb"}), frozenset({"datastore:nfs", "datastore:other"})
            ),
            low: InQemu(frozenset({"vda"}), frozenset(datastores)),
        }
        host.run(10)
        assert (host.report("low")["trouble"], host.report("low")["iops"]) == (None, 10)


def test_a_guest_is_followed_while_its_first_cap_waits_to_be_written(host):
    host.boot("low", "io: {weight: 100}")
    host.run(2)
    throttles, uuid = host.governor._steering._qemu, host.domain("low").UUIDString()
    guest = throttles._guests[uuid]
    guest.wanted = Request({"vda": ThrottleCap({"iops": 7})})
    host.kvm.file("host.yaml", "steering: off")
    host.kvm.apply()
    throttles.follow({})
    guest.carry_out(connection.Connection(), host.kvm.paths, host.governor.events)
    assert host.throttle("low") == {"total_iops_sec": 7}
    host.run(3)
    assert (host.throttle("low"), host.has_traces()) == ({}, False)


def test_a_cap_is_lifted_when_there_is_no_room_to_record_that(host, monkeypatch):
    def refuse(*_):
        raise libvirt.libvirtError("cannot write the status file: No space left on device")

    contend(host)
    monkeypatch.setattr(libvirt.virDomain, "setMetadata", refuse)
    host.governor._steering.lapse()
    host.governor._steering._qemu.wait(5)
    assert host.throttle("low") == {"total_iops_sec": 999_999_999}


@pytest.mark.parametrize("seconds", [0, 4])
def test_one_field_of_io_max_that_is_set_by_hand_keeps_no_cap_in_the_others(host, seconds):
    host.boot("high", "io: {weight: 400}", ["raid"])
    host.boot("low", None, ["raid"])
    host.run(SETTLED)
    ((file, device),) = adjustments.places()
    kernel_files.write(file, f"{device} wiops=33")
    host.run(seconds)
    host.kvm.run("service", "--ended")
    assert adjustments.lines(file) == {device: "rbps=max wbps=max riops=max wiops=33"}


def test_the_removal_of_the_package_does_not_wait_for_a_stalled_qemu(host, monkeypatch):
    host.boot("low", None)
    asked, stalled = [], (libvirt.VIR_DOMAIN_CONTROL_OCCUPIED, 0, 60_000)
    monkeypatch.setattr(libvirt.virDomain, "controlInfo", lambda *_: stalled)
    monkeypatch.setattr(connection.DomainHandle, "live_xml", lambda _: asked.append(True))
    assert connection.SILENT in "".join(host.kvm.run("revert", "--for-removal")[1:])
    assert not asked


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ("{vda: {weight: 50}, vdb: {weight: 100}}", 200),
        ("{vda: {weight: 100}, vdb: {weight: 100}}", 200),
        ("{vdb: {weight: 100}}", 200),
        ("{vdb: {weight: 20}}", 111),
    ],
)
def test_disks_in_one_throttle_compete_with_the_highest_of_their_weights(host, weights, expected):
    host.boot("high", "io: {weight: 400}")
    host.boot("low", f"io: {{weight: 50, limit: {{iops: 5000}}}}\ndisks: {weights}", ["nfs"] * 2)
    host.run(SETTLED)
    assert host.run(2)["low"] == approx(expected, abs=25)


def test_network_disks_are_steered_while_the_nfs_server_in_their_entry_is_idle(host, monkeypatch):
    entry = f"{{match: [{host.folder}, 'rbd:vms'], controller: throttle}}"
    host.kvm.file("host.yaml", f"datastores: {{nfs: {entry}}}")
    host.boot("idle", "io: {weight: 100}")
    host.demands["idle", "vda"] = 0
    host.kvm.host.complete_on_nfs(1, 1)
    monkeypatch.setattr(host.kvm.host, "complete_on_nfs", lambda *_: None)
    on_rbd = "<disk type='network'><source protocol='rbd' name='vms/a'/><target dev='vda'/></disk>"
    monkeypatch.setattr(steered_host, "DISK", on_rbd)
    contend(host)
