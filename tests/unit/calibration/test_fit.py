import random

import pytest

from vm_iopolicy.calibration.fit import PAGE, Capacity, MeasuredRate, model

MIB = 1 << 20


def capacity(random_iops, sequential_iops, mebibytes, pieces):
    return Capacity(
        MeasuredRate(random_iops, random_iops * PAGE),
        MeasuredRate(sequential_iops, sequential_iops * PAGE),
        MeasuredRate(mebibytes * pieces, mebibytes * MIB),
    )


def cost(fitted, iops_key, size, pieces=1):
    """In seconds, by the kernel's calc_lcoefs and calc_vtime_cost_builtin."""
    second = 1 << 37
    page = -(-second // -(-fitted["rbps"] // PAGE))
    request = max(-(-second // fitted[iops_key]) - page, 0)
    return (pieces * request + size // PAGE * page) / second


def kept(random_iops, sequential_iops, mebibytes, pieces):
    """The fractions of capacity left to random, short-seek and large I/O."""
    disk = capacity(random_iops, sequential_iops, mebibytes, pieces)
    fitted = model(disk, disk)
    return (
        1 / cost(fitted, "rrandiops", PAGE) / random_iops,
        1 / cost(fitted, "rseqiops", PAGE) / random_iops,
        1 / cost(fitted, "rseqiops", MIB, pieces) / mebibytes,
    )


@pytest.mark.parametrize(
    "disk",
    [
        pytest.param((100, 100, 100, 1), id="limited by requests alone"),
        pytest.param((100, 100, 50, 2), id="the same, with large requests split"),
        pytest.param((100, 99, 101, 1), id="the same, with noise"),
        pytest.param((2560, 2560, 10, 1), id="limited by bytes alone"),
        pytest.param((3000, 3000, 125, 4), id="cloud volume"),
        pytest.param((180, 24_000, 210, 1), id="spindle"),
        pytest.param((95_000, 98_000, 530, 1.4), id="SATA SSD"),
        pytest.param((1_000_000, 900_000, 6500, 8), id="NVMe"),
    ],
)
def test_the_model_is_a_little_under_the_disk(disk):
    random_kept, short_seeks_kept, large_kept = kept(*disk)
    assert 0.95 <= random_kept <= 0.97
    assert 0.95 <= large_kept <= 0.97
    assert short_seeks_kept >= 0.95


def test_no_disk_loses_more_than_seven_percent():
    numbers = random.Random(1)
    for _ in range(5000):
        rates = [10 ** numbers.uniform(low, high) for low, high in ((1.5, 6), (1.5, 6), (1.5, 4))]
        disk = (*rates, numbers.choice([1, 1.3, 2, 8, 32, 256]))
        assert min(kept(*disk)) >= 0.93, disk


def test_reads_and_writes_are_fitted_apart():
    fitted = model(capacity(1000, 2000, 100, 1), capacity(100, 200, 10, 1))
    assert [fitted[key] for key in ("rrandiops", "rseqiops")] == [960, 1920]
    assert [fitted[key] for key in ("wrandiops", "wseqiops")] == [96, 192]
    assert fitted["rbps"] == pytest.approx(10 * fitted["wbps"])
