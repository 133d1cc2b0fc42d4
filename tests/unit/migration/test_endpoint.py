"""The commit of a copy, and giving up a link. Their order decides whether a write is lost."""

import errno
import functools
import os
import re

import pytest

from tests.fakes.storage import DEVICES, LAYOUTS, TIMEOUT, FakeStorage
from vm_iopolicy.migration import LOCAL, LUN
from vm_iopolicy.migration import journal as journals
from vm_iopolicy.migration.endpoint import Endpoint
from vm_iopolicy.storage import iscsi_initiator
from vm_iopolicy.storage.device_mapper import Mirror
from vm_iopolicy.util.errors import Error, NeedsAdministrator

ON_LUN, ON_DISK = (f"resume on {DEVICES[place]}" for place in (LUN, LOCAL))


@pytest.fixture
def make(root, paths, monkeypatch):
    return functools.partial(FakeStorage, root, paths, monkeypatch)


@pytest.mark.parametrize(("old", "new"), [(LOCAL, LUN), (LUN, LOCAL)])
def test_the_journal_changes_after_the_flush_and_while_the_guest_is_held(make, old, new):
    host = make(old, new)
    host.endpoint.commit()
    assert [each for each in host.events if each[0] != "load"] == [
        (f"flush {DEVICES[new]}", old),
        ("suspend", old),
        (f"flush {DEVICES[new]}", old),
        (f"resume on {DEVICES[new]}", new),
        ("bypass", new),
        (f"describe {DEVICES[new]}", new),
    ]
    assert host.rests_on() == new
    assert host.journal.fallback == (LAYOUTS[LOCAL] if new == LUN else None)


@pytest.mark.parametrize(
    ("mirror", "cause"),
    [
        (Mirror(7, 8, "AA"), "a write has not reached the new copy"),
        (Mirror(8, 8, "AD"), "failed on the new copy"),
        (Mirror(8, 8, "RA"), "failed on the original"),
        (Mirror(8, 8, "AA", holds_failures=False), "an older release began the copy"),
        (Mirror(7, 8, "AA", events=2), "failed on the original or on the new copy"),
        (None, "the mirror has gone"),
    ],
)
def test_no_commit_if_the_mirror_falls_behind_at_the_last_moment(make, mirror, cause):
    host = make()
    host.before["suspend"] = lambda: setattr(host, "mirror", mirror)
    with pytest.raises(Error, match=cause):
        host.endpoint.commit()
    assert host.rests_on() == LOCAL
    assert ON_LUN not in dict(host.events)


def test_no_commit_if_the_last_flush_fails(make):
    host = make()
    host.before["suspend"] = lambda: host.fail_once(f"flush {DEVICES[LUN]}")
    with pytest.raises(Error, match="cannot flush"):
        host.endpoint.commit()
    assert host.rests_on() == LOCAL
    assert ON_LUN not in dict(host.events)


def test_no_commit_after_the_link_was_given_up_though_it_is_back(make):
    host = make()
    host.silence(TIMEOUT)
    host.is_failing = False
    for operation in (
        host.endpoint.commit,
        lambda: host.endpoint.progress(None),
        host.endpoint.pairs,
    ):
        with pytest.raises(Error, match=f"did not answer for {TIMEOUT} s"):
            operation()
    assert host.events == [("log out", LOCAL)]


def test_no_commit_if_the_link_is_given_up_while_the_guest_is_being_held(make):
    host = make()
    host.before["suspend"] = lambda: host.silence(TIMEOUT)
    with pytest.raises(Error, match="did not answer"):
        host.endpoint.commit()
    assert host.rests_on() == LOCAL
    assert ON_LUN not in dict(host.events)


@pytest.mark.parametrize(
    ("event", "place"),
    [(f"flush {DEVICES[LUN]}", LOCAL), ("load", LOCAL), ("suspend", LOCAL), (ON_LUN, LUN)],
)
def test_after_any_failure_the_guest_runs_on_where_the_journal_says(make, event, place):
    host = make()
    host.fail_once(event)
    with pytest.raises(Error, match=f"cannot {event}"):
        host.endpoint.commit()
    assert not host.is_suspended
    host.endpoint.settle()
    assert host.rests_on() == place


@pytest.mark.parametrize(("is_written", "place"), [(False, LOCAL), (True, LUN)])
def test_a_journal_whose_writing_fails_is_read_again(make, monkeypatch, is_written, place):
    def fail(paths, journal):
        monkeypatch.setattr(journals, "save", save)
        if is_written:
            save(paths, journal)
        raise OSError(errno.EIO, "Input/output error")

    host, save = make(), journals.save
    monkeypatch.setattr(journals, "save", fail)
    with pytest.raises(OSError, match="Input/output error"):
        host.endpoint.commit()
    assert host.rests_on() == place


def test_short_outages_do_not_add_up(make):
    host = make()
    for _ in range(3):
        host.silence(TIMEOUT - 1)
        host.is_failing = False
        host.endpoint.check_link()
    host.endpoint.commit()
    assert (host.rests_on(), host.has_logged_out()) == (LUN, False)


@pytest.mark.parametrize(
    ("counts", "is_given_up"), [(["7"] * 3, True), (["7", "8", "9"], False), ([None] * 3, False)]
)
def test_a_working_link_is_given_up_if_its_disk_completes_nothing(
    make, monkeypatch, counts, is_given_up
):
    host, broken = make(), []
    host.endpoint.update_journal(images=[])
    monkeypatch.setattr(iscsi_initiator, "break_connection", broken.append)
    for count in counts:
        monkeypatch.setattr(iscsi_initiator, "done_while_busy", lambda _, count=count: count)
        host.endpoint.check_link()
        host.now += TIMEOUT
    assert (bool(broken), host.has_logged_out()) == (is_given_up, is_given_up)


def test_a_link_that_dies_just_after_the_commit_is_kept(make):
    host = make()
    host.before[ON_LUN] = lambda: host.silence(1000 * TIMEOUT)
    host.endpoint.commit()
    assert (host.rests_on(), host.has_logged_out()) == (LUN, False)


def test_a_link_that_dies_during_the_copy_back_is_kept(make):
    host = make(LUN, LOCAL)
    host.silence(1000 * TIMEOUT)
    host.endpoint.settle()
    assert (host.rests_on(), host.has_logged_out()) == (LUN, False)


def test_a_rollback_ends_a_dead_session_first_since_the_mirror_waits_for_it(make):
    host = make()
    host.is_failing = True
    host.endpoint.settle()
    assert (host.events[0], host.rests_on()) == (("log out", LOCAL), LOCAL)
    assert ON_DISK in dict(host.events)


def test_another_volume_at_that_path_is_neither_mapped_nor_written(make):
    host = make(LUN, LOCAL)
    host.label(LUN, "x" * 32)
    with pytest.raises(Error, match="is not the volume that holds the disks of db"):
        host.endpoint.settle()
    assert host.events == [("bypass", LUN)]


def test_a_healthy_mirror_is_left_alone_and_can_be_resumed(make):
    host = make()
    host.endpoint.check_mirror()
    assert (host.events, host.endpoint.is_mirroring()) == ([], True)


@pytest.mark.parametrize(("health", "leg"), [("SA", "original"), ("DA", "original"), ("AD", "new")])
def test_a_failed_mirror_is_bypassed_at_once_and_the_cause_is_kept(make, health, leg):
    host = make()
    host.mirror = Mirror(3, 8, health)
    host.endpoint.check_mirror()
    assert (host.events, host.endpoint.is_mirroring()) == ([("bypass", LOCAL)], False)
    for operation in (
        host.endpoint.commit,
        lambda: host.endpoint.progress(None),
        host.endpoint.pairs,
    ):
        with pytest.raises(Error, match=f"failed on the {leg}"):
            operation()
    host.endpoint.settle()
    assert host.rests_on() == LOCAL


def test_no_commit_if_only_a_bypass_has_let_the_suspend_finish(make):
    def fail_a_write():
        host.mirror = Mirror(8, 8, "AD")
        host.endpoint.check_mirror()

    host = make()
    host.before["suspend"] = fail_a_write
    with pytest.raises(Error, match="failed on the new copy"):
        host.endpoint.commit()
    assert host.rests_on() == LOCAL
    assert ON_LUN not in dict(host.events)


def test_a_rollback_frees_held_writes_before_it_waits_for_them(make):
    host = make()
    host.mirror = Mirror(7, 8, "AD")
    host.endpoint.settle()
    assert [event for event, _ in host.events[:3]] == ["bypass", "load", ON_DISK]


@pytest.mark.parametrize("health", ["AA", "AD", "RA", "SA"])
def test_a_copy_that_the_previous_release_began_is_given_up(make, health):
    host = make()
    host.mirror = Mirror(8, 8, health, holds_failures=False)
    assert not host.endpoint.is_mirroring()
    host.endpoint.settle()
    assert host.rests_on() == LOCAL


@pytest.mark.parametrize(
    ("old", "new", "copy"), [(LOCAL, LUN, "on host2"), (LUN, LOCAL, "in vg0/vm-db")]
)
def test_a_copy_of_the_previous_release_is_kept_if_only_it_has_an_acknowledged_write(
    make, paths, old, new, copy
):
    host = make(old, new)
    host.mirror = Mirror(7, 8, "DA", holds_failures=False)
    host.endpoint.check_mirror()
    # A later command, which finds no mirror any more.
    later = Endpoint(paths, None, "db")
    later.record = host.journal
    for each in (host.endpoint, later):
        with pytest.raises(NeedsAdministrator, match=f"copy {copy} has them") as caught:
            each.settle()
        assert host.rests_on() == old
    os.unlink(re.search(r"delete (\S+),", caught.value.message)[1])
    later.settle()
