"""How the service keeps the settings that belong to no guest, and what it leaves at its end."""

import pytest

from tests.fakes import kvm_host
from tests.fakes.host import refuse
from vm_iopolicy.engine.qos import governor_status
from vm_iopolicy.host import kernel_files, log
from vm_iopolicy.host.cgroup import adjustments, hierarchy
from vm_iopolicy.policy import store
from vm_iopolicy.policy.runtime import change_detection
from vm_iopolicy.service import loop
from vm_iopolicy.state import pause

kvm = kvm_host.kvm


@pytest.fixture
def service(kvm):
    kvm.disks(sda="{latency: 2ms}")
    kvm.file("groups.d/acme.yaml", "{}")
    return loop.Service(kvm.paths)


def latency(kvm):
    return kvm.host.cost("qos", kvm.sda).get("rlat")


def test_it_sets_a_latency_target_and_tells_the_governor_of_groups(kvm, service):
    service._repair_host(store.load(kvm.paths))
    assert (latency(kvm), service._governor.groups) == ("2000", ["acme"])


def test_during_a_pause_it_is_set_up_after_a_boot_and_then_not_repaired(kvm, service):
    pause.begin(kvm.paths, None, None)
    service._repair_host(store.load(kvm.paths))
    assert (latency(kvm), service._governor.groups) == ("2000", ["acme"])
    kvm.host.kernel_write("/sys/fs/cgroup/io.cost.qos", f"{kvm.sda.number} enable=1 rlat=9000")
    service._repair_host(store.load(kvm.paths))
    assert latency(kvm) == "9000"
    pause.end(kvm.paths)
    service._repair_host(store.load(kvm.paths))
    assert latency(kvm) == "2000"


def test_a_failure_is_logged_once_until_it_has_cleared(kvm, service, monkeypatch):
    events = []
    monkeypatch.setattr(log, "emit", lambda event, *_, **__: events.append(event))
    for target, fails in ((2, True), (2, True), (2, False), (3, True)):
        kvm.disks(sda=f"{{latency: {target}ms}}")
        is_wanted = f"rlat={target}000" if fails else "nothing"
        kvm.host.before_write = refuse(lambda _, text, wanted=is_wanted: wanted in text)
        service._repair_host(store.load(kvm.paths))
    assert (events.count("failed"), latency(kvm)) == (2, "2000")


@pytest.mark.parametrize("paused", [False, True])
def test_its_end_removes_the_governors_adjustments_and_nothing_else(kvm, paused):
    scope = kvm.boot("db", "io: {weight: 400}")
    adjustments.apply(f"{hierarchy.TOP}{scope}/io.weight", kvm.sda.number, "900")
    kvm.host.governor_saw(kvm.sda, rate=80)
    if paused:
        kvm.run("pause")
    assert kvm.run("service", "--ended")[0] == 0
    assert adjustments.lines(f"{hierarchy.TOP}{scope}/io.weight") == {"default": "400"}
    assert not (adjustments.places() or kernel_files.exists(governor_status.REPORT))


def test_an_event_examines_the_policy_files_once_and_still_finds_an_edit(kvm, service, monkeypatch):
    monkeypatch.setattr(service._connections, "connect", lambda may_start: False)
    service._find_work(files_changed=True)
    examined, examine = [], change_detection.files_fingerprint
    monkeypatch.setattr(
        change_detection, "files_fingerprint", lambda at: examined.append(at) or examine(at)
    )
    service._queue.put("a-domain")
    service._find_work(files_changed=False)
    assert (len(examined), latency(kvm)) == (1, "2000")
    kvm.disks(sda="{latency: 3ms}")
    service._queue.put("a-domain")
    service._find_work(files_changed=False)
    assert latency(kvm) == "3000"
