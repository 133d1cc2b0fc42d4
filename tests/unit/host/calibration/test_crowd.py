"""Calibration beside guests gives the model of the idle disk."""

import random

import pytest

from tests.unit.host.calibration.crowded_disk import DISKS, MIXES, error
from vm_iopolicy.errors import Refused

# Requests of one size hide what this disk is limited by, and are refused from a third of its time.
HIDING = {("requests", "large"), ("bandwidth", "small")}


@pytest.mark.parametrize("disk", DISKS)
def test_steady_guests_leave_the_model_within_5_percent(disk):
    for mix in MIXES:
        for part in (0, 0.1, 0.3) if (disk, mix.split()[0]) in HIDING else (0, 0.1, 0.3, 0.5):
            assert error(disk, [(mix, part)] * 6) < 0.05, (mix, part)


@pytest.mark.parametrize("disk", DISKS)
def test_guests_that_change_from_run_to_run_give_a_true_model_or_none(disk):
    choose, errors = random.Random(1), []
    for _ in range(30):
        crowds = [(choose.choice(list(MIXES)), choose.uniform(0.1, 0.5)) for _ in range(6)]
        try:
            errors.append(error(disk, crowds))
        except Refused:
            continue
    assert len(errors) >= 20
    assert max(errors) < 0.05


@pytest.mark.parametrize("disk", DISKS)
def test_a_measurement_that_is_drowned_out_is_refused(disk):
    for mix in MIXES:
        with pytest.raises(Refused, match="the other I/O on sda drowns out the measurement"):
            error(disk, [(mix, 0.99)] * 6)
