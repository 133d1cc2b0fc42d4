"""The contract of a start, for the qemu hook, the libxl hook and both of Xen's scripts."""

import pytest

from tests.fakes.host import refuse
from vm_iopolicy.policy import store
from vm_iopolicy.state import inhibit

WEIGHT = "io: {weight: 400}\n"
STRICT = "strict: true\n"
# The file is valid, but the host has no such CPU.
IMPOSSIBLE = "iothreads: {cpus: 9}\n"
# The definition lacks this setting until `apply` has run.
PENDING = "disks: {'*': {discard: ignore}}\n"
INVALID = "io: {wieght: 400}\n"


@pytest.mark.parametrize("strict", ["", STRICT])
def test_a_guest_gets_its_policy_and_leaves_nothing_when_it_stops(hooked, strict):
    hooked.policy(WEIGHT + strict)
    assert (hooked.start(), hooked.weight()) == (None, 400)
    hooked.stop()
    assert (hooked.traces(), hooked.incidents()) == ([], [])


def test_a_guest_without_a_policy_is_left_alone(hooked):
    hooked.file("domains.d/other.yaml", INVALID)
    assert (hooked.start(), hooked.traces(), hooked.incidents()) == (None, [], [])


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        (INVALID, "db.yaml:1:6"),
        (WEIGHT + IMPOSSIBLE, "names CPU 9"),
        (WEIGHT + IMPOSSIBLE + STRICT + "on_failure: start\n", "names CPU 9"),
        (WEIGHT + PENDING + STRICT, "discard is pending"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(hooked, policy, cause):
    hooked.policy(policy)
    assert cause in hooked.start()
    assert (hooked.traces(), hooked.incidents()) == ([], [True])


@pytest.mark.parametrize("policy", [PENDING, IMPOSSIBLE + "on_failure: start\n"])
def test_what_does_not_refuse_a_start(hooked, policy):
    hooked.policy(policy)
    assert hooked.start() is None
    assert True not in hooked.incidents()


def test_a_file_that_becomes_invalid_keeps_its_last_valid_version(hooked):
    hooked.policy(WEIGHT)
    store.load(hooked.paths)
    hooked.policy(INVALID)
    assert (hooked.start(), hooked.weight()) == (None, 400)


def test_a_failure_midway_is_rolled_back_and_reported(hooked):
    hooked.policy(WEIGHT + "on_failure: start\n")
    hooked.kernel.before_write = refuse(lambda name, _: name.endswith("io.cost.qos"))
    assert (hooked.start(), hooked.traces(), hooked.incidents()) == (None, [], [False])


def test_a_reverted_domain_starts_without_its_policy(hooked):
    hooked.policy(WEIGHT + IMPOSSIBLE + STRICT)
    assert hooked.run("revert")[0] == 0
    assert (hooked.start(), hooked.traces()) == (None, [])


def test_a_start_gets_an_override_until_it_ends(hooked, later):
    hooked.policy(WEIGHT)
    assert hooked.run("override", "db", "io.weight=10", "--for", "1h")[0] == 0
    assert (hooked.start(), hooked.weight()) == (None, 10)
    hooked.stop()
    later(3601)
    assert (hooked.start(), hooked.weight()) == (None, 400)


@pytest.mark.parametrize("policy", [INVALID, IMPOSSIBLE + STRICT, PENDING + STRICT])
def test_during_a_pause_nothing_refuses_a_start(hooked, policy):
    hooked.policy(policy)
    store.load(hooked.paths)
    hooked.run("pause")
    assert hooked.start() is None
    assert True not in hooked.incidents()


def test_during_a_pause_a_strict_guest_gets_the_rest_of_its_policy(hooked):
    hooked.policy(WEIGHT + PENDING + STRICT)
    store.load(hooked.paths)
    hooked.run("pause")
    assert (hooked.start(), hooked.weight()) == (None, 400)


def test_during_a_pause_a_guest_with_an_invalid_file_gets_its_valid_files(hooked):
    hooked.file("domains.d/all.yaml", "match: '*'\n" + WEIGHT)
    hooked.policy(INVALID)
    store.load(hooked.paths)
    hooked.run("pause")
    assert (hooked.start(), hooked.weight()) == (None, 400)
    assert hooked.incidents() == [False]


@pytest.mark.parametrize("is_paused", [False, True])
@pytest.mark.parametrize("has_policy", [False, True])
def test_an_inhibited_domain_is_always_refused(hooked, has_policy, is_paused):
    if has_policy:
        hooked.policy(WEIGHT + "on_failure: start\n")
    if is_paused:
        hooked.run("pause")
    inhibit.add(hooked.paths, "db", "it is being moved")
    assert "it is being moved" in hooked.start()
    assert hooked.traces() == []
    inhibit.remove(hooked.paths, "db")
    assert hooked.start() is None
