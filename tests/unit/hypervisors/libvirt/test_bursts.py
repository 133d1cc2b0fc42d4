"""A burst lasts for as long as the policy says."""

import itertools

import pytest

from tests.unit.hypervisors.libvirt.xml_bench import Bench, disk, domain, limits
from vm_iopolicy.hypervisors.libvirt.settings.burst_length import QemuBurst, common_seconds

POLICY = "disks: {{vda: {{limit: {{iops: {}}}, burst: {{iops: {}, for: {}}}}}}}"


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("limit", "rate", "seconds", "length"),
    [(1500, 3000, 1800, 900), (100, 1000, 10, 9), (50, 100, 1, 1), (50, 50, 30, 30)],
)
def test_the_length_allows_for_what_drains_meanwhile(bench, limit, rate, seconds, length):
    xml = bench.render(domain(disk()), POLICY.format(limit, rate, seconds))
    assert limits(xml)["total_iops_sec_max_length"] == str(length)


def test_a_short_burst_keeps_its_rate_and_says_how_long_it_lasts(bench):
    policy = POLICY.format(90, 100, 5)
    assert limits(bench.render(domain(disk()), policy))["total_iops_sec_max_length"] == "2"
    assert bench.state_of(domain(disk()), policy, "disks.vda.burst")[1].endswith("last for 20s")


def test_the_lengths_of_any_policy_can_be_read_back_as_one_duration():
    pairs = [(1, 1000), (50, 100), (99, 100), (70, 90), (5, 5)]
    for seconds, chosen in itertools.product(range(1, 200), itertools.combinations(pairs, 2)):
        bursts = [QemuBurst.lasting(limit, rate, seconds) for limit, rate in chosen]
        found = common_seconds(bursts)
        assert [QemuBurst.lasting(limit, rate, found) for limit, rate in chosen] == bursts
