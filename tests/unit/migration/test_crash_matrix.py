"""The real runner and peer on two fake hosts, with a fault in every step of every route.

tests/lab/migration/test_crash_matrix.py does the same on real hosts. With EVERY_EVENT=1 in the
environment, each fault strikes before every single change, which takes about a minute.
"""

import itertools
import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.fakes.cluster import BLOCKS, FILES, LUN, MODES, TWO_TIER, VOLUMES, Cluster
from vm_iopolicy.hypervisors.migration_driver import OFF, RUNNING
from vm_iopolicy.migration import DIRECT, PLAIN, VIA, decision, via_lun
from vm_iopolicy.migration.destination import Destination
from vm_iopolicy.migration.source import Source
from vm_iopolicy.state import inhibit
from vm_iopolicy.storage.iscsi_initiator import Link

ROUTES = (TWO_TIER, VOLUMES, FILES, DIRECT, VIA, PLAIN)
FAULTS = ("kill", "cut", "kill+cut", "source-off", "destination-off", "abort")
EVERY_EVENT = bool(os.environ.get("EVERY_EVENT"))


@contextmanager
def new_cluster(route, **options):
    # The product takes any path under /dev for a device.
    is_in_memory = route != FILES and os.access("/dev/shm", os.W_OK)
    folder = Path(tempfile.mkdtemp(dir="/dev/shm" if is_in_memory else None))
    try:
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(tempfile, "tempdir", str(folder))
            monkeypatch.setattr(os, "fdatasync", do_nothing)
            yield Cluster(folder, monkeypatch, route, **options)
    finally:
        shutil.rmtree(folder)


def events_of(route, **options):
    """Return the number, the step and the name of each event of a migration without a fault."""
    with new_cluster(route, **options) as cluster:
        cluster.migrate()
        return [(n, *event) for n, event in enumerate(cluster.events, 1) if event[0]]


def moments(events):
    """Choose the middle of each step, the gaps between steps, and every event of two steps."""
    for step, grouped in itertools.groupby(events, lambda event: event[1]):
        group = list(grouped)
        if EVERY_EVENT or step in ("preflight", "handover"):
            yield from group
        else:
            yield from sorted({group[0], group[len(group) // 2]})


def recover(cluster, abort):
    """The first command runs during any outage, and the second one after it."""
    if not cluster.source.is_on:
        cluster.source.boot()
    for _ in range(2):
        cluster.try_to_start()
        if cluster.is_unresolved():
            result = cluster.recover(abort)
            assert result["outcome"] in ("moved", "stayed"), result["message"]
        cluster.end_outage()
    assert not cluster.is_unresolved()


def check_resolved(cluster):
    """Check that one host has the guest and every flushed write, and return that host."""
    owner, *others = [host for host in cluster.hosts if host.disks()]
    assert not others, "both hosts have a copy"
    for host in cluster.hosts:
        with cluster.running_on(host):
            assert host.leftovers() == []
        assert host.is_defined == (host is owner)
        assert host is owner or (host.guest, host.stack.mappings) == (OFF, {})
    assert cluster.lun.blocks == {}, "the LUN is not empty"
    if owner.guest == OFF:
        cluster.try_to_start()
    assert all(cluster.run_guest() for _ in BLOCKS), "the guest cannot write"
    return owner


def check_survives_a_reboot(cluster, owner):
    owner.lose_power()
    owner.boot()
    assert owner.guest == RUNNING
    assert all(cluster.run_guest() for _ in BLOCKS)


def run_cell(route, event, fault, abort, **options):
    """Return whether the worker has left the recovery to the administrator."""
    with new_cluster(route, **options) as cluster:
        cluster.faults = {event[0]: fault}
        try:
            cluster.migrate()
            assert cluster.events[event[0] - 1] == event[1:]
            if event[1] == "preflight" and not cluster.is_unresolved():
                # There is no migration to resume, so the administrator repeats the command.
                cluster.end_outage()
                if cluster.source.is_defined:
                    result = cluster.migrate()
                    assert result["outcome"] == "moved", result["message"]
            was_unresolved = cluster.is_unresolved()
            recover(cluster, abort)
            owner = check_resolved(cluster)
            is_same_run = cluster.starts == 1
            assert is_same_run or "off" in fault or options, "only a power cut may end the guest"
            check_survives_a_reboot(cluster, owner)
        except BaseException as error:
            later = [step for step, name in cluster.events[event[0] :] if name == "begin"]
            error.add_note(f"{fault} at {event}, abort={abort}; then: {' '.join(later)}")
            raise
    return was_unresolved


def run_row(route, fault, **options):
    for event in moments(events_of(route, **options)):
        if run_cell(route, event, fault, abort=False, **options):
            run_cell(route, event, fault, abort=True, **options)


@pytest.mark.parametrize("route", ROUTES)
def test_without_a_fault_the_guest_moves_along_its_route(route):
    with new_cluster(route) as cluster:
        result = cluster.migrate()
        assert result["outcome"] == "moved", result["message"]
        taken = [step for step, name in cluster.events if name == "begin"]
        assert taken == [
            "preflight",
            *decision.route(cluster.mode, route in MODES, route == TWO_TIER),
        ]
        assert check_resolved(cluster) is cluster.destination
        assert cluster.starts == 1


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("route", ROUTES)
def test_one_host_has_the_guest_and_every_flushed_write(route, fault):
    run_row(route, fault)


@pytest.mark.parametrize("fault", ["kill+cut", "destination-off"])
@pytest.mark.parametrize("route", [TWO_TIER, VOLUMES, FILES, DIRECT])
def test_the_same_holds_for_a_guest_that_is_shut_off(route, fault):
    run_row(route, fault, is_running=False)


@pytest.mark.parametrize(
    ("route", "steps", "survivor"),
    [
        (TWO_TIER, "detach own", "destination"),
        (FILES, "own", "destination"),
        (TWO_TIER, "allocate export attach mirror copy activate", "source"),
        (FILES, "allocate copy activate", "source"),
        (DIRECT, "activate detach own", "destination"),
        (VIA, "activate detach extend-there copy-there verify-there", "destination"),
        (DIRECT, "allocate export attach extend copy verify", "source"),
        (VIA, "allocate attach extend copy verify commit activate", "source"),
    ],
)
def test_one_host_alone_keeps_the_guest_when_the_other_is_lost(route, steps, survivor):
    for number, step, name in moments(events_of(route)):
        if step not in steps.split() or (step == "own" and name != "begin"):
            continue
        with new_cluster(route) as cluster:
            cluster.faults = {number: "kill"}
            cluster.migrate()
            (host,) = cluster.hosts = [getattr(cluster, survivor)]
            (cluster.destination if survivor == "source" else cluster.source).lose_power()
            assert cluster.resolve_alone(host, abort=survivor == "source")["status"] == 0
            check_survives_a_reboot(cluster, check_resolved(cluster))


@pytest.mark.parametrize("route", ROUTES)
def test_keep_source_renames_the_old_copy(route):
    with new_cluster(route) as cluster:
        kept = cluster.migrate(keep_source=True)["kept"]
        assert kept and all(".old-" in name for name in kept)
        present = [*cluster.source.stack.volumes, *map(str, cluster.source.folder.iterdir())]
        assert sorted(present) == sorted(kept)
        check_survives_a_reboot(cluster, cluster.destination)


def test_the_session_of_a_killed_preflight_stays_if_somebody_has_filled_the_lun():
    number = next(number for number, _, name in events_of(VIA) if name == "log out")
    with new_cluster(VIA) as cluster:
        cluster.faults = {number: "kill"}
        assert cluster.migrate() is None
        cluster.lun.write(0, b"data")
        assert "the LUN holds data" in cluster.migrate()["message"]
        assert LUN[2] in cluster.source.stack.sessions


def test_the_preflight_does_not_end_the_administrators_session():
    with new_cluster(VIA) as cluster:
        cluster.source.stack.log_in(Link(*LUN))
        assert "already has a session" in cluster.migrate()["message"]
        assert LUN[2] in cluster.source.stack.sessions


def do_nothing(*_):
    pass


def forget_the_commit(observed, goal, decide=decision.decide):
    is_reachable = observed.destination_state is not None
    return decide(observed._replace(committed=observed.committed and is_reachable), goal)


@pytest.mark.parametrize(
    ("owner", "name", "defect", "route", "fault", "step", "report"),
    [
        (decision, "decide", forget_the_commit, DIRECT, "cut", "activate", "no copy has"),
        (decision, "_has_arrived", lambda f: f.offered, PLAIN, "cut", "handover", "old data"),
        (Destination, "recall", do_nothing, PLAIN, "cut", "handover", "is in use"),
        (Destination, "discard", do_nothing, DIRECT, "kill", "copy", "both hosts have a copy"),
        (Source, "wake", do_nothing, VIA, "kill", "handover", "cannot write"),
        (inhibit, "add", do_nothing, PLAIN, "source-off", "own", "runs on both hosts"),
        (via_lun, "wipe", lambda *_: [], VIA, "kill", "own", "LUN is not empty"),
    ],
)
def test_the_matrix_notices_a_defect(monkeypatch, owner, name, defect, route, fault, step, report):
    monkeypatch.setattr(owner, name, defect)
    with pytest.raises((AssertionError, pytest.fail.Exception), match=report):
        for event in (each for each in moments(events_of(route)) if each[1] == step):
            run_cell(route, event, fault, abort=True)
