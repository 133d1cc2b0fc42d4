from vm_iopolicy.calibration import measure
from vm_iopolicy.calibration.counters import Counters


def series(*seconds):
    """Each second is its reads and its depth."""
    found = [Counters(100, 0, 0, 0, 0, 0)]
    for reads, depth in seconds:
        step = (1, reads, reads * 4096, 0, 0, depth)
        found.append(Counters(*(a + b for a, b in zip(found[-1], step, strict=True))))
    return found


def test_the_deepest_queue_marks_the_run_and_not_the_most_requests():
    samples = series((9000, 2), (9000, 2), (500, 30), (400, 64), (410, 66), (420, 65), (9000, 2))
    assert measure._busiest_part(samples, 3) == Counters(3, 1230, 1230 * 4096, 0, 0, 195)


def test_a_short_spike_at_the_end_is_no_whole_part():
    samples = series((400, 64), (400, 64), (400, 64), (1, 1), (1, 1), (7, 100))
    assert measure._busiest_part(samples, 3).reads == 1200


def test_a_series_that_is_too_short_counts_whole():
    assert measure._busiest_part(series((10, 1), (20, 3)), 5) == Counters(2, 30, 122880, 0, 0, 4)
