import os
from itertools import count
from types import SimpleNamespace

import pytest

from tests.fakes.systemd import FakeSystemd
from vm_iopolicy.host import commands, kernel_files
from vm_iopolicy.host.cgroup import jobs
from vm_iopolicy.util.errors import Error


@pytest.fixture
def host(tmp_path, monkeypatch):
    return FakeSystemd(tmp_path, monkeypatch)


def test_a_groups_jobs_are_the_units_that_are_no_guests(host):
    for name in ("xen-backup.service", r"machine-qemu\x2d1\x2ddb.scope", "xen-7"):
        host.unit(name, "big-corp")
    assert (jobs.of_group("big-corp"), jobs.of_group("big")) == (["xen-backup.service"], [])


def test_joining_asks_systemd_for_a_scope_with_this_process_in_the_groups_slice(host):
    jobs.join("big-corp", "A job")
    (argv,) = host.commands
    scope, parent = argv[8], r"machine-big\x2dcorp.slice"
    assert argv[6:8] == ("StartTransientUnit", "ssa(sv)a(sa(sv))")
    assert argv[9:] == (
        *("fail", "5", "Description", "s", "A job", "Slice", "s", parent),
        *("PIDs", "au", "1", str(os.getpid()), "IOAccounting", "b", "true"),
        *("CollectMode", "s", "inactive-or-failed", "0"),
    )
    assert kernel_files.read("/proc/self/cgroup") == f"0::/machine.slice/{parent}/{scope}"
    jobs.join("big-corp", "Another")
    assert len(jobs.of_group("big-corp")) == 2


def test_joining_gives_up_on_a_scope_that_never_starts(host, monkeypatch):
    host.write("proc/self/cgroup", "0::/user.slice")
    monkeypatch.setattr(commands, "run", lambda *_, **__: "")
    clock = SimpleNamespace(monotonic=count(step=10).__next__, sleep=lambda _: None)
    monkeypatch.setattr(jobs, "time", clock)
    with pytest.raises(Error, match="systemd has not started vm-iopolicy-run-"):
        jobs.join("acme", "A job")
