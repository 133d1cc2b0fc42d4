"""Rates, on a Linux bridge and on Open vSwitch."""

import pytest

from tests.fakes.xl import Disk
from vm_iopolicy.host import commands

RATES = "network: {'*': {egress: 100Mbit/s, ingress: 1234567kbit/s}}\n"
BITS = 100_000_000, 1_234_567_000
ENFORCED = {"network.net0.egress": "enforced", "network.net0.ingress": "enforced"}


@pytest.mark.parametrize("switch", [False, True])
def test_rates_are_set_changed_and_taken_off(site, switch):
    site.policy(RATES)
    site.create(nics=[{"switch": switch}])
    network = site.host.network
    assert (network.rates("vif7.0"), site.states()) == (BITS, ENFORCED)
    assert site.run("apply")[1] == "the policy is already in force\n"
    site.policy("network: {'*': {egress: 5Mbit/s}}\n")
    site.apply()
    assert network.rates("vif7.0") == (5_000_000, None)
    site.run("revert")
    assert (site.host.traces(), network.devices["vif7.0"].has_ingress) == ([], False)


@pytest.mark.parametrize("switch", [False, True])
def test_nothing_outlives_a_nic(site, switch):
    site.policy(RATES)
    db = site.create(nics=[{"switch": switch}] * 2)
    db.unplug("vif7.0")
    assert site.host.network.rates("vif7.1") == BITS
    db.destroy()
    assert site.leftovers() == []


@pytest.mark.parametrize("selector", ["net1", "'00:16:3E:00:00:01'", "dmz", "dmz.102"])
def test_a_policy_names_one_nic(site, selector):
    site.policy(RATES.replace("'*'", selector))
    site.create(nics=[{}, {"bridge": "dmz.102", "vifname": "db-dmz"}])
    assert site.host.traces() == ["rate on db-dmz"]


def test_an_emulated_nic_is_held_too_until_the_guest_unplugs_it(site):
    site.policy(RATES)
    site.create(Disk(site.volume), nics=[{}], hvm=True)
    assert site.host.network.rates("vif7.0-emu") == site.host.network.rates("vif7.0") == BITS
    site.host.network.remove("vif7.0-emu")
    assert site.states() == ENFORCED


def test_a_device_of_the_hosts_with_the_guests_vifname_is_left_alone(site):
    site.host.network.add("eth0")
    site.create(nics=[{}])
    site.store.write("backend/vif/7/0/vifname", "eth0")
    site.policy(RATES)
    site.apply()
    assert site.host.network.rates("eth0") == (None, None)


@pytest.mark.parametrize("hotplug_status", ["", "connected"])
def test_a_renamed_device_is_enforced_only_if_it_has_the_rates(site, hotplug_status):
    site.create(nics=[{"hotplug-status": hotplug_status}])
    site.host.network.remove("vif7.0")
    site.host.network.add("renamed", "vif-7-0")
    site.policy(RATES)
    site.apply()
    assert (site.states() == ENFORCED) == (site.host.network.rates("renamed") == BITS)


@pytest.mark.parametrize(
    ("switch", "field", "own"), [(False, "root", "htb 1:"), (True, "qos", "theirs")]
)
def test_someone_elses_shaping_stays(site, switch, field, own):
    site.create(nics=[{"switch": switch}])
    device = site.host.network.devices["vif7.0"]
    setattr(device, field, own)
    site.policy(RATES)
    site.apply()
    assert getattr(device, field) == own
    assert site.states() == ENFORCED | {"network.net0.ingress": "unenforceable"}


@pytest.mark.parametrize("switch", [False, True])
def test_drift_is_seen_and_repaired(site, switch):
    site.policy(RATES)
    site.create(nics=[{"switch": switch}])
    device = site.host.network.devices["vif7.0"]
    device.from_guest = device.to_guest = 1_000_000
    assert set(site.states().values()) == {"drifted"}
    site.apply()
    assert site.host.network.rates("vif7.0") == BITS


def test_xls_own_rate_is_pointed_out(site):
    site.policy(RATES)
    site.create(nics=[{"rate": "62500,50000"}])
    assert "xl's rate=" in site.run("status")[1]


def test_a_switch_that_has_stopped_answering_holds_up_no_other_guest(site, monkeypatch):
    site.policy(RATES)
    db = site.create(nics=[{"switch": True}])
    run = commands.run

    def dies_in_mid_change(*argv, **options):
        if argv[0] == "ovs-vsctl" and ("destroy" in argv or dead):
            dead.append(argv)
            raise commands.CommandFailed("database connection failed")
        return run(*argv, **options)

    dead = []
    monkeypatch.setattr(commands, "run", dies_in_mid_change)
    db.destroy()
    site.policy("io: {weight: 300}", "web")
    web = site.create(name="web", domid=8)
    assert dead and web.error is None and site.host.weight("/machine.slice/xen-8") == 300
