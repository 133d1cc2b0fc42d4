import pytest

from tests.fakes.host import refuse
from tests.unit.governor.governed_host import GROUP, MODEL, QOS, A, B
from vm_iopolicy.engine.settings import shared_limits
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import disk_knobs
from vm_iopolicy.host.cgroup import adjustments, hierarchy, io_max, io_weight
from vm_iopolicy.service.cleanup import remove_adjustments
from vm_iopolicy.util.knob import Target

CONTROL = disk_knobs.CostControl.line(MODEL)


class Case:
    """A knob with two values, and three other lines for its file."""

    def __init__(self, host, kind):
        self.host, self.device = host, host.sda.number
        if kind == "limit":
            self.file = f"{hierarchy.TOP}{A}/io.max"
            self.targets = [
                shared_limits.limit_target(A, host.sda, {"riops": n}) for n in (500, 600)
            ]
            self.lines = [io_max.limit_line({"riops": n, "wiops": n}) for n in (10, 20, 30)]
        elif kind == "qos":
            self.file, knob = QOS, disk_knobs.CostControl.of(host.sda)
            self.targets = [
                Target(knob, disk_knobs.CostControl.line(MODEL, n)) for n in (2000, 3000)
            ]
            self.lines = [CONTROL.replace("min=90", f"min={n}") for n in (10, 20, 30)]
        else:
            cgroup = A if kind == "weight" else GROUP
            self.file = f"{hierarchy.TOP}{cgroup}/io.weight"
            values = io_weight.value_of(200, []), io_weight.value_of(300, [])
            self.targets = [Target(io_weight.of(cgroup), value) for value in values]
            self.lines = ["10", "20", "30"]
        self.knob = self.targets[0].knob

    def adjust(self, n):
        adjustments.apply(self.file, self.device, self.lines[n])

    def found(self):
        return self.host.line(self.file)


@pytest.fixture(params=["limit", "qos", "weight", "unit"])
def case(host, request):
    return Case(host, request.param)


@pytest.fixture
def limit(host):
    return Case(host, "limit")


def test_an_adjustment_is_not_drift_and_is_removed(host, case):
    host.apply(A, case.targets[0])
    before = case.found()
    for n in (0, 1):
        case.adjust(n)
        assert host.apply(A, case.targets[0]) == []
        assert case.found() == case.lines[n]
    remove_adjustments(host.paths)
    assert case.found() == before
    assert not kernel_files.exists(adjustments.RECORD)


def test_an_adjustment_is_not_an_original_and_yields_to_the_policy(host, case):
    if case.file == QOS:
        kernel_files.write(QOS, f"{case.device} {CONTROL}")
    original = case.found()
    case.adjust(0)
    host.apply(A, case.targets[1])
    assert (case.knob.read(), adjustments.places()) == (case.targets[1].value, [])
    case.adjust(1)
    host.release(A)
    assert (case.found(), adjustments.places()) == (original, [])


def test_another_writers_line_is_drift_and_is_not_removed(host, case):
    host.apply(A, case.targets[0])
    case.adjust(0)
    kernel_files.write(case.file, f"{case.device} {case.lines[2]}")
    assert case.knob.read() != case.targets[0].value
    remove_adjustments(host.paths)
    assert (case.found(), adjustments.places()) == (case.lines[2], [])


def test_another_writers_line_is_the_original_of_the_next_adjustment(host, limit):
    limit.adjust(0)
    kernel_files.write(limit.file, f"{limit.device} {limit.lines[2]}")
    limit.adjust(1)
    remove_adjustments(host.paths)
    assert limit.found() == limit.lines[2]


@pytest.mark.parametrize("earlier", [0, 1, 2])
def test_a_failure_between_the_record_and_the_write(host, limit, earlier):
    host.apply(A, limit.targets[0])
    for n in range(earlier):
        limit.adjust(n)
    host.before_write = refuse(lambda name, text: "riops=30" in text)
    for _ in range(2):
        with pytest.raises(OSError, match="Input/output"):
            limit.adjust(2)
        assert limit.knob.read() == {"riops": 500}
    remove_adjustments(host.paths)
    assert (host.cap(A), adjustments.places()) == ({"riops": 500}, [])


def test_an_adjustment_that_cannot_be_removed_stays_recorded_and_delays_no_other(host, limit):
    limit.adjust(0)
    adjustments.apply(f"{hierarchy.TOP}{B}/io.max", limit.device, limit.lines[0])
    host.before_write = refuse(lambda name, text: name == limit.file)
    with pytest.raises(OSError, match="Input/output"):
        remove_adjustments(host.paths)
    assert (limit.knob.read(), host.cap(B)) == ({}, {})
    host.before_write = refuse(lambda name, text: False)
    remove_adjustments(host.paths)
    assert (host.cap(A), adjustments.places()) == ({}, [])


@pytest.mark.parametrize("gone", [A, "disk"])
def test_what_vanishes_while_it_is_removed_is_forgotten(host, limit, gone):
    limit.adjust(0)
    host.vanish_at_next_write(gone)
    remove_adjustments(host.paths)
    assert adjustments.places() == []


def test_a_reader_without_the_lock_never_sees_an_adjustment_being_removed(host, limit, monkeypatch):
    limit.adjust(0)
    read = kernel_files.read_optional

    def read_then_remove(name):
        text = read(name)
        monkeypatch.setattr(kernel_files, "read_optional", read)
        remove_adjustments(host.paths)
        return text

    monkeypatch.setattr(kernel_files, "read_optional", read_then_remove)
    assert limit.knob.read() == {}
