"""Calibration beside guests gives the model of the idle disk."""

import random
from contextlib import suppress

import pytest

from tests.unit.calibration.busy_disk import DISKS, MIXES, error
from vm_iopolicy.util.errors import Refused


@pytest.mark.parametrize("disk", DISKS)
def test_steady_guests_leave_the_model_within_5_percent(disk):
    for mix in MIXES:
        for part in (0, 0.1, 0.3, 0.5):
            assert error(disk, [(mix, part)] * 6) < 0.05, (mix, part)


@pytest.mark.parametrize("disk", DISKS)
def test_guests_that_change_from_run_to_run_give_a_true_model_or_none(disk):
    choose, errors = random.Random(1), []
    for _ in range(30):
        other_io = [(choose.choice(list(MIXES)), choose.uniform(0.1, 0.5)) for _ in range(6)]
        try:
            errors.append(error(disk, other_io))
        except Refused:
            continue
    assert len(errors) >= 20
    assert max(errors) < 0.05


@pytest.mark.parametrize("disk", DISKS)
def test_a_measurement_with_too_much_other_io_is_refused(disk):
    for mix in MIXES:
        with pytest.raises(Refused, match="sda has too much other I/O to be measured"):
            error(disk, [(mix, 0.99)] * 6)


def test_guests_that_take_most_of_the_disk_give_a_true_model_or_none():
    with suppress(Refused):
        assert error("bandwidth", [("copy", 0.95)] * 6) < 0.05


@pytest.mark.parametrize(
    ("disk", "mix"), [("requests", "large reads"), ("bandwidth", "small reads")]
)
def test_guests_that_take_half_of_the_disk_do_not_prevent_a_measurement(disk, mix):
    assert error(disk, [(mix, 0.5)] * 6) < 0.05
