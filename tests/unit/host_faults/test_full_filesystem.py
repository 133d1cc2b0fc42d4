"""A full state filesystem does not prevent a start, a pause or the end of an override."""

import errno
import os
import time
from pathlib import Path
from types import SimpleNamespace

import libvirt
import pytest

from vm_iopolicy.engine import ledger
from vm_iopolicy.host.block import disk_knobs
from vm_iopolicy.hypervisors.libvirt import connection
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.service import loop
from vm_iopolicy.state import pause
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Refused


@pytest.fixture
def state(tmp_path, monkeypatch):
    """While `is_full`, no file or folder can be made in the state directory."""
    state = SimpleNamespace(is_full=False)

    def refusing(call):
        def guarded(path, *arguments, **options):
            creates = call.__name__ == "mkdir" or arguments[0] & os.O_CREAT
            is_new = creates and not os.path.exists(path)
            if state.is_full and is_new and str(path).startswith(f"{tmp_path}/state/"):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return call(path, *arguments, **options)

        return guarded

    monkeypatch.setattr(files, "OVERFLOW", str(tmp_path / "overflow"), raising=False)
    monkeypatch.setattr(os, "open", refusing(os.open))
    monkeypatch.setattr(os, "mkdir", refusing(os.mkdir))
    return state


def test_guests_start_change_and_stop(machine, state):
    state.is_full = True
    machine.policy("db", "io: {weight: 400}")
    assert machine.start("db") and machine.weight("db") == 400
    status, said = machine.check()
    assert status == 1 and "the filesystem at /" in said and " is full" in said
    machine.policy("db", "io: {weight: 200}")
    machine.apply()
    assert machine.weight("db") == 200
    assert machine.run("revert", "db")[0] == 0
    assert machine.report("status")["domains"][0]["reverted"]
    machine.apply()
    machine.stop("db")
    machine.apply()
    assert not (ledger.Ledger(machine.paths).knobs() or disk_knobs.iocost_is_on(machine.sda))


def test_an_override_comes_and_goes(machine, state, monkeypatch):
    machine.policy("db", "io: {weight: 400}")
    assert machine.start("db")
    assert machine.run("override", "db", "io.weight=50", "--for", "1h")[0] == 0
    state.is_full = True
    assert machine.run("override", "db", "io.weight=30", "--for", "2h")[0] == 0
    assert machine.weight("db") == 30
    monkeypatch.setattr(records, "time", SimpleNamespace(time=lambda: time.time() + 9000))
    machine.apply()
    assert (machine.weight("db"), records.read(machine.paths, "db")) == (400, [])


def test_a_pause_works_and_is_stored_once_there_is_room(kvm, state):
    state.is_full = True
    status, _, errors = kvm.run("pause")
    assert status == 0 and "is full; recent state is in /run" in errors
    service = loop.Service(kvm.paths)
    for state.is_full in (True, False):
        service._watch_files()
        assert pause.current(kvm.paths)
        assert Path(kvm.paths.in_state("paused/host.json")).exists() != state.is_full
    state.is_full = True
    kvm.run("pause", "--for", "1h")
    assert pause.current(kvm.paths).until
    assert kvm.run("resume")[0] == 0 and not pause.current(kvm.paths)


def test_a_cap_comes_off_though_the_definition_cannot_be_stored(kvm, monkeypatch):
    def full(*_):
        raise libvirt.libvirtError("No space left on device")

    kvm.boot("db", "io: {weight: 400}")
    given = kvm.run("override", "db", "io.weight=50", "disks.vda.discard=unmap", "--for", "1h")
    assert given[0] == 0
    with monkeypatch.context() as patch:
        patch.setattr(connection.DomainHandle, "define", full)
        assert kvm.run("override", "--end", "db")[0] == 4
    assert kvm.findings("db")["io.weight"][0] == "enforced"
    assert records.needs_removal(kvm.paths, "db")
    kvm.apply()
    assert not records.read(kvm.paths, "db")


@pytest.mark.parametrize("then_full", [True, False])
def test_a_lock_taken_on_a_full_filesystem_keeps_others_out(tmp_path, state, then_full):
    path = f"{tmp_path}/state/locks/host"
    state.is_full = True
    with files.Lock(path):
        state.is_full = then_full
        with pytest.raises(Refused, match="another process"), files.Lock(path, 0):
            pass


def test_a_failed_write_names_its_file(tmp_path, state):
    (tmp_path / "state").mkdir()
    state.is_full = True
    with pytest.raises(OSError, match="state/record"):
        files.write_atomically(f"{tmp_path}/state/record", b"")
