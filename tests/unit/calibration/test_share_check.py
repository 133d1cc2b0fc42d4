"""The check of shares that ends a calibration, up to the point where it needs real jobs."""

import os
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from tests.unit.governor.governed_host import MODEL, QOS, GovernedHost
from vm_iopolicy.calibration import share_check
from vm_iopolicy.engine import ledger
from vm_iopolicy.host import kernel_files, processes
from vm_iopolicy.host.block import cost_models
from vm_iopolicy.host.commands import CommandFailed
from vm_iopolicy.util.errors import Refused


@pytest.fixture
def host(tmp_path, monkeypatch):
    host = GovernedHost(tmp_path, monkeypatch)
    os.makedirs(host.paths.config)
    cost_models.save(host.paths, host.sda, MODEL)
    monkeypatch.setattr(share_check, "Paths", lambda: host.paths)
    monkeypatch.setattr(processes, "find", lambda pid: None)
    space = SimpleNamespace(size=1 << 40)
    monkeypatch.setattr(share_check.fio_target, "whole_disk", lambda disk: nullcontext(space))
    monkeypatch.setattr(share_check.measure, "requests_per_second", lambda *_: 1000)
    return host


def run(host):
    return share_check.run(host.sda, MODEL, 10, host.paths)


def assert_nothing_is_left(host):
    assert not ledger.Ledger(host.paths).claims
    assert "enable=1" not in kernel_files.read(QOS)


def test_the_jobs_compete_under_iocost_and_give_the_figures(host, monkeypatch):
    def compete(space, each_job, seconds):
        assert "enable=1" in kernel_files.read(QOS)
        assert all("--rw=randread" in options for options in each_job)
        return [950, 500, 300, 200]

    monkeypatch.setattr(share_check, "_compete", compete)
    outcome = run(host)
    assert outcome.shares == [50, 30, 20]
    assert (outcome.error, outcome.cost) == pytest.approx((400 / 7 - 50, 5))
    assert_nothing_is_left(host)


def test_a_trial_that_fails_leaves_the_disk_as_it_was(host, monkeypatch):
    def compete(*_):
        raise CommandFailed("the jobs did not start")

    monkeypatch.setattr(share_check, "_compete", compete)
    with pytest.raises(CommandFailed):
        run(host)
    assert_nothing_is_left(host)


def test_a_disk_that_host_yaml_leaves_alone_is_not_tried(host, monkeypatch):
    monkeypatch.setattr(os, "stat", host._stat)
    with open(f"{host.paths.config}/host.yaml", "w") as file:
        file.write(f"disks: {{{host.node('sda')}: {{controller: off}}}}")
    with pytest.raises(Refused, match="controller"):
        run(host)
    assert_nothing_is_left(host)
