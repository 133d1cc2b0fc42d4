"""The order in which `migrate --all` starts its migrations."""

import threading
from concurrent import futures

from vm_iopolicy.cli import evacuation, migration_plan, migration_runner
from vm_iopolicy.hypervisors.migration_driver import RUNNING, Manifest
from vm_iopolicy.migration.image import COPIED, WITH_MEMORY, Image
from vm_iopolicy.migration.options import Options
from vm_iopolicy.migration.proposal import Proposal

BASE = Image("/base", "/base", COPIED, 1, 1, "1", is_own=False)


def evacuate(paths, monkeypatch, migrate, parallel, images=()):
    guests = (Manifest("qemu", name, None, RUNNING, 1, [], [], {}) for name in "abc")
    proposals = [Proposal(guest, Options("host2"), images=list(images)) for guest in guests]
    monkeypatch.setattr(migration_plan, "propose", lambda *_: (proposals, []))
    monkeypatch.setattr(
        migration_runner,
        "migrate",
        lambda _, name, options, is_alone: {"domain": name, "outcome": migrate(name)},
    )
    return [
        each["domain"] for each in evacuation.evacuate(paths, [Options("host2")], parallel, None)
    ]


def test_the_first_guest_copies_a_common_base_alone_and_the_others_move_together(
    paths, monkeypatch
):
    together, started = threading.Barrier(2), []

    def migrate(name):
        started.append(name)
        if name != "a":
            together.wait(60)
        return "moved"

    assert sorted(evacuate(paths, monkeypatch, migrate, 3, [BASE])) == list("abc")
    assert started[0] == "a"


def test_guests_that_would_write_to_one_path_never_move_together(paths, monkeypatch):
    most_at_once = []

    def wait(running, **options):
        most_at_once.append(len(running))
        return real_wait(running, **options)

    real_wait = futures.wait
    monkeypatch.setattr(futures, "wait", wait)
    variables = Image("/vars", "/vars", WITH_MEMORY, 1, 1, "1", is_own=True)
    evacuate(paths, monkeypatch, lambda _: "moved", 3, [variables])
    assert most_at_once == [1, 1, 1]


def test_nothing_starts_after_an_unresolved_migration(paths, monkeypatch):
    outcomes = {"a": "stayed", "b": "unresolved"}
    assert evacuate(paths, monkeypatch, outcomes.get, 1) == ["a", "b"]
