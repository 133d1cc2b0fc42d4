"""A cap lets no disk exceed its limit, and its end stops no guest."""

import json
import time
from types import SimpleNamespace

import libvirt
import pytest
from pytest import approx

from tests.fakes import kvm_host
from tests.unit.service import steered_host, test_steering
from tests.unit.service.steered_host import CAPACITY
from tests.unit.service.test_steering import SETTLED, contend
from vm_iopolicy.engine.guest import GuestDisk, Layer
from vm_iopolicy.host import commands, hung_storage, log
from vm_iopolicy.host.block.io_counters import Reading
from vm_iopolicy.hypervisors.libvirt import connection, direct_calls
from vm_iopolicy.hypervisors.libvirt.storage_check import StorageCheck
from vm_iopolicy.service.steering import qemu_throttles
from vm_iopolicy.service.steering.burst_debt import BurstDebt

kvm, host = kvm_host.kvm, test_steering.host
OUT_OF_REACH = {"total_iops_sec": 999_999_999}
BURSTING = "<total_iops_sec>300</total_iops_sec><total_iops_sec_max>2000</total_iops_sec_max>"
WITH_BURST = {"total_iops_sec": 300, "total_iops_sec_max": 2000}


def burst(host, name, requests=3000):
    """The fake storage keeps every disk to its sustained rate, so add what a burst would."""
    host.qemu.complete(name, "vda", requests, 0.001)
    host.run(1)


@pytest.fixture
def stop(host, monkeypatch):
    """Stops the service, on a clock that runs while the service waits."""

    def sleep(_):
        host.now += 0.25
        time.sleep(0.01)

    clock = SimpleNamespace(monotonic=lambda: host.now, sleep=sleep)
    monkeypatch.setattr(qemu_throttles, "time", clock)

    def stop(is_killed=True):
        if not is_killed:
            host.governor._steering.remove_caps_in_qemu()
        assert host.kvm.run("service", "--ended")[0] == 0

    return stop


def test_a_guest_whose_share_is_above_its_limit_keeps_its_burst(host):
    host.boot("limited", "io: {weight: 400}", iotune=BURSTING)
    host.boot("a", "io: {weight: 400}")
    host.boot("b", "io: {weight: 100}")
    for _ in range(SETTLED):
        burst(host, "limited", 200)
    assert host.throttle("b")
    assert (host.throttle("limited"), host.qemu.calls["set", "limited"]) == (WITH_BURST, 0)


def test_the_end_of_a_cap_gives_no_burst_until_the_last_one_is_made_up_for(host):
    host.boot("high", "io: {weight: 400}")
    host.boot("low", "io: {weight: 100}", iotune=BURSTING)
    host.run(3)
    burst(host, "low", 9000)
    host.run(SETTLED)
    assert host.throttle("low")["total_iops_sec"] == approx(200, abs=40)
    assert "total_iops_sec_max" not in host.throttle("low")
    host.demands["high", "vda"] = 0
    host.run(SETTLED)
    assert host.throttle("low") == {"total_iops_sec": 300}
    host.demands["low", "vda"] = 10
    host.run(10)
    assert host.throttle("low") == {"total_iops_sec": 300}
    host.run(20)
    assert (host.throttle("low"), host.has_traces()) == (WITH_BURST, False)


def test_a_tenants_limit_lowers_a_burst_and_a_new_part_does_not_renew_it(host, stop):
    host.kvm.file("groups.d/acme.yaml", "io: {limit: {iops: 901}}")
    host.boot("a", "io: {weight: 100}", iotune=BURSTING, group="acme")
    host.run(6)
    assert host.throttle("a") == WITH_BURST | {"total_iops_sec_max": 901}
    burst(host, "a")
    host.run(50)
    assert host.throttle("a") == WITH_BURST | {"total_iops_sec_max": 901}
    host.boot("b", "io: {weight: 100}", group="acme")
    host.run(6)
    assert host.throttle("a") == {"total_iops_sec": 300}
    stop()
    assert (host.throttle("a"), host.has_traces()) == (WITH_BURST, False)


def test_a_debt_is_that_of_a_whole_throttle_group_in_qemus_requests():
    limit = {"total_iops_sec": "100", "total_iops_sec_max": "900", "size_iops_sec": "4096"}
    layout, debt = ({"vda": "vda", "vdb": "vda"}, {"vda": limit, "vdb": limit}), BurstDebt()

    def after(seconds, reads):
        reading = Reading(seconds, {"reads": reads, "read_bytes": reads * 8192})
        return debt.in_debt(*layout, {"vda": reading, "vdb": reading})

    assert [after(0, 0), after(10, 250), after(20, 600)] == [set(), set(), {"vda"}]
    assert after(21, 0) == set()


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_stop_on_dead_storage_leaves_the_throttle_for_the_next_run(host, stop, is_killed):
    contend(host)
    host.capacity = 0
    host.run(0 if is_killed else 1)
    stop(is_killed)
    assert (host.throttle("low"), host.has_traces()) == (OUT_OF_REACH, True)
    host.kvm.file("host.yaml", "steering: off")
    host.kvm.apply()
    host.restart_service()
    host.run(5)
    assert host.qemu.turned_off == []
    host.capacity = CAPACITY
    host.run(3)
    assert (host.throttle("low"), host.has_traces()) == ({}, False)


def test_a_pause_on_dead_storage_turns_no_throttle_off(host):
    contend(host)
    host.capacity = 0
    host.kvm.run("pause")
    host.run(5)
    assert (host.throttle("low"), host.qemu.turned_off) == (OUT_OF_REACH, [])


def test_the_removal_of_the_package_turns_no_throttle_off_on_dead_storage(host, stop):
    contend(host)
    host.capacity = 0
    stop()
    assert "does not answer" in "".join(host.kvm.run("revert", "--for-removal")[1:])
    assert (host.throttle("low"), host.qemu.turned_off) == (OUT_OF_REACH, [])


def test_idle_guests_on_storage_that_answers_keep_no_throttle(host):
    contend(host)
    host.demands |= dict.fromkeys(host.demands, 0)
    host.run(6)
    assert (host.throttle("low"), host.has_traces()) == ({}, False)


def test_a_cap_outlasts_a_short_pause_of_the_storage(host):
    contend(host)
    capacity, cap = host.capacity, host.throttle("low")
    host.capacity = 0
    host.run(2)
    assert host.throttle("low") == cap != {}
    host.capacity = capacity
    host.run(1)
    assert 0 < host.throttle("low")["total_iops_sec"] <= cap["total_iops_sec"]


def test_a_network_disk_is_safe_when_it_completes_requests_or_its_guest_is_paused(host):
    host.boot("a", None)
    domain = connection.DomainHandle(connection.Connection(), host.domain("a"))
    check = StorageCheck(GuestDisk("vda", None, "network", False, True))
    host.run(1)
    assert [check.is_safe(domain), check.is_safe(domain)] == [False, False]
    host.run(1)
    assert [check.is_safe(domain), check.is_safe(domain)] == [True, False]
    domain.handle.suspend()
    assert check.is_safe(domain)


def test_a_local_image_is_safe_only_while_its_disks_answer(host, monkeypatch):
    def hang(*_, **__):
        raise hung_storage.Hung("it does not answer")

    host.boot("a", None)
    domain = connection.DomainHandle(connection.Connection(), host.domain("a"))
    check = StorageCheck(GuestDisk("vda", str(host.array), "block", False, True))
    assert check.is_safe(domain)
    monkeypatch.setattr(hung_storage, "check", hang)
    assert not check.is_safe(domain)


def test_an_error_on_one_datastore_leaves_the_others_steered(host, monkeypatch):
    host.boot("other", "io: {weight: 100}", ["raid"])
    host.run(1)
    monkeypatch.setattr(host.governor._steering.io_max, "reading", lambda _: 1 / 0)
    contend(host)
    assert "division by zero" in host.report(datastore="raid")["trouble"]


def test_a_guest_whose_counters_cannot_be_read_keeps_no_other_from_being_read(host, monkeypatch):
    def read(handle, disk, real=direct_calls.read_counters):
        return {}["rd_operations"] if handle.name() == "broken" else real(handle, disk)

    logged = []
    monkeypatch.setattr(log, "emit", lambda _, message, *__, **___: logged.append(message))
    monkeypatch.setattr(direct_calls, "read_counters", read)
    host.boot("broken", "io: {weight: 100}")
    host.demands["broken", "vda"] = 0
    contend(host)
    assert "rd_operations" in host.report("broken")["trouble"]
    assert sum("cannot read its counters" in message for message in logged) == 1


def test_a_disk_that_is_detached_without_an_event_does_not_end_the_steering(host, monkeypatch):
    def read(handle, disk, real=direct_calls.read_counters):
        if disk == "vdz":
            raise libvirt.libvirtError("invalid path: vdz")
        return real(handle, disk)

    host.boot("a", "io: {weight: 100}")
    host.run(3)
    monkeypatch.setattr(direct_calls, "read_counters", read)
    (guest,) = host.governor._steering._qemu._guests.values()
    guest.layout = guest.layout._replace(throttles={"vda": "vda", "vdz": "vda"})
    host.run(10)
    assert (host.report("a")["trouble"], host.report("a")["iops"]) == (None, CAPACITY)


@pytest.mark.parametrize("answers", [True, False])
def test_an_idle_nbd_disk_loses_its_throttle_if_its_export_can_be_read(host, monkeypatch, answers):
    def run(*argv, **_):
        probes.append(argv)
        if not answers:
            raise commands.CommandFailed("qemu-io did not finish within 2 s")

    probes = []
    source = "<source protocol='nbd' name='a b'><host name='filer' port='99'/></source>"
    disk = f"<disk type='network'>{source}<target dev='vda'/></disk>"
    monkeypatch.setattr(steered_host, "DISK", disk)
    contend(host)
    monkeypatch.setattr(commands, "run", run)
    host.demands |= dict.fromkeys(host.demands, 0)
    for _ in range(3):
        host.run(2)
        host.governor._steering._qemu.notice_change(host.domain("low").UUIDString())
    assert host.throttle("low") == ({} if answers else OUT_OF_REACH)
    ((*_, export),) = probes
    server = {"type": "inet", "host": "filer", "port": "99"}
    expected = {"driver": "nbd", "server": server, "export": "a b"}
    assert json.loads(export.removeprefix("json:")) == expected


def test_an_idle_image_on_zfs_is_safe_when_its_pool_has_synced(host, monkeypatch):
    host.boot("a", None)
    domain = connection.DomainHandle(connection.Connection(), host.domain("a"))
    image, probes = host.kvm.host.mount("tank/vms", "zfs", "tank/vms", "rw") / "a.img", []
    image.touch()
    monkeypatch.setattr(commands, "run", lambda *argv, **_: probes.append(argv))
    disk = GuestDisk("vda", str(image), "file", False, True)
    assert not StorageCheck(disk._replace(backing=(Layer(None, "network"),))).is_safe(domain)
    assert StorageCheck(disk).is_safe(domain)
    assert probes == [("zpool", "sync", "tank")]
