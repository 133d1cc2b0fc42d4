import os

import pytest

from tests.unit.doctor.hosts import KvmClinic, XenClinic
from vm_iopolicy.hypervisors.xen.dom0 import io_threads
from vm_iopolicy.policy.compile import worker, worker_main


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(worker, "call", worker_main.run)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.delenv("COLUMNS", raising=False)


@pytest.fixture
def kvm(tmp_path, monkeypatch, capsys):
    clinic = KvmClinic(tmp_path, monkeypatch, capsys)
    yield clinic
    clinic.libvirt.close()


@pytest.fixture
def xen(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(io_threads, "_known", {}, raising=False)
    return XenClinic(tmp_path, monkeypatch, capsys)
