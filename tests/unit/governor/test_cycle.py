import os

import pytest

from tests.fakes.host import refuse
from tests.unit.governor.governed_host import GROUP, A, B
from vm_iopolicy.engine import ledger
from vm_iopolicy.engine.qos import governor_status, qos_targets
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.cgroup import adjustments, hierarchy
from vm_iopolicy.service import adjustment_writer, cleanup
from vm_iopolicy.util.knob import Target


def both(iops):
    return {"riops": iops, "wiops": iops}


@pytest.fixture
def tenant(host):
    host.apply(A, *host.limited(A, 300))
    host.apply(B, *host.limited(B, 100))
    host.cycles(2, {A: 200, B: 200})
    host.cycles(1, {A: 230, B: 170})
    return host


def test_without_qos_targets_nothing_is_written(host):
    host.before_write = refuse(lambda name, text: True)
    host.cycles(2, {A: 100})
    assert not kernel_files.exists("/run/vm-iopolicy")


def test_a_groups_limit_is_divided_and_then_left_alone(tenant):
    assert [tenant.cap(each) for each in (GROUP, A, B)] == [both(400), both(300), both(100)]
    tenant.before_write = refuse(lambda name, text: True)
    tenant.cycles(2, {A: 298, B: 101})
    assert tenant.apply(A, *tenant.limited(A, 300)) == []


def test_a_guests_own_limit_is_a_total_and_no_cap_exceeds_it(host):
    host.apply(A, *host.limited(A, cgroup=A))
    host.cycles(2, {A: 400}, {A: 400})
    assert host.cap(A) == both(200)
    assert host.apply(A, *host.limited(A, cgroup=A)) == []
    host.apply(A, *host.limited(A, cgroup=A, iops=100))
    assert host.cap(A) == both(100)
    host.release(A)
    assert (host.cap(A), adjustments.places()) == ({}, [])


def test_caps_end_with_their_qos_targets(tenant):
    tenant.release(A)
    tenant.release(B)
    tenant.cycles(1)
    assert (tenant.limits, adjustments.places()) == ({}, [])


def test_a_cap_that_someone_removes_is_written_again(tenant):
    kernel_files.write(f"{hierarchy.TOP}{B}/io.max", f"{tenant.sda.number} riops=max wiops=50")
    tenant.cycles(1, {A: 300, B: 100})
    assert tenant.cap(B) == {"riops": 100, "wiops": 50}
    cleanup.remove_adjustments(tenant.paths)
    assert (tenant.cap(A), tenant.cap(B)) == ({}, {"wiops": 50})


def test_a_minimum_raises_a_weight_only_while_others_compete(host):
    host.apply(A, *host.with_minimum(A, 800))
    host.cycles(2, {A: 100, B: 100})
    assert (host.raised_weight(A), host.raised_weight(B), host.raised_weight(GROUP)) == (
        "444",
        None,
        None,
    )
    assert governor_status.report()[host.sda.number]["unmet"] == {}
    host.cycles(6, {A: 100})
    assert host.raised_weight(A) is None


def test_a_cycle_yields_to_whoever_holds_the_lock(tenant, monkeypatch):
    monkeypatch.setattr(adjustment_writer, "LOCK_WAIT", 0)
    with ledger.lock(tenant.paths):
        tenant.cycles(1, {B: 100})
    assert tenant.cap(B) == both(100)
    tenant.cycles(1, {B: 100})
    assert tenant.cap(B) == both(400)


def test_adjustments_for_targets_removed_during_a_cycle_are_not_written(host, monkeypatch):
    host.apply(A, *host.limited(A))
    read = hierarchy.counter_lines
    monkeypatch.setattr(hierarchy, "counter_lines", lambda cgroup: host.release(A) or read(cgroup))
    host.cycles(1)
    assert host.limits == {}


def test_a_cgroup_that_vanishes_during_a_cycle_delays_no_other(tenant):
    tenant.vanish_at_next_write(A)
    tenant.cycles(1, {B: 100})
    assert tenant.cap(B) == both(400)
    tenant.cycles(1, {B: 400})
    assert adjustments.places() == [(f"{hierarchy.TOP}{B}/io.max", tenant.sda.number)]


def test_a_disk_that_vanishes_at_a_write_is_no_failure(tenant):
    tenant.vanish_at_next_write("disk")
    tenant.cycles(2, {B: 100})
    assert adjustments.places() == []


def test_a_lasting_failure_is_logged_once_and_removes_every_adjustment(tenant, monkeypatch):
    stops = iter([False, False, True])
    monkeypatch.setattr(tenant.governor._stopping, "wait", lambda seconds: next(stops))
    tenant.write("sys/fs/cgroup" + A + "/io.weight", "default heavy")
    tenant.governor._run()
    assert [entry[0] for entry in tenant.journal] == ["failed"]
    assert (tenant.cap(A), tenant.cap(B), adjustments.places()) == ({}, {}, [])


def test_a_groups_first_and_last_job_are_announced(host):
    host.governor.groups = ["acme"]
    host.cycles(1)
    kernel_files.make_folder(f"{hierarchy.TOP}{GROUP}/backup.service")
    host.cycles(2)
    assert host.journal == ["jobs"]
    host.remove(f"{GROUP}/backup.service")
    host.cycles(2)
    assert host.journal == ["jobs", "jobs"]


def test_minimums_shrink_to_fit_a_groups_limit_and_leave_the_others_something(host):
    reservation = {"name": A, "cgroup": A, "iops": 900, "of": 1000}
    knob = qos_targets.Reservation("the group acme", GROUP)
    host.apply(A, *host.limited(A), Target(knob, reservation))
    host.apply(A, *host.limited(A), Target(knob, reservation | {"of": 360}))
    host.apply(B, *host.limited(B))
    host.cycles(2, {A: 200, B: 200})
    host.cycles(1, {A: 230, B: 230})
    assert (host.cap(A), host.cap(B)) == (both(360), both(40))


def test_a_governor_that_has_fallen_silent_keeps_no_limit(tenant):
    targets = tenant.limited(A, 300)
    assert governor_status.shortfall(lambda knob: (), "group.limit", targets) is None
    os.utime(kernel_files.path(governor_status.REPORT), (0, 0))
    assert "the governor has done nothing" in governor_status.shortfall(
        lambda knob: (), "group.limit", targets
    )
    tenant.cycles(1, {A: 300, B: 100})
    assert governor_status.shortfall(lambda knob: (), "group.limit", targets) is None
