"""Steering against simulated guests, throttles and storage."""

import math
import random
from statistics import median

import pytest

from tests.devices.models import KIB, MIB, Device
from tests.simulator import two_hosts as lab
from tests.simulator.datastore import Guest, Simulation, TokenBucket, like_the_lab
from tests.simulator.fleet import fleet, measure
from vm_iopolicy.governor.steering.cap_sum import corrected
from vm_iopolicy.governor.steering.congestion_threshold import Threshold
from vm_iopolicy.governor.steering.controller import Controller
from vm_iopolicy.governor.steering.controller_types import (
    UNLIMITED,
    Consumer,
    Observation,
    Rate,
    Tenant,
)
from vm_iopolicy.governor.steering.period import Period

PATHS = pytest.mark.parametrize("path", ["nfs", "nbd", "block"])


def three(depth=8):
    return [Guest(weight, depth) for weight in (400, 200, 100)]


def two_hosts(**options):
    guests = [Guest(400), Guest(200), Guest(100, host=1)]
    return Simulation(guests, stated_latency=0.03, **options)


def percent(rates):
    return [100 * rate / sum(rates) for rate in rates]


def assert_shares(rates, weights, points=3):
    assert percent(rates) == pytest.approx(percent(weights), abs=points)


@PATHS
@pytest.mark.parametrize(
    ("device", "depth"), [("bucket", 8), ("bucket", 16), ("spindle", 16), ("ssd", 8)]
)
def test_weights_hold_on_storage_that_was_never_seen_quiet(path, device, depth):
    unmanaged = Simulation(three(depth), device, steered=False).run(2).rates(10)
    rates = Simulation(three(depth), device, path).run(15).rates(15)
    assert_shares(rates, [4, 2, 1])
    assert sum(rates) >= 0.9 * sum(unmanaged)


@PATHS
def test_weights_hold_though_the_counts_are_noisy(path):
    errors = []
    for seed in range(9):
        rates = like_the_lab(three(16), path, seed).run(25).rates(30)
        errors.append(abs(percent(rates)[0] - 400 / 7))
        assert sum(rates) >= 0.9 * 55
    assert median(errors) <= 3
    assert max(errors) <= 8


def test_one_guest_keeps_uneven_storage_busy_and_noise_does_not_end_the_caps():
    for seed in range(12):
        simulation = like_the_lab(three(16), seed=seed, device="server").run(16)
        for _ in range(15):
            assert 1 <= sum(bool(guest.cap) for guest in simulation.run(2).guests) <= 2


def test_a_guest_without_a_cap_gets_one_when_it_crowds_out_the_others():
    simulation = Simulation([Guest(400, 16), Guest(100, 16)]).run(20)
    for guest, weight, depth in zip(simulation.guests, (100, 400), (64, 8), strict=True):
        guest.weight, guest.depth = weight, depth
    assert_shares(simulation.run(16).rates(10), [1, 4])


def test_a_steady_load_needs_no_further_writes():
    simulation = Simulation(three()).run(20)
    writes = simulation.writes
    assert simulation.run(60).writes == writes
    report = simulation.reports[0]
    assert report.is_congested
    assert report.capacity.iops == pytest.approx(100, rel=0.03)


@PATHS
def test_deep_queues_gain_nothing(path):
    guests = [Guest(400), Guest(200, 64), Guest(100, 64)]
    assert_shares(Simulation(guests, path=path).run(20).rates(10), [4, 2, 1])


@pytest.mark.parametrize("stated", [None, 0.03])
def test_a_lone_guest_has_no_cap(stated):
    simulation = Simulation([Guest(depth=16), Guest(400, pace=1)], stated_latency=stated)
    assert simulation.run(100).writes == 0


def test_a_lone_guest_that_suspects_other_hosts_loses_its_cap_again():
    simulation = Simulation([Guest(depth=16)], stated_latency=0.03).run(10)
    simulation.device.slowdown = 0.8
    assert simulation.run(50).rates(30)[0] >= 0.98 * 125
    assert simulation.writes
    assert not simulation.guests[0].cap


@PATHS
def test_storage_that_was_seen_quiet_and_is_no_slower_has_no_caps(path):
    simulation = Simulation([Guest(400, 1), Guest(200, 0), Guest(100, 0)], "uncongested", path)
    for guest in simulation.run(6).guests:
        guest.depth = 8
    assert simulation.run(20).writes == 0
    assert not simulation.reports[0].is_congested


@PATHS
def test_slow_storage_without_a_queue_loses_its_caps_after_one_test(path):
    simulation = Simulation(three(), "uncongested", path)
    assert min(simulation.rates(60)) >= 0.98 * 8 / 0.05
    assert not any(guest.cap for guest in simulation.guests)


def test_guests_that_start_and_stop_lose_little_on_storage_without_a_queue():
    def delivered(steered):
        chance, depths = random.Random(6), [1, 1, 2, 4, 4, 4, 8, 8]
        guests = [Guest(weight, 1) for weight in (400, 200, 400, 100, 50, 100, 50, 100)]
        simulation = Simulation(guests, "uncongested", steered=steered)
        for _ in range(60):
            for guest, depth in zip(guests[1:], depths[1:], strict=True):
                if chance.random() < 0.2:
                    guest.depth = 0 if guest.depth else depth
            simulation.run(1)
        return sum(sum(guest.history[20:]) for guest in guests)

    assert delivered(True) >= 0.98 * delivered(False)


def test_single_pauses_of_full_storage_do_not_make_its_latency_harmless():
    threshold = Threshold()
    for period, iops in enumerate([275, 153, 335, 136, 344, 275, 275, 121, 350]):
        seen = Observation(2, {"a": Consumer(Rate(iops))}, 0.09)
        threshold.observe(2 * period, Period([seen], {}), has_caps=True)
    assert threshold.at(18) is None


class UnevenStorage(Device):
    """It has no queue, and its latency of about 0.1 s changes every second."""

    def submit(self, request):
        self.clock.after(random.Random(int(self.clock.now)).uniform(0.085, 0.115), request.done)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_an_uneven_latency_is_not_taken_for_a_queue(seed):
    unmanaged = Simulation(three(), UnevenStorage, steered=False).run(15).rates(30)
    rates = Simulation(three(), UnevenStorage, seed=seed).run(15).rates(30)
    assert min(rates) >= 0.98 * min(unmanaged)


@PATHS
def test_a_guest_that_asks_for_little_wastes_nothing(path):
    guests = [Guest(400, pace=10), Guest(200), Guest(100)]
    assert Simulation(guests, path=path).run(20).rates(30) == pytest.approx([10, 60, 30], abs=3)


def beside_deep_queues(depth, device, **options):
    return Simulation([Guest(400, depth), Guest(200, 16), Guest(100, 16)], device, **options)


def far_bucket(clock):
    """One request at a time gets only a third of its rate."""
    return TokenBucket(clock, 54, base=0.055)


@PATHS
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_guest_with_one_request_in_flight_gains_and_wastes_nothing(path, seed):
    simulation = beside_deep_queues(1, far_bucket, path=path, seed=seed)
    simulation.guests[1].batch = simulation.guests[2].batch = 8
    light, *others = simulation.run(30).rates(30)
    assert light + sum(others) >= 0.95 * 54
    assert light >= 3 * 54 / 33
    assert_shares(others, [2, 1])


@pytest.mark.parametrize("device", ["ssd", "spindle"])
@pytest.mark.parametrize("depth", [1, 2, 4])
@pytest.mark.parametrize("quiet_for", [0, 8])
def test_few_requests_in_flight_do_not_idle_storage_that_needs_a_queue(device, depth, quiet_for):
    unmanaged = beside_deep_queues(depth, device, steered=False).run(2).rates(10)
    simulation = Simulation([Guest(400, 1), Guest(200, 0), Guest(100, 0)], device).run(quiet_for)
    for guest, busy in zip(simulation.guests, (depth, 16, 16), strict=True):
        guest.depth = busy
    rates = simulation.run(15).rates(40)
    assert sum(rates) >= 0.9 * sum(unmanaged)
    assert rates[0] > unmanaged[0]


def test_faster_storage_is_noticed_beside_a_guest_with_one_request_in_flight():
    simulation = beside_deep_queues(1, far_bucket).run(40)
    simulation.device.slowdown = 0.5
    assert sum(simulation.run(60).rates(30)) >= 0.9 * 108


@PATHS
@pytest.mark.parametrize("pace", [None, 10])
def test_a_guest_that_wakes_up_has_its_share_within_seconds(path, pace):
    sleeper = Guest(400, depth=8 if pace else 0, pace=pace)
    simulation = Simulation([sleeper, Guest(200), Guest(100)], path=path).run(30)
    sleeper.depth, sleeper.pace = 8, None
    assert_shares(simulation.run(8).rates(10), [4, 2, 1])


@PATHS
@pytest.mark.parametrize("leaver", [0, 1])
def test_the_share_of_a_guest_that_stops_goes_to_the_others(path, leaver):
    simulation = Simulation(three(), path=path).run(20)
    simulation.guests[leaver].depth = 0
    rates = simulation.run(10).rates(10)
    assert_shares(rates, [0 if n == leaver else weight for n, weight in enumerate([4, 2, 1])])
    assert sum(rates) >= 95


@PATHS
@pytest.mark.parametrize("slowdown", [0.4, 2])
def test_a_change_of_speed_is_followed(path, slowdown):
    simulation = Simulation(three(), path=path).run(20)
    simulation.device.slowdown = slowdown
    rates = simulation.run(12).rates(15)
    assert_shares(rates, [4, 2, 1])
    assert sum(rates) >= 95 / slowdown


def test_a_large_request_costs_as_much_as_several_small_ones():
    def device(clock):
        return TokenBucket(clock, 400, bps=400 * 128 * KIB)

    small, large = Simulation([Guest(), Guest(size=MIB)], device).run(20).rates(20)
    assert_shares([small, 8 * large], [1, 1])


@PATHS
def test_a_tenant_competes_as_one_party(path):
    tenant = Tenant("acme", 100)
    guests = [Guest(300, tenant=tenant), Guest(100, tenant=tenant), Guest(100)]
    assert_shares(Simulation(guests, path=path).run(15).rates(15), [3, 1, 4])


@PATHS
@pytest.mark.parametrize(
    "policy", [{"minimum": Rate(50)}, {"tenant": Tenant("acme", 100, Rate(50))}]
)
def test_a_minimum_holds(path, policy):
    simulation = Simulation([Guest(400), Guest(200), Guest(100, **policy)], path=path).run(15)
    assert simulation.rates(15)[2] == pytest.approx(50, rel=0.05)


@PATHS
def test_a_minimum_holds_though_the_counts_are_noisy(path):
    def rate(seed):
        guests = [Guest(400, 16), Guest(200, 16), Guest(100, 16, minimum=Rate(27))]
        return like_the_lab(guests, path, seed).run(25).rates(30)[2]

    assert median(map(rate, range(9))) >= 27


def test_a_minimum_holds_though_the_others_get_more_than_their_caps():
    controller, caps, received = Controller(), {}, []
    for _ in range(30):
        others = {name: 1.15 * caps[name].iops if name in caps else 20 for name in ("a", "b")}
        received.append(60 - sum(others.values()))
        consumers = {name: Consumer(Rate(iops), 400, 0.8) for name, iops in others.items()}
        consumers["promised"] = Consumer(Rate(received[-1]), 100, 0.8, minimum=Rate(30))
        caps = controller.step(Observation(2, consumers, 0.8)).caps
    assert sum(received[-15:]) / 15 == pytest.approx(30, rel=0.02)


def test_a_minimum_beyond_the_capacity_is_reported_and_stops_nobody():
    simulation = Simulation([Guest(400), Guest(minimum=Rate(500))]).run(20)
    assert simulation.rates(10) == pytest.approx([10, 90], abs=5)
    assert simulation.reports[0].unmet_minimums == {"1"}


@pytest.mark.parametrize("path", ["nfs", "nbd"])
def test_what_a_limit_leaves_goes_to_the_others(path):
    guests = [Guest(400, limit=Rate(10, math.inf)), Guest(200), Guest(100)]
    assert_shares(Simulation(guests, path=path).run(15).rates(15), [1, 6, 3])


@pytest.mark.parametrize(("latency", "is_capped"), [(1.2, False), (0.4, True)])
def test_no_room_is_made_for_a_guest_that_waits_for_its_own_limit(latency, is_capped):
    consumers = {
        "limited": Consumer(Rate(12), 400, latency, limit=Rate(20, math.inf)),
        "other": Consumer(Rate(38), 100, 0.4),
    }
    controller = Controller()
    for _ in range(20):
        caps = controller.step(Observation(2, consumers, 0.4)).caps
    assert ("other" in caps and caps["other"].iops < 38) == is_capped


@pytest.mark.parametrize("kernel", [{"latency": 0.6, "kernel_iops": 60}, {}])
def test_busy_guests_that_join_one_by_one_do_not_hide_the_queue(kernel):
    controller, busy = Controller(), Consumer(Rate(20), latency=0.6)
    for consumers in ({"a": busy}, {"a": busy, "b": busy, "c": busy._replace(weight=400)}):
        for _ in range(5):
            decision = controller.step(Observation(2, consumers, **kernel))
    assert set(decision.caps) == {"a", "b"}


def test_storage_is_not_quiet_while_the_host_keeps_it_busy():
    controller, light = Controller(), {"a": Consumer(Rate(1), latency=0.6)}
    for _ in range(5):
        decision = controller.step(Observation(2, light, 0.6, kernel_iops=60))
    assert decision.report.threshold is None


@pytest.mark.parametrize("blind", [Consumer(Rate()), Consumer(Rate(50, 50 * 4096))])
def test_caps_outlast_a_pause_but_lapse_after_three_seconds_without_latency(blind):
    controller, busy = Controller(), Consumer(Rate(50, 50 * 4096), latency=0.2)
    for _ in range(4):
        decision = controller.step(Observation(1, {"a": busy._replace(weight=400), "b": busy}))
    assert set(decision.caps) == {"b"}
    caps = [controller.step(Observation(1, {"a": blind, "b": blind})).caps for _ in range(3)]
    assert caps == [decision.caps, decision.caps, {}]


@pytest.mark.parametrize("path", ["nfs", "block"])
@pytest.mark.parametrize("migrant", [0, 1, 2])
def test_two_hosts_share_by_weight_before_and_after_a_migration(path, migrant):
    simulation = two_hosts(path=path).run(40)
    assert_shares(simulation.rates(20), [4, 2, 1], points=5)
    simulation.guests[migrant].host ^= 1
    rates = simulation.run(40).rates(20)
    assert_shares(rates, [4, 2, 1], points=5)
    assert sum(rates) >= 90


def test_a_guest_loses_its_cap_when_the_other_host_stops():
    simulation = two_hosts().run(60)
    simulation.guests[0].depth = simulation.guests[1].depth = 0
    assert simulation.run(35).rates(10)[2] >= 98
    assert not simulation.guests[2].cap


@pytest.mark.parametrize(("stated", "least"), [(None, 40), (0.03, 30)])
def test_a_machine_that_nobody_manages_does_not_starve_the_guests(stated, least):
    guests = [*three(), Guest(depth=16, host=None)]
    rates = Simulation(guests, stated_latency=stated).run(30).rates(30)[:3]
    assert sum(rates) >= least
    assert_shares(rates, [4, 2, 1])


@PATHS
@pytest.mark.parametrize(("minimum", "is_missed"), [(0, False), (500, True)])
def test_a_latency_is_missed_only_beyond_what_the_weights_allow(path, minimum, is_missed):
    guests = [Guest(400), Guest(depth=32, minimum=Rate(minimum))]
    simulation = Simulation(guests, path=path, stated_latency=0.03).run(50)
    for _ in range(20):
        assert simulation.run(2).reports[0].misses_latency_target == is_missed


@pytest.mark.parametrize("seed", [1, 21, 22, 23])
def test_a_small_fleet_settles(seed):
    simulation = fleet(seed, hosts=4, guests=40).run(60)
    result = measure(simulation, 30)
    assert result.throughput >= 95
    assert result.worst_host <= 10
    assert result.swing <= 10
    result = measure(simulation.run(30), 40)
    assert result.throughput >= 99
    assert result.swing <= 3
    assert result.latency_swing <= 0.025


@pytest.mark.parametrize("device", ["bucket", "spindle"])
def test_two_hosts_share_slow_storage_though_the_counts_are_noisy(device):
    results = [lab.measure(lab.in_the_lab(seed, device)) for seed in range(21, 26)]
    for errors in ([each.error for each in results], [each.migrated_error for each in results]):
        assert median(errors) <= 5
        assert max(errors) <= 8


@pytest.mark.parametrize("seed", [21, 22])
def test_a_stated_latency_wastes_little_when_the_weights_allow_only_a_short_delay(seed):
    guests = [Guest(weight, 32) for weight in (40, 20, 10)]
    simulation = Simulation(guests, lambda c: TokenBucket(c, 300), seed=seed, stated_latency=0.03)
    assert sum(simulation.run(10).rates(80)) >= 0.92 * 300


def test_noisy_counts_seldom_cost_a_lone_guest_anything():
    def kept(seed):
        steered, unmanaged = (
            like_the_lab([Guest(depth=16)], seed=seed, steered=each, stated_latency=0.1)
            for each in (True, False)
        )
        return steered.rates(90)[0] / unmanaged.rates(90)[0]

    assert median(map(kept, range(21, 28))) >= 0.98


def test_the_level_outlasts_a_short_pause_of_the_storage():
    simulation = two_hosts().run(60)
    simulation.guests[2].depth = 0
    assert not simulation.run(6).guests[2].cap
    simulation.guests[2].depth = 8
    assert simulation.run(6).guests[2].cap.iops < 25


def test_few_caps_are_written_to_correct_their_sum():
    caps = dict.fromkeys("abcdefghij", 100)
    found = corrected(caps, dict.fromkeys(caps, 98))
    assert sum(found.values()) == pytest.approx(980, abs=2)
    assert sum(cap != 100 for cap in found.values()) <= 4
    assert corrected(found, dict.fromkeys(caps, 98)) == found


def test_caps_are_finite_and_within_limits_whatever_is_observed():
    chance = random.Random(1)

    def consumer():
        iops = chance.choice([0, 0.5, 10, 100, 1e5])
        return Consumer(
            Rate(iops, iops * chance.choice([0, 512, MIB])),
            chance.choice([1, 100, 10000]),
            chance.choice([None, 0, 0.001, 0.1, 60]),
            chance.random() < 0.5,
            chance.choice([None, Tenant("a", 1), Tenant("b", 500, Rate(80))]),
            chance.choice([Rate(), Rate(50), Rate(0, MIB)]),
            chance.choice([UNLIMITED, Rate(20, math.inf), Rate(math.inf, MIB)]),
        )

    for _ in range(40):
        controller, stated = Controller(), chance.choice([None, 0.03])
        for _ in range(50):
            consumers = {name: consumer() for name in chance.sample("abcde", chance.randint(0, 5))}
            seen = Observation(2, consumers, chance.choice([None, 0, 0.2]), stated)
            for name, cap in controller.step(seen).caps.items():
                for value, limit in zip(cap, consumers[name].limit, strict=True):
                    assert 2 <= value <= limit
                    assert math.isfinite(value)
