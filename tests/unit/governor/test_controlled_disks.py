"""Rate control between the ledger and the kernel's files, and what it reports."""

import errno
import os
import threading

import pytest

from tests.unit.governor.governed_host import COSTS, MODEL, QOS, A, B
from vm_iopolicy.engine import ledger
from vm_iopolicy.engine.qos import governor_status, qos_targets
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import disk_knobs
from vm_iopolicy.host.cgroup import adjustments, io_weight
from vm_iopolicy.service import adjustment_writer, cleanup
from vm_iopolicy.util import files
from vm_iopolicy.util.knob import Target

UNGOVERNED = " min=90.00 max=10000.00"
NO_LIMIT = 16_000


def weighted(host, **settings):
    targets = [
        *host.rate_controlled(**settings),
        Target(io_weight.of(A), io_weight.value_of(400, [])),
    ]
    host.apply(A, *targets)
    return targets


def seen(host):
    return governor_status.report()[host.sda.number]


@pytest.fixture
def limited(host):
    """The disk delivers half of its model, and A has a minimum of more than half of that."""
    host.apply(A, *host.with_minimum(A, 800))
    host.cycles(4, {A: 250, B: 250}, latency=0.06)
    host.cycles(1, {A: 390, B: 90})
    return host


def test_a_disk_without_competition_has_no_limit(host):
    weighted(host)
    host.cycles(30, {A: 500}, latency=0.06)
    assert host.iops_allowed() == NO_LIMIT
    assert host.line(QOS).endswith(" min=100.00 max=100.00")


def test_a_limit_is_not_drift_and_is_removed_with_the_service(limited):
    assert limited.iops_allowed() == 485
    assert (seen(limited)["rate"], list(seen(limited)["unmet"])) == (48, [A])
    assert limited.apply(A, *limited.with_minimum(A, 800)) == []
    cleanup.remove_adjustments(limited.paths)
    assert limited.line(COSTS) == disk_knobs.CostModel.line(MODEL)
    assert limited.line(QOS).endswith(UNGOVERNED)
    assert (limited.raised_weight(A), governor_status.report(), adjustments.places()) == (
        None,
        {},
        [],
    )


def test_a_limit_and_raised_weights_end_with_their_qos_targets(limited):
    limited.release(A)
    limited.cycles(1)
    assert limited.line(QOS).startswith("enable=0 ctrl=auto")
    assert limited.line(COSTS).startswith("ctrl=auto")
    assert (limited.raised_weight(A), adjustments.places(), governor_status.report()) == (
        None,
        [],
        {},
    )


def test_a_controller_that_someone_turns_off_stays_off(limited):
    kernel_files.write(QOS, f"{limited.sda.number} enable=0 ctrl=auto")
    limited.cycles(1, {A: 240})
    assert limited.line(QOS).startswith("enable=0 ctrl=auto")
    assert limited.line(COSTS) == disk_knobs.CostModel.line(MODEL)


def test_the_qos_target_of_release_0_4_0_is_still_followed(host):
    host.apply(A, *host.rate_controlled()[::2], Target(qos_targets.AdaptiveRate.of(host.sda), True))
    host.cycles(2, {A: 100})
    assert host.iops_allowed() == NO_LIMIT


def test_a_vrate_that_the_kernel_has_moved_is_brought_back(host):
    host.vrate = 3000
    weighted(host)
    host.cycles(1, {A: 100})
    assert "rpct=100.00 rlat=1 " in host.line(QOS)
    host.vrate = 100
    host.cycles(1, {A: 100})
    assert "rpct=0.00 " in host.line(QOS)


def test_a_model_that_is_far_too_low_is_outgrown_and_reported_once(host):
    weighted(host)
    for _ in range(30):
        host.cycles(1, {A: min(100_000, int(host.iops_allowed()))}, latency=0.0001)
    assert host.iops_allowed() > 200_000
    assert seen(host)["wrong_model"] == 100
    assert [entry[0] for entry in host.journal] == ["wrong-model"]


@pytest.mark.parametrize(("adaptive", "cause"), [(True, "less load"), (False, "adaptive is false")])
def test_unmet_shares_are_reported_for_the_guest_that_is_behind(host, adaptive, cause):
    targets = weighted(host, adaptive=adaptive)
    host.cycles(25, {A: 100, B: 100}, latency=0.2)
    assert seen(host)["behind"] == [A]
    assert cause in governor_status.shortfall(lambda knob: (), "io.weight", targets)
    assert (
        governor_status.shortfall(
            lambda knob: (), "io.weight", [*targets[:-1], Target(io_weight.of(B), {})]
        )
        is None
    )
    host.cycles(6, {A: 160, B: 40})
    assert governor_status.shortfall(lambda knob: (), "io.weight", targets) is None


def test_without_adaptive_the_model_is_left_alone(host):
    weighted(host, adaptive=False)
    host.cycles(10, {A: 250, B: 250}, latency=0.06)
    assert (host.iops_allowed(), adjustments.places()) == (1000, [])
    assert host.line(QOS).endswith(" min=90.00 max=100.00")


def test_iocost_is_not_written_while_the_disk_completes_nothing(limited):
    limited.in_flight = 3
    limited.cycles(20)
    assert limited.iops_allowed() == 485
    limited.in_flight = 0
    limited.cycles(1)
    assert limited.iops_allowed() == NO_LIMIT


def test_a_write_that_hangs_holds_neither_the_lock_nor_the_governor(limited, monkeypatch):
    monkeypatch.setattr(adjustment_writer, "WRITE_WAIT", 0)
    answers, attempts = threading.Event(), []
    limited.before_write = lambda name, text: (
        name == COSTS and (attempts.append(text) or answers.wait(60))
    )
    limited.cycles(5, {B: 400})
    with ledger.lock(limited.paths, deadline=0):
        assert (len(attempts), limited.iops_allowed()) == (1, 485)
    (write,) = limited.governor._writer._running_writes.values()
    answers.set()
    write.result()
    assert limited.iops_allowed() == NO_LIMIT


def test_a_full_run_directory_removes_every_adjustment_and_is_named(limited, monkeypatch):
    def full(path, *arguments):
        raise OSError(errno.ENOSPC, "No space left on device", path)

    def wait(seconds):
        """The load has ended, so the governor has a new limit to record."""
        limited.now += seconds
        return limited.now > end

    end = limited.now + 4
    monkeypatch.setattr(limited.governor._stopping, "wait", wait)
    monkeypatch.setattr(files, "write_record", full)
    monkeypatch.setattr(os, "statvfs", lambda path: os.statvfs_result([0] * 10))
    limited.governor._run()
    assert limited.line(COSTS) == disk_knobs.CostModel.line(MODEL)
    assert (limited.raised_weight(A), limited.line(QOS).endswith(UNGOVERNED)) == (None, True)
    assert "/run/vm-iopolicy is full" in governor_status.trouble()


def test_a_disk_that_vanishes_while_it_is_read_is_no_failure(limited, monkeypatch):
    beneath = adjustments.original_lines

    def unplug_and_read(file):
        monkeypatch.setattr(adjustments, "original_lines", beneath)
        limited.unplug()
        return beneath(file)

    monkeypatch.setattr(adjustments, "original_lines", unplug_and_read)
    limited.cycles(2)
    assert (adjustments.places(), governor_status.report()) == ([], {})
