import gc
import os
import signal
import subprocess

import pytest

from tests.unit.dom0.bench import Site
from vm_iopolicy.hypervisors.xen import threads
from vm_iopolicy.policy import intake, worker


def _forbidden(*arguments, **_):
    pytest.fail(f"this would reach the real host: {arguments}")


@pytest.fixture
def site(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(worker, "call", lambda _, *arguments: intake.take(*arguments))
    for call in ("fsync", "fdatasync"):
        monkeypatch.setattr(os, call, lambda descriptor: None)
    monkeypatch.setattr(subprocess, "run", _forbidden)
    # Every test's kernel hands out the same pids.
    monkeypatch.setattr(threads, "_known", {}, raising=False)
    alarm = signal.getsignal(signal.SIGALRM)
    site = Site(tmp_path, monkeypatch, capsys)
    yield site
    site.stop_adopter()
    signal.signal(signal.SIGALRM, alarm)
    gc.unfreeze()
