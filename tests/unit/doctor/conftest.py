import os

import pytest

from tests.unit.doctor.hosts import KvmDoctorHost, XenDoctorHost
from vm_iopolicy.hypervisors.xen.dom0 import io_threads
from vm_iopolicy.policy.compile import worker, worker_main


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(worker, "call", worker_main.run)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.delenv("COLUMNS", raising=False)


@pytest.fixture
def kvm(tmp_path, monkeypatch, capsys):
    host = KvmDoctorHost(tmp_path, monkeypatch, capsys)
    yield host
    host.libvirt.close()


@pytest.fixture
def xen(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(io_threads, "_known", {}, raising=False)
    return XenDoctorHost(tmp_path, monkeypatch, capsys)
