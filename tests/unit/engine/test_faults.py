"""A failure or a kill at every step."""

import errno
import itertools
import os

import pytest

from tests.fakes.host import refuse
from vm_iopolicy.engine import ledger
from vm_iopolicy.host import ioprio
from vm_iopolicy.host.block import cost_models, disk_knobs
from vm_iopolicy.host.cgroup import io_weight
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import NeedsAdministrator, RolledBack
from vm_iopolicy.util.knob import Target

MODEL = disk_knobs.CostModel.line(dict.fromkeys(cost_models.KEYS, 5000))
RATE = disk_knobs.CostControl.line(dict.fromkeys(cost_models.KEYS, 5000))


class Killed(BaseException):
    pass


class Fault:
    """Strikes at the nth step: just before or just after a write to the host or to a state file.

    Once killed, the process can write nothing more, so its cleanup code has no effect.
    """

    def __init__(self, host, monkeypatch):
        self.arm()
        host.before_write = host.after_write = self._step
        replace, remove = os.replace, files.remove

        def stepping_replace(draft, path):
            self._step()
            replace(draft, path)
            self._step()

        monkeypatch.setattr(os, "replace", stepping_replace)
        monkeypatch.setattr(files, "remove", lambda path: self._dead or remove(path))

    def arm(self, fail_at=None, kill_at=None):
        self._fail_at, self._kill_at = fail_at, kill_at
        self.steps, self._dead = 0, False

    def _step(self, *_):
        step, self.steps = self.steps, self.steps + 1
        if self._dead or step == self._kill_at:
            self._dead = True
            raise Killed
        if step == self._fail_at:
            raise OSError(errno.EIO, "injected")


def iocost(disk):
    return [
        Target(disk_knobs.CostModel.of(disk), MODEL),
        Target(disk_knobs.CostControl.of(disk), RATE),
    ]


@pytest.fixture
def fault(host, monkeypatch):
    return Fault(host, monkeypatch)


@pytest.fixture(params=["prepare", "started"])
def phase(request, engine, host, sda):
    """A hook's work, with every kind of knob, beside a guest that is already running."""
    host.boot_with(4, 0)
    host.numa[0].most = 10
    sdb = host.drive("sdb")
    engine.start("neighbour", 6, [0])
    targets = [
        *iocost(sda),
        Target(disk_knobs.Scheduler.of(sdb), disk_knobs.FAIR_BFQ),
        Target(disk_knobs.ReadAhead.of(sda), 0),
    ]
    if request.param == "prepare":
        return lambda: engine.apply("db", targets, pages=5, nodes=[1])
    process = host.spawn("db")
    targets += [
        Target(
            io_weight.UnitWeight(host.scope(process.pid)), io_weight.value_of(400, [sdb.number])
        ),
        Target(ioprio.IoPriority(*map(str, process)), [ioprio.encode("idle", None)]),
    ]
    return lambda: engine.apply("db", targets, process)


def state_of(engine):
    current = ledger.Ledger(engine.paths)
    litter = [name for name in os.listdir(engine.paths.state) if name.startswith(".")]
    return engine.host.snapshot(), current._entries, current.is_open(), litter


def count_steps(engine, fault, phase):
    fault.arm()
    phase()
    steps = fault.steps
    engine.release("db")
    assert steps > 20
    return steps


def test_a_failure_at_any_step_leaves_the_host_as_it_was(engine, fault, phase):
    before = state_of(engine)
    for step in range(count_steps(engine, fault, phase)):
        fault.arm(fail_at=step)
        with pytest.raises((RolledBack, OSError), match="injected"):
            phase()
        assert engine.host.snapshot() == before[0], step
        engine.next_run()
        assert state_of(engine) == before, step


def test_a_kill_at_any_step_is_undone_by_the_next_run(engine, fault, phase):
    before = state_of(engine)
    # After the last step the transaction is committed.
    for step in range(count_steps(engine, fault, phase) - 1):
        fault.arm(kill_at=step)
        with pytest.raises(Killed):
            phase()
        fault.arm()
        engine.next_run()
        assert state_of(engine) == before, step


def test_a_kill_during_recovery_is_recovered_from(engine, fault, phase):
    before = state_of(engine)
    last = count_steps(engine, fault, phase) - 2
    for step in itertools.count():
        fault.arm(kill_at=last)
        with pytest.raises(Killed):
            phase()
        fault.arm(kill_at=step)
        try:
            engine.next_run()
        except Killed:
            fault.arm()
            engine.next_run()
            assert state_of(engine) == before, step
        else:
            break
    assert step > 8


@pytest.mark.parametrize("how", ["fail_at", "kill_at"])
def test_an_interrupted_release_is_finished_by_the_next_run(engine, fault, phase, how):
    before = state_of(engine)
    # Step 0 comes before the release is on record, so nothing of it has happened.
    for step in itertools.count(1):
        phase()
        fault.arm(**{how: step})
        try:
            engine.release("db")
        except (Killed, OSError):
            pass
        struck = fault.steps > step
        fault.arm()
        engine.next_run()
        assert state_of(engine) == before, step
        if not struck:
            break
    assert step > 20


def test_a_write_that_does_not_take_effect_is_rolled_back(engine, host, sda):
    process = host.spawn("db")
    before = host.snapshot()
    weight = Target(
        io_weight.UnitWeight(host.scope(process.pid)), io_weight.value_of(400, [sda.number])
    )
    with pytest.raises(RolledBack, match="did not take effect: wanted 400, 400 on BFQ") as caught:
        engine.apply("db", [*iocost(sda), weight], process)
    assert caught.value.status == 4
    assert host.snapshot() == before


def test_a_failed_undo_needs_the_administrator_blocks_nobody_and_is_restored_later(
    engine, host, sda
):
    sdb = host.drive("sdb")
    before = host.snapshot()
    host.before_write = refuse(lambda name, text: text == "128" or name.endswith("io.cost.qos"))
    with pytest.raises(NeedsAdministrator, match="read-ahead of sda") as caught:
        engine.apply("db", [Target(disk_knobs.ReadAhead.of(sda), 0), *iocost(sda)])
    assert caught.value.status == 5

    engine.apply("web", [Target(disk_knobs.Scheduler.of(sdb), disk_knobs.DEADLINE)], pages=3)
    assert disk_knobs.Scheduler.of(sdb).read() == disk_knobs.DEADLINE
    engine.release("web")
    assert [knob.describe() for knob in engine.next_run().leftovers()] == ["the read-ahead of sda"]

    host.before_write = refuse(lambda *_: False)
    engine.next_run()
    assert host.snapshot() == before
    assert engine.is_empty()


def test_a_pool_that_could_not_shrink_shrinks_later_beside_a_running_guest(engine, host):
    engine.start("db", 4)
    host.numa[0].most = 6
    host.before_write = refuse(lambda _, text: text == "4")
    with pytest.raises(NeedsAdministrator):
        engine.apply("web", pages=5)
    host.before_write = refuse(lambda *_: False)
    engine.next_run()
    assert host.sizes() == [4]


@pytest.mark.parametrize("during", ["rollback", "release"])
def test_a_fixed_rate_that_is_stuck_keeps_its_model(engine, host, sda, during):
    before = host.snapshot()
    host.before_write = refuse(lambda name, text: "enable=0" in text or "read_ahead" in name)
    if during == "rollback":
        with pytest.raises(NeedsAdministrator):
            engine.apply("db", [*iocost(sda), Target(disk_knobs.ReadAhead.of(sda), 0)])
    else:
        engine.apply("db", iocost(sda))
        engine.release("db")
    engine.next_run()
    assert disk_knobs.iocost_is_on(sda)
    assert disk_knobs.CostModel.of(sda).read() == MODEL

    host.before_write = refuse(lambda *_: False)
    engine.next_run()
    assert host.snapshot() == before


def test_a_fixed_rate_that_someone_has_tuned_keeps_its_model(engine, sda):
    engine.apply("db", iocost(sda))
    disk_knobs.CostControl.of(sda).write(RATE.replace("25000", "5000"))
    engine.release("db")
    assert disk_knobs.CostModel.of(sda).read() == MODEL
    assert engine.is_empty()
