"""The handling of the fio process, with a script in its place."""

import os
import signal

import pytest

from tests.fakes.disks import FakeDisks
from vm_iopolicy.calibration import fio, signals
from vm_iopolicy.calibration.fio_target import FioTarget
from vm_iopolicy.host.commands import CommandFailed
from vm_iopolicy.util.errors import Refused

REPORT = (
    '{"jobs": [{"read": {"total_ios": 2, "io_bytes": 8192},'
    ' "write": {"total_ios": 0, "io_bytes": 0}}]}'
)


@pytest.fixture
def fake(tmp_path, monkeypatch):
    fake = FakeDisks(tmp_path, monkeypatch)
    fake.write("sys/fs/cgroup/cgroup.procs", "")
    monkeypatch.setenv("PATH", f"{fake.root}/bin:/usr/bin:/bin")
    return fake


def run(fake, script, timeout=600):
    fake.write("bin/fio", f"#!/bin/sh\ncd {fake.root}\n{script}")
    (fake.root / "bin/fio").chmod(0o755)
    with open(fake.root / "scratch", "wb") as file, signals.deferred():
        return fio.run(FioTarget(file.fileno(), 0, (fake.disk("sda"),), ""), [], timeout)


def moved_to_root(fake):
    return int((fake.root / "sys/fs/cgroup/cgroup.procs").read_text())


def test_fio_runs_in_the_root_cgroup_on_the_scratch_space(fake):
    script = f"""
        for word; do case $word in --filename=*) echo $$ >"${{word#*=}}" ;; esac; done
        echo 2 0 16 0 0 0 0 0 0 0 0 >new && mv new sys/class/block/sda/stat
        echo 'note: something'; echo '{REPORT}'
    """
    result = run(fake, script)
    [samples] = result.samples.values()
    assert (result.requests, result.bytes) == (2, 8192)
    assert (samples[0].read_bytes, samples[-1].read_bytes) == (0, 8192)
    assert int((fake.root / "scratch").read_text()) == moved_to_root(fake)


@pytest.mark.parametrize(
    ("script", "message"),
    [("echo 'I/O error' >&2; exit 1", "fio failed: I/O error"), ("echo '{}'", "no report")],
)
def test_a_failure_gives_its_cause(fake, script, message):
    with pytest.raises(CommandFailed, match=message):
        run(fake, script)


def test_a_hung_fio_is_given_up(fake):
    with pytest.raises(CommandFailed, match="did not finish"):
        run(fake, "exec sleep 600", timeout=0)


@pytest.mark.parametrize("number", sorted(signals.STOPPING))
def test_a_signal_ends_fio_and_the_calibration(fake, number):
    before = signal.signal(number, signal.default_int_handler)
    try:
        with signals.deferred(), pytest.raises(signals.Interrupted) as caught:
            signal.raise_signal(number)
            run(fake, "exec sleep 600")
    finally:
        signal.signal(number, before)
    assert caught.value.status == 128 + number
    with pytest.raises(ProcessLookupError):
        os.kill(moved_to_root(fake), 0)


def test_a_missing_fio_names_its_package(fake, monkeypatch):
    monkeypatch.setenv("PATH", str(fake.root))
    with pytest.raises(Refused, match="apt install fio"):
        fio.require()
