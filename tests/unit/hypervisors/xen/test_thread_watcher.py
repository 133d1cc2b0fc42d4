"""The service finds every thread that serves a guest, and no other."""

import pytest

from tests.fakes.dom0_kernel import ALL_CPUS, KERNEL_THREAD, SESSION
from tests.fakes.host import refuse
from tests.fakes.xen_host import IMPOSSIBLE, LIMIT, WEIGHT
from tests.fakes.xl import STOCK, Disk
from vm_iopolicy.host import ioprio
from vm_iopolicy.util.errors import Unreachable

RATE = "network: {'*': {egress: 1Mbit/s}}\n"


def stock(site, **options):
    """A guest that runs no script of ours."""
    return site.create(Disk(site.volume, script=STOCK), **options)


def test_every_ring_gets_every_setting_and_gets_it_again_after_a_reconnect(site):
    site.policy("io: {weight: 400, priority: 7}\niothreads: {cpus: 2-3}\n" + LIMIT)
    site.run_watcher()
    db = stock(site, rings=2)
    for rings in (2, 4):
        site.run_watcher()
        assert (len(db.threads), db.weight(), db.limit("dm-0")) == (rings, 400, {"riops": 500})
        priorities = {site.host.priorities[pid] for pid in db.threads}
        assert priorities == {ioprio.encode("best-effort", 7)}
        assert {site.host.cpus[pid] for pid in db.threads} == {frozenset([2, 3])}
        db.reconnect(rings=4)
    assert set(site.started) == {"xen:db"}
    db.destroy()
    site.run_watcher()
    assert site.leftovers() == []


def test_domain_1_is_not_domain_12_and_xvda_is_not_xvda1(site):
    site.policy(LIMIT + "io: {class: idle}\n")
    others = [stock(site, name=f"other{domid}", domid=domid) for domid in (11, 12, 21)]
    db = site.create(Disk(site.volume), Disk(site.add_volume("dm-1"), "xvda1"), domid=1)
    site.run_watcher()
    assert (db.limit("dm-0"), db.limit("dm-0", "xvda1")) == ({"riops": 500}, {})
    assert [each.cgroups() for each in others] == [{""}] * 3
    assert {site.host.priorities[each.threads[0]] for each in others} == {0}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("7.xvda-1", {}),
        ("7.xvda-1", {"parent": 2}),
        (f"7.xvda-1) S 2 0 0 0 -1 {KERNEL_THREAD}", {}),
        ("7.xvda-x", {"parent": 2, "flags": KERNEL_THREAD}),
    ],
    ids=["a user's", "a helper of the kernel's", "forged fields", "another kernel thread"],
)
def test_a_process_with_a_rings_name_is_not_adopted(site, name, options):
    site.policy(WEIGHT + "iothreads: {cpus: 1}\n")
    impostor = site.host.process(name, **options)
    db = stock(site, rings=0)
    site.store.write(f"{db.nodes['xvda']}/state", 4)
    site.apply()
    db.connect("xvda")
    site.run_watcher()
    assert db.weight() == 400
    assert (site.host.cgroup_of[impostor], site.host.cpus[impostor]) == (SESSION, ALL_CPUS)


def test_names_that_blkback_cuts(site):
    site.policy(WEIGHT + "disks: {'*': {limit: {read_iops: 500}}}\n")
    names = "d1234567p10", "d1234567p11"
    disks = Disk(site.volume, names[0]), Disk(site.add_volume("dm-1"), names[1])
    db = site.create(*disks, domid=32000)
    site.run_watcher()
    assert (db.weight(), db.limit("dm-0", names[0])) == (400, {"riops": 500})
    states = site.states()
    assert [states[f"disks.{name}.limit"] for name in names] == ["enforced", "unenforceable"]


@pytest.mark.parametrize(("at_once", "after"), [(0, 0.1), (0, 8), (1, 0.3)])
def test_threads_that_appear_after_the_disk_is_connected(site, at_once, after):
    def start_late(now):
        if now >= after and len(db.threads) == at_once:
            db.start_ring("xvda")

    site.policy(WEIGHT)
    db = stock(site, rings=0)
    site.run_watcher()
    db.connect("xvda", at_once)
    site.while_watcher_sleeps = start_late
    site.run_watcher()
    assert (len(db.threads), db.weight()) == (at_once + 1, 400)


def test_a_guest_that_says_it_is_closing_and_goes_on_working(site):
    site.policy(WEIGHT)
    db = stock(site)
    site.run_watcher()
    db.disconnect("xvda")
    site.run_watcher()
    db.connect("xvda")
    site.store.write(f"{db.nodes['xvda']}/state", 5)
    site.run_watcher()
    assert db.weight() == 400


def test_a_disk_that_the_guest_refuses_to_give_up_keeps_its_limit(site):
    site.policy(LIMIT)
    db = stock(site)
    site.run_watcher()
    site.store.update(db.nodes["xvda"], {"online": 0, "state": 5})
    site.apply()
    assert db.limit("dm-0") == {"riops": 500}


def test_a_restarted_service_catches_up(site):
    site.policy(f"match: '*'\n{WEIGHT}", "all")
    gone, db = stock(site, name="gone", domid=6), stock(site)
    site.run_watcher()
    site.stop_watcher()
    gone.destroy()
    db.reconnect()
    new = stock(site, name="new", domid=8)
    site.run_watcher()
    assert (db.weight(), new.weight()) == (400, 400)
    assert "/machine.slice/xen-6" not in site.host.controllers


def test_it_outlives_a_lost_connection_to_xenstore(site):
    site.policy(WEIGHT)
    db = stock(site)
    site.run_watcher()
    db.reconnect()
    site.store.trouble = Unreachable("xenstore failed")
    site.while_watcher_sleeps = lambda _: setattr(site.store, "trouble", None)
    site.run_watcher()
    assert db.weight() == 400
    assert ("failed", "xenstore failed") in site.host.journal


@pytest.mark.parametrize("options", [{"qdisk": "raw"}, {"qdisk": "qcow2"}, {"script": STOCK}])
def test_qemu_is_adopted_with_all_its_threads(site, options):
    site.policy("io: {weight: 400, priority: 7}\niothreads: {cpus: 1}\n")
    site.run_watcher()
    db = site.create(Disk(site.image, **options), hvm="script" in options, rings=0)
    site.run_watcher()
    assert db.weight() == 400
    assert {site.host.cpus[each] for each in site.host.threads[db.qemu]} == {frozenset([1])}
    assert all(site.host.priorities[each] for each in site.host.threads[db.qemu])


def test_a_process_that_has_a_dead_qemus_pid_is_left_alone(site):
    site.policy(WEIGHT)
    db = stock(site, domid=1)
    heir = site.host.process("qemu-system-i386", "-xen-domid", "12", "-no-shutdown")
    site.store.write("/local/domain/1/image/device-model-pid", heir)
    site.run_watcher()
    assert (db.weight(), site.host.cgroup_of[heir]) == (400, SESSION)


def test_a_guest_without_a_policy_counts_as_100_while_its_disk_has_weights(site):
    site.policy(WEIGHT)
    site.host.drive("sdb")
    near = stock(site, name="near", domid=1)
    far = site.create(Disk(site.add_volume("dm-1", "sdb")), name="far", domid=2)
    site.run_watcher()
    assert site.host.traces() == []
    db = site.create()
    site.run_watcher()
    assert (db.weight(), near.weight(), far.cgroups()) == (400, 100, {""})
    near.reconnect()
    assert site.states("near") == {"io.weight": "drifted"}
    site.run_watcher()
    assert near.weight() == 100
    assert site.report("status")["unmanaged"] == ["far", "near"]
    db.destroy()
    site.run_watcher()
    assert site.host.traces() == []


@pytest.mark.parametrize("policy", [IMPOSSIBLE, "io: ["])
def test_a_guest_whose_policy_never_applied_counts_as_100(site, policy):
    site.policy(WEIGHT)
    db, web = stock(site), stock(site, name="web", domid=8)
    site.policy(policy, "web")
    site.run_watcher()
    assert (db.weight(), web.weight()) == (400, 100)
    assert [event for event, _ in site.host.journal].count("failed") == 1


@pytest.mark.parametrize("addition", [IMPOSSIBLE, RATE], ids=["refused", "failing"])
def test_a_guest_does_not_escape_once_a_new_policy_cannot_be_applied(site, addition):
    site.policy(WEIGHT + LIMIT)
    db = stock(site, nics=[{}])
    site.run_watcher()
    site.policy(WEIGHT + LIMIT + addition)
    site.host.before_write = refuse(lambda name, _: name == "tc")
    db.reconnect()
    site.run_watcher()
    assert (db.weight(), db.limit("dm-0")) == (400, {"riops": 500})


def test_it_leaves_a_reverted_guest_alone(site):
    site.policy(LIMIT)
    db = stock(site)
    site.run_watcher()
    assert site.run("revert", "db")[0] == 0
    db.reconnect()
    site.run_watcher()
    assert site.host.traces() == []


def test_it_keeps_its_class_and_cpus_too(site):
    site.policy("io: {class: idle}\niothreads: {cpus: 1}\n")
    db = stock(site)
    site.run_watcher()
    site.policy("io: {class: idle}\n" + IMPOSSIBLE)
    db.disconnect("xvda")
    site.run_watcher()
    db.connect("xvda")
    site.run_watcher()
    (thread,) = db.threads
    assert site.host.priorities[thread] == ioprio.encode("idle", None)
    assert site.host.cpus[thread] == {1}


def test_a_refused_disk_that_the_guest_holds_on_to_does_not_outrank_the_others(site):
    def connect_and_refuse(name, _):
        if name.startswith("/dev/loop"):
            db.connect("xvdb")
            raise OSError("no direct I/O")

    site.policy(WEIGHT + "disks: {'*': {cache: none}}\n")
    db = site.create()
    site.run_watcher()
    site.host.before_write = connect_and_refuse
    assert not db.plug(Disk(site.image, "xvdb"))
    assert site.store.read(f"{db.nodes['xvdb']}/state") == "5"
    site.host.before_write = lambda *_: None
    site.run_watcher()
    assert db.weight() == 400
