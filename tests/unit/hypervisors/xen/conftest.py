import gc
import os
import signal
import subprocess

import pytest

from tests.fakes.xen_host import Site
from vm_iopolicy.hypervisors.xen.dom0 import io_threads
from vm_iopolicy.policy.compile import worker, worker_main


def _forbidden(*arguments, **_):
    pytest.fail(f"this would reach the real host: {arguments}")


@pytest.fixture
def site(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(worker, "call", worker_main.run)
    for call in ("fsync", "fdatasync"):
        monkeypatch.setattr(os, call, lambda descriptor: None)
    monkeypatch.setattr(subprocess, "run", _forbidden)
    # Every test's kernel hands out the same pids.
    monkeypatch.setattr(io_threads, "_known", {}, raising=False)
    alarm = signal.getsignal(signal.SIGALRM)
    site = Site(tmp_path, monkeypatch, capsys)
    yield site
    site.stop_watcher()
    signal.signal(signal.SIGALRM, alarm)
    gc.unfreeze()
