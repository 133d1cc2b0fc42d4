import pytest

from vm_iopolicy.policy.runtime import limit_rates
from vm_iopolicy.util.units import GIB

TIER = {"per_gib": {"iops": 3}, "floor": {"iops": 100}, "iops": 16000}


@pytest.mark.parametrize(
    ("size", "iops"),
    [(GIB, 100), (200 * GIB, 600), (200 * GIB + 1, 601), (9000 * GIB, 16000), (None, 16000)],
)
def test_a_rate_lies_between_its_floor_and_its_ceiling(size, iops):
    assert limit_rates.rates(TIER, size) == {"iops": iops}


def test_a_rate_is_never_zero_nor_above_qemus_maximum():
    assert limit_rates.rates({"per_gib": {"iops": 1}}, 512) == {"iops": 1}
    assert limit_rates.rates({"per_gib": {"iops": 10**15}}, 2 * GIB) == {"iops": 10**15}


def test_a_request_size_goes_only_with_a_rate_of_requests():
    limit = {"per_gib": {"read_iops": 3}, "bandwidth": 500, "request_size": 4096}
    assert limit_rates.rates(limit, 10 * GIB) == {
        "read_iops": 30,
        "bandwidth": 500,
        "request_size": 4096,
    }
    assert limit_rates.rates(limit, None) == {"bandwidth": 500}


@pytest.mark.parametrize(
    ("burst", "held", "kept"),
    [
        ({"iops": 3000}, {"iops": 2999}, {"iops": 3000, "for": 60}),
        ({"iops": 3000}, {"iops": 3000}, {}),
        ({"iops": 3000}, {}, {}),
        (
            {"iops": 3000, "bandwidth": 9},
            {"iops": 4000, "bandwidth": 5},
            {"bandwidth": 9, "for": 60},
        ),
    ],
)
def test_a_rate_that_has_been_earned_needs_no_burst(burst, held, kept):
    assert limit_rates.burst_above(burst | {"for": 60}, TIER, held) == kept
