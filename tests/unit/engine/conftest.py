import os

import pytest

from tests.fakes.host import PAGE, FakeHost
from vm_iopolicy.engine import ledger
from vm_iopolicy.engine.guest import Guest, PageRequirement
from vm_iopolicy.util.paths import Paths


class Engine:
    """Each call is one run of a hook: it takes the lock and reads the ledger afresh."""

    def __init__(self, host, paths):
        self.host = host
        self.paths = paths

    def guest(self, name, process=None):
        scope = process and self.host.scope(process.pid)
        return Guest(
            name, f"uuid-{name}", [], process, scope, None, f"/run/libvirt/qemu/{name}.pid"
        )

    def apply(self, name, targets=(), process=None, pages=0, nodes=None):
        requirements = [PageRequirement(PAGE, pages, nodes)] if pages else []
        with ledger.locked(self.paths) as current:
            return current.apply(self.guest(name, process), targets, requirements)

    def start(self, name, pages, nodes=None):
        self.apply(name, pages=pages, nodes=nodes)
        process = self.host.spawn(name)
        self.host.take(process, pages, nodes)
        self.apply(name, process=process)
        return process

    def release(self, name, process=None):
        if process:
            self.host.end(process)
        with ledger.locked(self.paths) as current:
            return current.release(f"uuid-{name}")

    def next_run(self):
        with ledger.locked(self.paths) as current:
            return current

    def is_empty(self):
        return ledger.Ledger(self.paths).is_empty()


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return FakeHost(tmp_path / "root", monkeypatch)


@pytest.fixture
def engine(host, tmp_path):
    return Engine(host, Paths(str(tmp_path / "etc"), str(tmp_path / "state")))


@pytest.fixture
def sda(host):
    return host.drive("sda")
