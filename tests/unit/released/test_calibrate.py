"""The JSON of `calibrate`, which needs fake disks of its own."""

from tests.unit.calibration.test_calibrate import calibrate, fake, lvm, simulation  # noqa: F401
from tests.unit.released.golden import assert_json_kept


def test_json_of_calibrate(capsys):
    assert_json_kept("calibrate", (calibrate("sda", "--json"), *capsys.readouterr()))
