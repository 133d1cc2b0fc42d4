"""The commit of a copy, and giving up a link. Their order decides whether a write is lost."""

import errno
import functools

import pytest

from tests.unit.storage.fake_storage import DEVICES, LAYOUTS, TIMEOUT, FakeStorage
from vm_iopolicy.errors import Error
from vm_iopolicy.storage.mapper import Mirror
from vm_iopolicy.storage.migration import LOCAL, LUN
from vm_iopolicy.storage.migration import journal as journals

ON_LUN, ON_DISK = (f"resume on {DEVICES[place]}" for place in (LUN, LOCAL))


@pytest.fixture
def make(root, paths, monkeypatch):
    return functools.partial(FakeStorage, root, paths, monkeypatch)


@pytest.mark.parametrize(("old", "new"), [(LOCAL, LUN), (LUN, LOCAL)])
def test_the_journal_changes_after_the_flush_and_while_the_guest_is_held(make, old, new):
    host = make(old, new)
    host.site.commit()
    assert [each for each in host.events if each[0] != "load"] == [
        (f"flush {DEVICES[new]}", old),
        ("suspend", old),
        (f"resume on {DEVICES[new]}", new),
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
        (None, "the mirror has gone"),
    ],
)
def test_no_commit_if_the_mirror_falls_behind_at_the_last_moment(make, mirror, cause):
    host = make()
    host.before["suspend"] = lambda: setattr(host, "mirror", mirror)
    with pytest.raises(Error, match=cause):
        host.site.commit()
    assert host.rests_on() == LOCAL
    assert ON_LUN not in dict(host.events)


def test_no_commit_after_the_link_was_given_up_though_it_is_back(make):
    host = make()
    host.silence(TIMEOUT)
    host.is_failing = False
    for operation in (host.site.commit, lambda: host.site.progress(None), host.site.pairs):
        with pytest.raises(Error, match=f"did not answer for {TIMEOUT} s"):
            operation()
    assert host.events == [("log out", LOCAL)]


def test_nor_if_it_is_given_up_while_the_guest_is_being_held(make):
    host = make()
    host.before["suspend"] = lambda: host.silence(TIMEOUT)
    with pytest.raises(Error, match="did not answer"):
        host.site.commit()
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
        host.site.commit()
    assert not host.is_suspended
    host.site.settle()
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
        host.site.commit()
    assert host.rests_on() == place


def test_short_silences_do_not_add_up(make):
    host = make()
    for _ in range(3):
        host.silence(TIMEOUT - 1)
        host.is_failing = False
        host.site.mind_link()
    host.site.commit()
    assert (host.rests_on(), host.has_logged_out()) == (LUN, False)


def test_a_link_that_dies_just_after_the_commit_is_kept(make):
    host = make()
    host.before[ON_LUN] = lambda: host.silence(1000 * TIMEOUT)
    host.site.commit()
    assert (host.rests_on(), host.has_logged_out()) == (LUN, False)


def test_so_is_one_that_dies_during_the_copy_back(make):
    host = make(LUN, LOCAL)
    host.silence(1000 * TIMEOUT)
    host.site.settle()
    assert (host.rests_on(), host.has_logged_out()) == (LUN, False)


def test_a_rollback_ends_a_dead_session_first_since_the_mirror_waits_for_it(make):
    host = make()
    host.is_failing = True
    host.site.settle()
    assert (host.events[0], host.rests_on()) == (("log out", LOCAL), LOCAL)
    assert ON_DISK in dict(host.events)


def test_another_volume_at_that_path_is_neither_mapped_nor_written(make):
    host = make(LUN, LOCAL)
    host.label(LUN, "x" * 32)
    with pytest.raises(Error, match="is not the volume that holds the disks of db"):
        host.site.settle()
    assert host.events == []
