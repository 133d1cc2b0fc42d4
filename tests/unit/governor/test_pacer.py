from statistics import median

import pytest
from pytest import approx

from tests.unit.governor.disk_model import Disk, queue_free, served, ssd
from vm_iopolicy.governor.pacer import Pacer, Sample


def usual_rate(history):
    return median(each.rate for each in history)


@pytest.mark.parametrize(("speed", "in_flight"), [(50, 32), (50, 48), (75, 40), (25, 40)])
def test_a_disk_that_slows_is_drained_and_paced(speed, in_flight, seed):
    disk = Disk(in_flight=in_flight, seed=seed)
    disk.run(20)
    disk.speed, disk.service = speed, 1 / speed
    assert min(each.backlog for each in disk.run(20)[2:]) < 1
    later = disk.run(300)
    assert usual_rate(later) * 96 == approx(0.96 * speed, rel=0.02)
    assert queue_free(later) >= 0.85
    assert served(later) >= 0.94 * speed
    assert disk.pacer.missed is None


def test_coarse_charges_alone_are_enough_to_follow_a_disk(seed):
    disk = Disk(speed=50, service=0.02, seed=seed)
    disk.is_random = False
    later = disk.run(400)[10:]
    assert queue_free(later) >= 0.75
    assert served(later) >= 45
    disk.speed, disk.service = 100, 0.01
    assert served(disk.run(120)[-20:]) >= 88


def test_a_long_target_is_given_the_time_that_the_kernel_needs(seed):
    disk = Disk(speed=40, service=0.025, target=0.4, seed=seed)
    assert usual_rate(disk.run(200)) * 96 == approx(0.96 * 40, rel=0.05)


@pytest.mark.parametrize("slow_for", [30, 120, 136, 152])
def test_a_disk_that_recovers_is_back_at_its_model_in_about_a_minute(slow_for, seed):
    disk = Disk(speed=50, service=0.02, seed=seed)
    disk.run(slow_for)
    disk.speed, disk.service = 100, 0.01
    assert disk.run(66)[-1].rate >= 1


def test_a_disk_twice_as_fast_is_found(seed):
    later = Disk(speed=200, service=0.005, seed=seed).run(400)[60:]
    assert usual_rate(later) * 96 == approx(192, rel=0.02)
    assert queue_free(later) >= 0.95


def test_a_true_model_is_left_alone_and_loses_little_to_probes(seed):
    disk = Disk(seed=seed)
    assert {each.rate for each in disk.run(60)} == {1}
    later = disk.run(1500)
    assert served(later) >= 0.99 * 96
    assert queue_free(later) >= 0.98
    assert sum(each.rate == 1 for each in later) >= 0.97 * len(later)


@pytest.mark.parametrize("speed", [50, 200])
def test_what_was_learnt_lapses_on_a_quiet_disk(speed, seed):
    disk = Disk(speed=speed, service=1 / speed, seed=seed)
    assert disk.run(120)[-1].rate != 1
    disk.demand = 5
    assert disk.run(44)[-1].rate == 1


def test_a_cut_for_large_requests_ends_with_them(seed):
    disk = Disk(speed=30, seed=seed)
    disk.size = 1 << 20
    disk.run(22)
    disk.speed, disk.size = 100, 4096
    assert disk.run(8)[-1].rate == 1


@pytest.mark.parametrize("is_random", [True, False])
@pytest.mark.parametrize(("service", "in_flight"), [(0.2, 40), (0.2, 4), (0.6, 32)])
def test_a_device_that_is_slow_by_nature_is_not_throttled(service, in_flight, is_random, seed):
    disk = Disk(service=service, in_flight=in_flight, seed=seed)
    disk.is_random = is_random
    unpaced = min(0.9 * 96, in_flight / service)
    history = disk.run(700)
    assert served(history) >= 0.98 * unpaced
    assert min(each.served for each in history) >= 0.55 * unpaced
    assert disk.pacer.missed == approx(service, rel=0.2)
    disk.service = 0.01
    disk.run(10)
    assert disk.pacer.missed is None


def test_a_slow_device_is_still_rid_of_a_queue_and_recovers(seed):
    disk = Disk(speed=50, service=0.2, seed=seed)
    later = disk.run(300)[15:]
    assert queue_free(later) >= 0.75
    assert served(later) >= 42
    disk.speed = 100
    assert disk.run(70)[-1].rate >= 1


@pytest.mark.parametrize("unseen", [2, 3, 8, 32, 128])
def test_io_that_iocost_does_not_see_does_not_throttle_the_guests(unseen, seed):
    disk = Disk(seed=seed)
    disk.unseen = unseen
    unpaced = min(0.9 * 96, 100 * 40 / (40 + unseen))
    history = disk.run(800)
    assert served(history) >= 0.97 * unpaced
    assert min(each.served for each in history) >= 0.5 * unpaced
    assert history[-1].rate >= 1


@pytest.mark.parametrize("in_flight", [32, 48])
@pytest.mark.parametrize("speed", [100_000, 170_000, 190_000, 208_000, 300_000])
def test_an_ssd_is_not_left_above_its_speed(speed, in_flight, seed):
    later = ssd(speed, in_flight, seed).run(340)[50:]
    assert usual_rate(later) * 200_000 == approx(0.96 * speed, rel=0.02)
    assert sum(each.rate * 200_000 <= speed for each in later) >= 0.85 * len(later)


def test_an_ssd_whose_guests_ask_for_less_is_not_throttled(seed):
    history = ssd(208_000, 17, seed).run(200)
    assert served(history) >= 0.99 * 170_000
    assert history[-1].rate == 1


@pytest.mark.parametrize("start", [0, 3, 5, 8])
def test_a_stall_is_soon_forgotten(start, seed):
    disk = Disk(seed=seed)
    disk.run(10)
    disk.stall(after=start * 0.2, seconds=3)
    history = disk.run(40)
    assert served(history[3:]) >= 0.93 * 96
    assert history[-1].rate == 1
    assert history[-1].backlog == 0


def test_a_queue_from_before_iocost_costs_nothing_once_it_is_drained():
    pacer = Pacer(target=0.104, lowest=0.1)
    for at in (0, 2):
        pacer.observe(Sample(at, 1.04, 1, 1.04, 30, 0.3, 4096))
    assert pacer.rate < 1
    pacer.observe(Sample(4, 0.9, 0.9, 0.9, 0.5, 0.005, 4096))
    assert pacer.rate == 1
