"""override and pause on Xen, and the service's part in both."""

import os

import pytest

from tests.fakes import clock
from tests.fakes.xen_host import IMPOSSIBLE, LIMIT, WEIGHT
from tests.fakes.xl import Disk
from tests.unit.hypervisors.xen import test_commands, test_libxl
from vm_iopolicy.host.cgroup import hierarchy
from vm_iopolicy.policy import store
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.service import loop

later, serve = clock.later, test_commands.serve
CAP = "disks.xvda.limit.write_iops=200"
UNMET = "strict: true\ndisks: {xvda: {backing: tap}}\n"


def give(site, *words, name="db", period="1h"):
    status, _, errors = site.run("override", name, *words, "--for", period)
    assert status == 0, errors


def limit_by_hand(site, domain, text):
    (leaf,) = domain.cgroups()
    site.host.kernel_write(f"{hierarchy.TOP}{leaf}/io.max", f"{site.host.number('dm-0')} {text}")


def test_a_cap_holds_on_new_threads_and_after_a_restart(site):
    site.policy(LIMIT)
    db = site.create()
    give(site, CAP)
    assert db.limit("dm-0") == {"riops": 500, "wiops": 200}
    db.reconnect(rings=2)
    site.run_watcher()
    assert db.limit("dm-0") == {"riops": 500, "wiops": 200}
    db.destroy()
    db = site.create(domid=8)
    site.run_watcher()
    assert db.limit("dm-0") == {"riops": 500, "wiops": 200}


def test_a_script_applies_none_that_has_ended(site, later):
    site.config(f"phy:{site.volume},xvda,w")
    give(site, CAP)
    later(3601)
    assert (site.create().error, site.host.traces()) == (None, [])


@pytest.mark.parametrize("paused", [False, True])
def test_the_service_removes_an_override_when_it_ends(site, serve, later, paused):
    config = site.config(f"phy:{site.volume},xvda,w")
    text, db, seen = config.read_text(), site.create(), []
    give(site, CAP, "disks.xvda.discard=ignore")
    if paused:
        site.run("pause")

    def look_and_wait(seconds):
        seen.append((db.limit("dm-0"), config.read_text() == text))
        later(seconds)

    serve(lambda: look_and_wait(3500), lambda: look_and_wait(101))
    assert seen == [({"wiops": 200}, False)] * 2
    assert (config.read_text(), site.host.traces(), records.read(site.paths, "db")) == (
        text,
        [],
        [],
    )


def test_the_service_sleeps_no_longer_than_until_the_end(site, serve, monkeypatch, later):
    site.create()
    give(site, CAP, period="1d")
    service, waits = loop.Service(site.paths), []
    service._run_once(files_changed=True)
    later(86400 - 5)
    monkeypatch.setattr(loop.select, "select", lambda *given: waits.append(given[3]) or [[]])
    service._wait()
    assert waits[0] <= 6


def test_the_service_forgets_the_override_of_a_guest_that_has_left(site, serve, later):
    db = site.create()
    give(site, CAP)
    db.destroy()
    kept = []
    serve(lambda: (kept.extend(records.read(site.paths, "db")), later(3601)))
    assert (len(kept), records.read(site.paths, "db")) == (1, [])


def test_a_paused_service_repairs_nothing_and_catches_up_when_the_pause_ends(site, serve, later):
    site.policy(LIMIT + WEIGHT)
    db, seen = site.create(), []
    site.apply()
    site.run("pause", "--for", "1h")
    limit_by_hand(site, db, "riops=50")
    site.policy(LIMIT + "io: {weight: 200}")

    def look():
        seen.append((db.limit("dm-0"), db.weight()))

    serve(look, lambda: later(3601), look)
    assert seen == [({"riops": 50}, 400), ({"riops": 500}, 200)]


def test_during_a_pause_new_threads_get_what_is_in_force(site):
    site.policy(LIMIT + "io: {weight: 400, priority: 7}")
    db = site.create()
    site.run_watcher()
    site.run("pause")
    limit_by_hand(site, db, "riops=50")
    site.policy("{}")
    db.reconnect(rings=2)
    site.run_watcher()
    assert (db.limit("dm-0"), db.weight()) == ({"riops": 50}, 400)
    assert all(site.host.priorities[pid] for pid in db.threads)
    give(site, "io.weight=30")
    assert (db.limit("dm-0"), db.weight()) == ({"riops": 50}, 30)
    db.destroy()
    site.run_watcher()
    assert site.leftovers() == []


def test_during_a_pause_an_override_leaves_a_config_that_it_is_not_about(site):
    site.policy(test_commands.TAP)
    store.load(site.paths)
    config = site.config(f"phy:{site.volume},xvda,w")
    text = config.read_text()
    site.run("pause")
    give(site, "io.weight=10")
    assert config.read_text() == text


@pytest.mark.parametrize("policy", [UNMET, IMPOSSIBLE, "io: [", "io: {minimum: {iops: 9999}}"])
def test_during_a_pause_nothing_refuses_a_start(site, policy):
    site.policy(policy)
    assert site.create(nics=[{}]).error
    assert test_libxl.call(site, "prepare")[0] == 1
    site.run("pause")
    assert test_libxl.call(site, "prepare")[0] == 0
    assert site.create(Disk(site.image), nics=[{}], domid=8).error is None


def test_removal_takes_an_override_out_of_a_config_while_paused(site):
    config = site.config(f"phy:{site.volume},xvda,w")
    text = config.read_text()
    site.create()
    give(site, CAP, "disks.xvda.discard=ignore")
    site.run("pause")
    assert site.report("revert", "--for-removal")["remaining"] == []
    assert (config.read_text(), site.host.traces()) == (text, [])


def test_an_override_comes_and_goes_beside_an_impossible_file_and_leaves_the_pins(site):
    site.policy(LIMIT + "iothreads: {cpus: 1}")
    db = site.create()
    site.run_watcher()
    site.policy(LIMIT + IMPOSSIBLE)
    give(site, CAP)
    assert db.limit("dm-0") == {"riops": 500, "wiops": 200}
    assert site.run("override", "--end", "db")[0] == 0
    assert db.limit("dm-0") == {"riops": 500}
    assert [os.sched_getaffinity(pid) for pid in db.threads] == [{1}]


@pytest.mark.parametrize(("policy", "more"), [("io: [", {}), (LIMIT + IMPOSSIBLE, {"riops": 500})])
def test_a_start_during_a_pause_has_its_override_beside_a_file_at_fault(site, policy, more):
    site.config(f"phy:{site.volume},xvda,w")
    give(site, CAP)
    site.policy(policy)
    assert site.create().error
    site.run("pause")
    db = site.create(domid=8)
    site.run_watcher()
    assert db.limit("dm-0") == {"wiops": 200, **more}


@pytest.mark.parametrize("paused", [False, True])
def test_a_cap_loosens_no_limit_that_was_set_by_hand_alone(site, paused):
    site.policy(WEIGHT)
    db = site.create()
    site.run_watcher()
    if paused:
        site.run("pause")
    limit_by_hand(site, db, "riops=50")
    status, _, errors = site.run("override", "db", "disks.*.limit.read_iops=200", "--for", "1h")
    assert (status, db.limit("dm-0")) == (1, {"riops": 50}) and "set by hand: riops=50" in errors
    give(site, "disks.*.limit.read_iops=20")
    assert db.limit("dm-0") == {"riops": 20}


@pytest.mark.parametrize("disk", ["xvda", "*"])
def test_an_override_that_waits_for_a_restart_refuses_no_strict_guests_reboot(site, disk):
    site.policy("strict: true\n")
    site.config(f"phy:{site.volume},xvda,w")
    db = site.create()
    give(site, f"disks.{disk}.discard=ignore")
    db.destroy()
    # xl reboots a guest with the config that it was created with.
    assert site.create(domid=8).error is None
    site.policy("strict: true\ndisks: {xvda: {backing: tap}}")
    assert site.create(domid=9).error
