"""A limit's answers to queues like those of three streams on the lab's spindle."""

from vm_iopolicy.governor.rate.competition import Competition
from vm_iopolicy.governor.rate.congestion import LatencyTarget
from vm_iopolicy.governor.rate.disk_meter import DiskSample
from vm_iopolicy.governor.rate.slow_disk_limit import LONG_INTERVAL, SHORT_INTERVAL, SlowLimit

FAIR = Competition(others=52)
UNFAIR = Competition(others=60, behind=60, idle_part=0.15)
FULL_QUEUE, GROWN_QUEUE, SETTLED_QUEUE = 48, 24, 14


class Disk:
    """It delivers what the limit allows, with the queue that the test gives it."""

    def __init__(self):
        self.now = 0
        self.limit = SlowLimit(DiskSample(0, 1, 134, FULL_QUEUE), LatencyTarget(), best_speed=1.2)
        self.run(1, SETTLED_QUEUE)

    def run(self, seconds, depth, competition=FAIR):
        """Returns the limit after each second."""
        rates = []
        for _ in range(seconds):
            self.now += 1
            sample = DiskSample(self.now, self.limit.rate, 134 * self.limit.rate, depth)
            assert self.limit.observe(sample, competition)
            rates.append(self.limit.rate)
        return rates

    def overfill(self):
        """Returns the limit while the queue is being emptied, and the one after that."""
        return self.run(2, GROWN_QUEUE, UNFAIR)[-1], self.run(1, SETTLED_QUEUE)[-1]

    def run_until_raised(self):
        rate = self.limit.rate
        assert any(self.run(1, SETTLED_QUEUE)[0] > rate for _ in range(2 * LONG_INTERVAL))


def after_a_failed_raise():
    disk = Disk()
    disk.run(SHORT_INTERVAL, SETTLED_QUEUE)
    disk.overfill()
    disk.overfill()
    disk.run_until_raised()
    disk.overfill()
    return disk


def test_a_cut_first_empties_a_queue_that_is_half_full():
    disk = Disk()
    usual = disk.limit.rate
    emptying, cut = disk.overfill()
    assert emptying < 0.85 * cut < cut < usual


def test_a_raise_that_filled_the_queue_is_tried_again_only_after_a_long_time():
    disk = after_a_failed_raise()
    cut = disk.limit.rate
    assert set(disk.run(LONG_INTERVAL - 2, SETTLED_QUEUE)) == {cut}
    assert disk.run(3, SETTLED_QUEUE)[-1] > cut


def test_a_failed_raise_is_tried_sooner_when_the_queue_has_gone():
    disk = after_a_failed_raise()
    cut = disk.limit.rate
    assert disk.run(SHORT_INTERVAL, depth=1)[-1] > cut
