"""What the hotplug scripts do, and when they refuse a guest."""

import errno
import os
import signal

import pytest

from tests.fakes.dom0_kernel import failure
from tests.fakes.host import refuse
from tests.fakes.xen_host import IMPOSSIBLE, LIMIT, WEIGHT
from tests.fakes.xl import STOCK, Disk, Domain
from vm_iopolicy.engine import ledger
from vm_iopolicy.hypervisors.xen import hotplug_protocol
from vm_iopolicy.util.errors import Unreachable

DIRECT = "disks: {'*': {cache: none}}\n"
XL_KILLS_AFTER = 40


def refusals(site):
    return [(each["domain"], each["phase"]) for each in site.report("status")["refused"]]


@pytest.mark.parametrize("script", ["block", "vif"])
def test_either_script_sets_a_guest_up_and_gives_it_all_back(site, script):
    site.policy(WEIGHT + DIRECT)
    by_vif = script == "vif"
    disk = Disk(site.image, script=STOCK) if by_vif else Disk(site.image)
    db = site.create(disk, nics=[{}] * by_vif, rings=0)
    assert db.error is None
    assert site.host.weight("/machine.slice/xen-7") == 400
    assert site.host.is_direct(db.loop())
    assert site.states()["io.weight"] == "pending"
    db.destroy()
    assert site.leftovers() == []


def test_a_guest_without_a_policy_is_left_alone(site):
    site.policy(WEIGHT, "other")
    db = site.create(Disk(site.image), nics=[{}])
    assert (db.error, site.host.traces(), site.stock_children) == (None, [], [])


@pytest.mark.parametrize(
    ("name", "governed"),
    [
        ("db--incoming", True),
        ("db--migratedaway", True),
        ("db--other", False),
        ("db2--incoming", False),
    ],
)
def test_names_in_a_migration(site, name, governed):
    site.policy(WEIGHT)
    site.create(name=name)
    assert ("/machine.slice/xen-7" in site.host.controllers) == governed


def test_a_policy_matches_by_uuid(site):
    uuid = "5b1f0c1e-8a57-4c39-9d0e-3f6a2c7b9e41"
    site.policy(f"match: {uuid}\n{WEIGHT}", "by-uuid")
    site.create(uuid=uuid)
    assert site.host.weight("/machine.slice/xen-7") == 400


def test_a_migration_to_the_same_host(site):
    site.policy(WEIGHT + LIMIT)
    old = site.create()
    new = site.create(name="db--incoming", domid=8, uuid=old.uuid)
    site.apply()
    assert (old.weight(), new.weight()) == (400, 400)
    assert old.cgroup() != new.cgroup()
    old.rename("db--migratedaway")
    new.rename("db")
    assert [each["name"] for each in site.report("status")["domains"]] == ["db"]
    old.destroy()
    assert "/machine.slice/xen-7" not in site.host.controllers
    assert set(site.states().values()) == {"enforced"}
    new.destroy()
    assert site.leftovers() == []


def test_the_disk_that_dom0_attaches_for_pygrub_passes_through(site):
    site.policy(f"match: '*'\nstrict: true\n{IMPOSSIBLE}", "all")
    dom0 = Domain(site, "Domain-0", 0)
    assert dom0.plug(Disk(site.image))
    assert site.host.traces() == []
    dom0.unplug("xvda")
    assert site.leftovers() == []


@pytest.mark.parametrize("domid", [0, 7])
@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("typo.img", "No such file"),
        (".", "neither a block device nor a file"),
        ("é" * 900, "name too long"),
    ],
    ids=["missing", "folder", "long"],
)
def test_a_bad_target_fails_even_without_a_policy(site, domid, target, cause):
    domain = Domain(site, "db", domid)
    assert not domain.plug(Disk(f"{site.images}/{target}"))
    assert str(site.images) in domain.error
    assert cause in domain.error


@pytest.mark.parametrize("target", ["volume", "image"])
@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ("io: {wieght: 1}\n", "db.yaml:1:6"),
        (IMPOSSIBLE, "names CPU 9"),
        (IMPOSSIBLE + "on_failure: start\n", None),
        (IMPOSSIBLE + "on_failure: start\nstrict: true\n", "names CPU 9"),
        ("disks: {xvda: {discard: ignore}}\n", None),
        ("disks: {xvda: {discard: ignore}}\nstrict: true\n", "discard is pending"),
        ("disks: {xvda: {limit: {iops: 1}}}\nstrict: true\n", "limit is unenforceable"),
        ("hugepages: 2M\niothreads: {count: 2}\nstrict: true\n", None),
    ],
)
def test_what_refuses_a_start(site, target, policy, cause):
    site.policy(policy)
    db = site.create(Disk(getattr(site, target)))
    if cause:
        assert cause in db.error
        assert (site.leftovers(), refusals(site)) == ([], [("db", "block")])
    else:
        assert (db.error, refusals(site)) == (None, [])
        assert site.store.read(f"{db.nodes['xvda']}/physical-device")


@pytest.mark.parametrize("strict", [False, True])
def test_without_the_service_nobody_would_adopt_the_threads(site, strict):
    site.policy(f"{WEIGHT}strict: {strict}\n")
    site.host.exit(site.service)
    db = site.create()
    assert "service is not running" in (db.error if strict else site.capsys.readouterr().err)
    assert bool(db.error) == strict


def test_a_refusal_by_the_vif_script_undoes_the_block_script(site):
    site.policy(WEIGHT + DIRECT + "network: {'*': {egress: 1Mbit/s}}\n")
    site.host.before_write = refuse(lambda name, _: name == "tc")
    db = site.create(Disk(site.image), nics=[{}])
    assert "cannot set the rate from the guest on vif7.0" in db.error
    assert (site.leftovers(), refusals(site)) == ([], [("db", "vif")])


def test_one_disks_script_runs_while_another_waits_for_the_stock_script(site):
    site.policy(WEIGHT + DIRECT + "strict: true\n")
    first, second = Disk(site.image), Disk(site.add_image("swap.img"), "xvdb")
    db = Domain(site, "db", 7)
    db.describe(first)
    db.describe(second)
    waiting = [second]
    site.during_stock = lambda: waiting and db.add(waiting.pop())
    assert db.add(first)
    assert (db.error, waiting) == (None, [])
    assert all(site.host.is_direct(db.loop(vdev)) for vdev in ("xvda", "xvdb"))
    db.destroy()
    assert site.leftovers() == []


def test_the_stock_scripts_own_refusal_stands_whatever_the_policy(site):
    site.policy(f"match: '*'\non_failure: start\n{DIRECT}", "all")
    owner = site.create(Disk(site.image), name="owner", domid=6)
    assert site.create(Disk(site.image)).error == "in use"
    assert list(site.host.loops) == [owner.loop()]


def test_a_stock_script_that_cannot_be_run_gives_no_guest_a_dead_disk(site):
    def fail():
        raise failure(errno.ENOMEM, None)

    site.policy(DIRECT + "on_failure: start\n")
    site.during_stock = fail
    db = site.create(Disk(site.image))
    assert db.error or site.store.read(f"{db.nodes['xvda']}/physical-device")


def test_a_failed_hot_plug_undoes_only_that_disk(site):
    site.policy(WEIGHT + DIRECT)
    db = site.create()
    site.apply()
    before = site.host.traces()
    site.host.before_write = refuse(lambda name, _: name.startswith("/dev/loop"))
    assert not db.plug(Disk(site.image, "xvdb"))
    assert "cannot set direct I/O of loop0" in db.error
    assert (site.host.traces(), site.host.loops) == (before, {})
    assert site.store.read(f"{db.nodes['xvdb']}/node") is None
    assert site.store.read(f"{db.nodes['xvda']}/state") == "4"
    assert set(site.states().values()) == {"enforced"}


def test_unplugging_a_disk_leaves_the_others_theirs(site):
    site.policy(WEIGHT + LIMIT)
    db = site.create()
    site.apply()
    before = site.host.traces()
    assert db.plug(Disk(site.image, "xvdb"))
    site.apply()
    db.unplug("xvdb")
    assert site.host.traces() == before
    assert db.limit("dm-0") == {"riops": 500}


@pytest.mark.parametrize("on_failure", ["refuse", "start"])
def test_the_deadline_rolls_back_before_xl_kills_the_script(site, on_failure):
    left = []

    def ring(name, _):
        if name.endswith("xen-7/io.weight") and not left:
            left.append(signal.getitimer(signal.ITIMER_REAL)[0])
            signal.raise_signal(signal.SIGALRM)

    site.policy(f"{WEIGHT}on_failure: {on_failure}\n")
    site.host.after_write = ring
    db = Domain(site, "db", 7)
    assert db.plug(Disk(site.image)) == (on_failure == "start")
    assert 0 < left[0] < XL_KILLS_AFTER
    assert "ran out of time" in site.capsys.readouterr().err
    assert site.host.traces() == []
    assert len(site.host.loops) == (on_failure == "start")
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def test_the_deadline_ends_a_wait_for_our_lock(site, monkeypatch):
    site.policy(WEIGHT)
    site.apply()
    monkeypatch.setattr(hotplug_protocol, "OWN_TIMEOUT", 0.3)
    db = Domain(site, "db", 7)
    with ledger.locked(site.paths):
        db.plug(Disk(site.volume))
    assert "time" in site.capsys.readouterr().err
    assert site.host.traces() == []


def test_a_stock_script_that_hangs_is_killed(site, monkeypatch):
    site.policy(WEIGHT + "on_failure: start\n")
    site.stock_command = "exec sleep 60"
    site.during_stock = lambda: monkeypatch.setattr(hotplug_protocol, "STOCK_TIMEOUT", 0)
    db = Domain(site, "db", 7)
    assert not db.plug(Disk(site.image))
    assert os.waitpid(site.stock_children[0], 0)[1] == signal.SIGKILL
    assert "ran out of time" in db.error
    assert site.leftovers() == []


@pytest.mark.parametrize("command", ["add", "remove"])
def test_a_xenstore_that_fails_stops_nothing_and_releases_nothing(site, command):
    site.policy(WEIGHT)
    db = site.create()
    site.apply()
    site.store.trouble = Unreachable("xenstore failed")
    assert db.hook("block", command, db.nodes["xvda"]) == (0, "")
    assert site.run("apply")[0] == 1
    assert db.weight() == 400
