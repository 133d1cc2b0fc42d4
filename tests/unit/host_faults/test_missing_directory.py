"""A policy directory that has gone is a fault, and never an empty policy."""

import pytest

from vm_iopolicy.policy import store
from vm_iopolicy.policy.compile import worker
from vm_iopolicy.policy.runtime.domain_id import DomainId


@pytest.mark.parametrize("mode", ["auto", "manual"])
@pytest.mark.parametrize("gone", ["", "domains.d", "the content"])
def test_nothing_comes_off_while_it_is_gone(machine, mode, gone):
    machine.policy("db", "io: {weight: 400}")
    machine.file("host.yaml", f"apply: {mode}")
    machine.apply()
    assert machine.start("db")
    folder = machine.etc / "domains.d" if gone == "domains.d" else machine.etc
    away = folder.rename(machine.etc.with_name("away"))
    if gone == "the content":
        folder.mkdir()

    status, _, errors = machine.run("apply")
    assert (status, machine.weight("db")) == (1, 400)
    assert ": is missing" in errors
    status, said = machine.check()
    assert status == 1 and ": is missing" in said
    assert store.load(machine.paths).host == {"apply": mode}

    away.rename(folder)
    assert machine.check()[0] == 0
    machine.policy("db", "io: [")
    machine.run("apply")
    assert machine.weight("db") == 400, "the last valid version has been kept"


def test_an_empty_directory_is_an_empty_policy(machine):
    machine.policy("db", "io: {weight: 400}")
    assert machine.start("db")
    (machine.etc / "domains.d/db.yaml").unlink()
    machine.apply()
    (machine.etc / "domains.d").rmdir()
    assert machine.report("status")["domains"] == machine.report("status")["problems"] == []


def test_a_directory_that_is_away_only_while_it_is_read_is_read_again(kvm, monkeypatch):
    kvm.policy("db", "io: {weight: 400}")
    store.load(kvm.paths)
    kvm.policy("db", "io: {weight: 500}")
    call = worker.call

    def while_away(*arguments):
        away = kvm.etc.rename(kvm.etc.with_name("away"))
        before = away.stat().st_ctime_ns
        answer = call(*arguments)
        away.rename(kvm.etc)
        # File times move in steps of some milliseconds.
        while kvm.etc.stat().st_ctime_ns == before:
            kvm.etc.rename(away).rename(kvm.etc)
        return answer

    with monkeypatch.context() as patch:
        patch.setattr(worker, "call", while_away)
        assert store.load(kvm.paths).problems
    policies = store.load(kvm.paths)
    assert not policies.problems
    assert policies.resolve(DomainId("db")).settings == {"io": {"weight": 500}}
