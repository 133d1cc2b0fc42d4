"""The contract of apply, revert, pause, override and the service, on libvirt and on Xen."""

import pytest

from tests.fakes.host import refuse
from vm_iopolicy.policy.overrides import records

WEIGHT = "io: {weight: 400}\n"
# This setting is kept in the domain's stored definition.
DISCARD = "disks: {'*': {discard: ignore}}\n"
# The file is valid, but the host has no such CPU.
IMPOSSIBLE = "iothreads: {cpus: 9}\n"
# systemd writes the weight of a libvirt guest.
WRITES_OF_WEIGHT = ("io.weight", "systemctl")


def changes(host, command):
    return [change for domain in host.report(command)["domains"] for change in domain["changes"]]


def give(host, setting):
    status, _, errors = host.run("override", "db", setting, "--for", "1h")
    assert status == 0, errors


@pytest.fixture
def running(host):
    """A host whose guest runs without a policy."""
    assert host.start() is None
    return host


def test_apply_changes_the_running_guest_and_its_definition(running):
    original = running.definition()
    running.policy(WEIGHT + DISCARD)
    running.apply()
    assert running.weight() == 400
    assert running.definition() != original
    assert sorted(running.states().values()) == ["enforced", "pending"]


def test_a_second_apply_changes_nothing(running):
    running.policy(WEIGHT + DISCARD)
    assert changes(running, "apply")
    applied = running.snapshot()
    running.kernel.before_write = lambda name, _: pytest.fail(f"wrote {name}")
    assert changes(running, "apply") == changes(running, "plan") == []
    assert running.snapshot() == applied


def test_plan_changes_nothing_and_lists_what_apply_then_does(running):
    running.policy(WEIGHT + DISCARD)
    before = running.snapshot()
    planned = changes(running, "plan")
    assert running.snapshot() == before
    assert {change["when"] for change in planned} == {"now", "next-start"}
    assert changes(running, "apply") == planned


def test_a_domain_without_a_policy_is_left_alone(running):
    before = running.snapshot()
    assert changes(running, "apply") == changes(running, "revert") == []
    running.serve()
    assert running.snapshot() == before


@pytest.mark.parametrize("repair", ["apply", "serve"])
def test_drift_is_reported_and_repaired(host, repair):
    host.boot(WEIGHT)
    host.set_weight_by_hand(50)
    assert (host.run("status")[0], host.states()) == (3, {"io.weight": "drifted"})
    getattr(host, repair)()
    assert (host.weight(), host.states()) == (400, {"io.weight": "enforced"})


def test_revert_restores_everything_and_lasts_until_the_next_apply(running):
    original = running.snapshot()
    running.policy(WEIGHT + DISCARD)
    running.apply()
    applied = running.definition()
    assert running.run("revert")[0] == 0
    running.serve()
    assert running.snapshot() == original
    assert running.report("status")["domains"][0]["reverted"]
    running.apply()
    assert (running.weight(), running.definition()) == (400, applied)
    assert not running.report("status")["domains"][0]["reverted"]


@pytest.mark.parametrize("had_policy", [False, True])
def test_revert_without_a_file_does_not_keep_a_later_file_from_being_applied(running, had_policy):
    if had_policy:
        running.policy(WEIGHT + DISCARD)
        running.apply()
        running.delete_policy()
    assert running.run("revert")[0] == 0
    assert running.weight() == 100
    running.policy("io: {weight: 200}")
    running.serve()
    assert running.weight() == 200


@pytest.mark.parametrize("repair", ["apply", "serve"])
def test_deleting_the_file_is_drift_until_the_originals_are_back(running, repair):
    original = running.snapshot()
    running.policy(WEIGHT + DISCARD)
    running.apply()
    running.delete_policy()
    assert running.run("status")[0] == 3
    getattr(running, repair)()
    assert running.snapshot() == original
    assert running.report("status")["unmanaged"] == ["db"]


def test_a_file_that_becomes_invalid_keeps_its_last_valid_version(host):
    host.boot(WEIGHT + DISCARD)
    applied = host.snapshot()
    host.policy("io: [")
    status, _, errors = host.run("apply")
    assert (status, host.snapshot()) == (1, applied)
    assert "db.yaml:" in errors
    assert host.report("status")["problems"][0]["last_valid_in_use"]
    host.set_weight_by_hand(50)
    host.serve()
    assert host.weight() == 400


def test_an_impossible_policy_is_refused_and_the_guest_keeps_its_settings(host):
    host.boot(WEIGHT)
    applied = host.snapshot()
    host.policy(IMPOSSIBLE + DISCARD)
    status, _, errors = host.run("apply")
    assert (status, host.run("plan")[0]) == (1, 1)
    assert "CPU 9" in errors
    host.serve()
    assert (host.snapshot(), host.weight()) == (applied, 400)


@pytest.mark.parametrize("file", ["io.cost.model", "io.cost.qos", WRITES_OF_WEIGHT])
def test_a_failure_midway_changes_nothing(running, file):
    before = running.snapshot()
    running.policy(WEIGHT + DISCARD)
    running.kernel.before_write = refuse(lambda name, _: name.endswith(file))
    status, _, errors = running.run("apply")
    assert (status, running.snapshot()) == (4, before)
    assert "rolled back" in errors


def test_a_failed_revert_leaves_no_mark(host):
    host.boot(WEIGHT)
    host.kernel.before_write = refuse(lambda *_: True)
    assert host.run("revert")[0] != 0
    assert (host.weight(), host.report("status")["domains"][0]["reverted"]) == (400, False)


def test_during_a_pause_the_service_repairs_nothing_and_resume_catches_up(host):
    host.boot(WEIGHT)
    host.run("pause")
    host.set_weight_by_hand(50)
    host.policy("io: {weight: 200}")
    host.serve()
    assert host.weight() == 50
    assert host.run("resume")[0] == 0
    assert host.weight() == 200


def test_apply_repairs_even_during_a_pause(host):
    host.boot(WEIGHT)
    host.run("pause")
    host.set_weight_by_hand(50)
    host.apply()
    assert host.weight() == 400


@pytest.mark.parametrize("is_paused", [False, True])
def test_an_override_holds_until_it_ends(host, later, is_paused):
    host.boot(WEIGHT)
    applied = host.snapshot()
    if is_paused:
        host.run("pause")
    give(host, "io.weight=10")
    give(host, "disks.*.discard=ignore")
    later(3500)
    host.serve()
    assert host.weight() == 10
    assert host.definition() != applied[0]
    later(101)
    host.serve()
    assert (host.weight(), host.snapshot(), records.read(host.paths, "db")) == (400, applied, [])


def test_an_override_of_a_domain_without_a_file_leaves_nothing_when_it_is_ended(running):
    original = running.snapshot()
    give(running, "io.weight=10")
    assert running.weight() == 10
    assert running.run("override", "--end", "db")[0] == 0
    assert running.weight() == 100
    # On Xen the guest leaves its cgroup only once the host is seen to have no weights.
    running.serve()
    assert running.snapshot() == original


def test_an_override_that_fails_is_not_stored(host):
    host.boot(WEIGHT)
    host.kernel.before_write = refuse(lambda name, _: name.endswith(WRITES_OF_WEIGHT))
    assert host.run("override", "db", "io.weight=10", "--for", "1h")[0] == 4
    assert (host.weight(), records.read(host.paths, "db")) == (400, [])


def test_removing_the_package_restores_everything_whatever_the_files_say(running):
    original = running.snapshot()
    running.policy(WEIGHT + DISCARD)
    running.apply()
    running.policy("io: [")
    running.run("pause")
    assert running.report("revert", "--for-removal")["remaining"] == []
    assert running.snapshot() == original
