import select
from types import SimpleNamespace

import pytest

from vm_iopolicy.actions import reconcile
from vm_iopolicy.host import log
from vm_iopolicy.hypervisors.libvirt.driver import QemuDomain
from vm_iopolicy.policy.runtime.domain_id import DomainId
from vm_iopolicy.service import reconciler
from vm_iopolicy.service.file_watcher import FileWatcher
from vm_iopolicy.state import domain_files, pause
from vm_iopolicy.util.errors import Busy, Error, RolledBack
from vm_iopolicy.util.paths import Paths


def domain(name, running=True):
    handle = SimpleNamespace(isActive=lambda: running)
    inner = SimpleNamespace(name=name, uuid=name, handle=handle, stored_xml=lambda: "<domain/>")
    inner.id = DomainId(name, name)
    inner.live_has_caps = inner.stored_has_caps = False
    return QemuDomain(inner)


@pytest.fixture
def world(tmp_path, monkeypatch):
    world = SimpleNamespace(
        calls=[], logged=[], trouble={}, paths=Paths(str(tmp_path), str(tmp_path))
    )
    world.steps = []
    world.reconciler = reconciler.Reconciler(world.paths)

    def fake(domain, *_, **__):
        world.calls.append(domain.name)
        trouble = world.trouble.get(domain.name)
        if isinstance(trouble, Exception):
            raise trouble
        if trouble:
            trouble()
        return reconcile.Outcome(world.steps)

    monkeypatch.setattr(reconcile, "reconcile", fake)
    monkeypatch.setattr(log, "emit", lambda event, *_: world.logged.append(event))
    monkeypatch.setattr(reconciler, "FIRST_RETRY", 600)
    return world


def test_a_rollbacks_own_events_do_not_repeat_the_failure(world):
    world.trouble["a"] = RolledBack("no")
    for _ in range(3):
        world.reconciler.reconcile(domain("a"), None)
    assert world.calls == ["a"] and list(world.reconciler.retries()) == ["a"]
    assert domain_files.incidents(world.paths)[0]["message"] == "no"
    world.reconciler.reset_retries()
    world.reconciler.reconcile(domain("a"), None)
    assert world.calls == ["a", "a"] and world.logged == ["failed"]


def test_a_busy_domain_is_tried_again_quietly(world):
    world.trouble["a"] = Busy("migrating")
    world.reconciler.reconcile(domain("a"), None)
    assert list(world.reconciler.retries()) == ["a"] and not world.logged
    world.trouble.clear()
    world.reconciler.reconcile(domain("a"), None)
    assert world.calls == ["a", "a"] and not world.reconciler.retries()


def test_a_failure_under_an_old_policy_does_not_delay_the_new_one(world):
    def fail():
        world.reconciler.reset_retries()
        raise RolledBack("no")

    world.trouble["a"] = fail
    for _ in range(2):
        world.reconciler.reconcile(domain("a"), None)
    assert world.calls == ["a", "a"]


def test_an_unchanged_definition_is_examined_once_for_each_policy(world):
    for _ in range(2):
        world.reconciler.reconcile(domain("a", running=False), None)
    assert world.calls == ["a"]
    world.reconciler.reset_retries()
    world.reconciler.reconcile(domain("a", running=False), None)
    assert world.calls == ["a", "a"]


def test_a_definition_that_needed_changing_is_changed_again_if_it_comes_back(world):
    world.steps = ["a change"]
    for _ in range(2):
        world.reconciler.reconcile(domain("a", running=False), None)
    assert world.calls == ["a", "a"]


def test_during_a_pause_no_definition_is_read(world, monkeypatch):
    def fail(_):
        raise Error("libvirt: Cannot write data: Broken pipe")

    pause.begin(world.paths, None, None)
    monkeypatch.setattr(QemuDomain, "definition_hash", fail)
    world.reconciler.reconcile(domain("a", running=False), None)
    assert (domain_files.incidents(world.paths), world.reconciler.retries()) == ([], {})
    assert world.calls == []


def test_the_watcher_sees_a_folder_appear_and_then_its_files(tmp_path):
    watcher, folder = FileWatcher(), tmp_path / "domains.d"
    for change in (folder.mkdir, (folder / "a.yaml").touch, (folder / "a.yaml").unlink):
        watcher.watch([str(folder)])
        watcher.drain()
        assert not select.select([watcher], [], [], 0)[0]
        change()
        assert select.select([watcher], [], [], 0)[0]


def test_writes_to_an_image_beside_a_config_wake_nobody(tmp_path):
    watcher = FileWatcher(each_write=False)
    with open(tmp_path / "disk.img", "wb", buffering=0) as image:
        watcher.watch([str(tmp_path)])
        image.write(b"data")
        assert not select.select([watcher], [], [], 0)[0]
        (tmp_path / "db.cfg").write_text("name = 'db'")
        assert select.select([watcher], [], [], 0)[0]
