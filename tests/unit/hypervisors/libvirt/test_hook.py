"""The hook's phases, in this process and on an imitated host."""

import errno
import io
import os
import sys

import pytest

from tests.fakes.host import FakeHost, refuse
from vm_iopolicy.__main__ import main
from vm_iopolicy.engine import ledger
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import cost_models, disk_knobs
from vm_iopolicy.hypervisors.libvirt import NAMESPACE
from vm_iopolicy.policy import store
from vm_iopolicy.policy.compile import worker, worker_main
from vm_iopolicy.state import domain_files, inhibit
from vm_iopolicy.util.paths import Paths

UUID = "5b1f0c1e-8a57-4c39-9d0e-3f6a2c7b9e41"
PAGES = "<memoryBacking><hugepages><page size='2048' unit='KiB'/></hugepages></memoryBacking>"
DOMAIN = """<domain type='kvm'>
  <name>db</name>
  <uuid>{uuid}</uuid>
  <memory unit='MiB'>16</memory>{extra}
  <devices>
    <disk type='block' device='disk'>
      <driver name='qemu' type='raw'/>
      <source dev='{disk}'/>
      <target dev='vda' bus='virtio'/>
    </disk>
  </devices>
</domain>
"""
WEIGHT = "io: {weight: 400}\n"
LIMIT = "disks: {vda: {limit: {iops: 500}}}\n"
PHASES = ("migrate", "restore", "prepare", "started", "release")
SILENCE = (0, "", "")


class Site:
    def __init__(self, root, monkeypatch, capsys):
        self.host = FakeHost(root / "root", monkeypatch)
        self.sda = self.host.drive("sda")
        self.paths = Paths(str(root / "etc"), str(root / "state"))
        self.folder = root / "etc/domains.d"
        self.folder.mkdir(parents=True)
        self.define()
        self._monkeypatch, self._capsys = monkeypatch, capsys
        cost_models.save(self.paths, self.sda, dict.fromkeys(cost_models.KEYS, 5000))

    def define(self, extra=""):
        self.xml = DOMAIN.format(uuid=UUID, extra=extra, disk=self.host.node("sda"))

    def policy(self, text):
        (self.folder / "db.yaml").write_text(text)

    def call(self, phase, name="db"):
        folders = ["--config-dir", self.paths.config, "--state-dir", self.paths.state]
        argv = ["vm-iopolicy", *folders, "hook", "qemu", name, phase, "begin", "-"]
        self._monkeypatch.setattr(sys, "argv", argv)
        self._monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(self.xml.encode())))
        return main(), *self._capsys.readouterr()

    def launch(self):
        self.process = self.host.spawn("db", UUID)

    def weight(self):
        return kernel_files.read(f"/sys/fs/cgroup{self.host.scope(self.process.pid)}/io.weight")

    def incidents(self):
        return [(each["phase"], each["refused"]) for each in domain_files.incidents(self.paths)]


@pytest.fixture
def site(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(worker, "call", worker_main.run)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return Site(tmp_path, monkeypatch, capsys)


def test_a_guests_life(site):
    site.policy("strict: true\nhugepages: 2M\n" + WEIGHT)
    site.define(PAGES)
    before = site.host.snapshot()
    assert site.call("prepare") == SILENCE
    assert (site.host.sizes(), disk_knobs.iocost_is_on(site.sda)) == ([8], True)
    site.launch()
    site.host.take(site.process, 8)
    assert site.call("started") == SILENCE
    assert site.weight() == "default 400"
    site.host.end(site.process)
    (site.folder / "db.yaml").unlink()
    assert site.call("release") == site.call("release") == SILENCE
    assert site.host.snapshot() == before
    assert not ledger.Ledger(site.paths).claims


@pytest.mark.parametrize("phase", ["migrate", "restore"])
def test_an_arriving_guest_gets_this_hosts_policy_and_nothing_is_acquired(site, phase):
    site.policy("hugepages: 2M\n" + WEIGHT + LIMIT)
    before = site.host.snapshot()
    status, site.xml, _ = site.call(phase)
    assert status == 0
    assert "<total_iops_sec>500</total_iops_sec>" in site.xml
    assert site.call(phase) == SILENCE
    assert site.host.snapshot() == before


def test_a_guest_that_arrives_where_it_has_no_policy_gets_its_originals_back(site):
    site.policy(LIMIT)
    plain, site.xml = site.xml, site.call("migrate")[1]
    assert NAMESPACE in site.xml
    (site.folder / "db.yaml").unlink()
    assert site.call("migrate") == (0, plain, "")


def test_no_policy_means_no_output_and_no_state(site):
    site.policy(WEIGHT)
    store.load(site.paths)
    site.define(PAGES)
    before = list(os.walk(site.paths.state)), site.host.snapshot()
    assert {site.call(phase, "stranger") for phase in PHASES} == {SILENCE}
    assert (list(os.walk(site.paths.state)), site.host.snapshot()) == before
    assert not site.host.journal


@pytest.mark.parametrize("phase", ["start", "stopped", "reconnect", "attach", "teleport", ""])
def test_other_phases_do_nothing_even_for_a_blocked_domain(site, phase):
    site.policy("nonsense: [")
    assert site.call(phase) == SILENCE


def test_a_file_that_was_never_valid_blocks_its_own_domain_and_kills_none(site):
    site.policy("io: {wieght: 400}\n")
    for phase in ("migrate", "restore", "prepare"):
        status, out, errors = site.call(phase)
        assert (status, out) == (1, "")
        assert "db.yaml:1:6" in errors
    assert site.incidents() == [("prepare", True)]
    assert site.call("prepare", "web") == SILENCE
    site.launch()
    assert site.call("started")[0] == 0


def test_a_pending_setting_is_logged_and_under_strict_refused(site):
    site.policy(LIMIT)
    assert site.call("prepare") == SILENCE
    assert [event for event, _ in site.host.journal] == ["pending"]
    site.policy("strict: true\n" + LIMIT + WEIGHT)
    status, _, errors = site.call("prepare")
    assert status == 1
    assert "db: the policy is strict, and disks.vda.limit is pending" in errors
    assert not disk_knobs.iocost_is_on(site.sda)


def test_strict_refuses_what_cannot_be_enforced(site):
    site.policy("strict: true\ndisks: {vda: {backing: tap}}\n")
    status, _, errors = site.call("prepare")
    assert status == 1
    assert "disks.vda.backing is unenforceable (it is a block device" in errors


def test_an_offline_cpu_is_refused_before_any_change(site):
    site.policy("iothreads: {cpus: 9}\n" + WEIGHT)
    site.host.before_write = lambda name, _: pytest.fail(f"wrote {name}")
    status, _, errors = site.call("prepare")
    assert status == 1
    assert "names CPU 9, and this host has only 0-3 online" in errors


@pytest.mark.parametrize(
    ("keys", "status"), [("", 1), ("on_failure: start", 0), ("on_failure: start\nstrict: true", 1)]
)
def test_a_failure_before_the_start_is_rolled_back(site, keys, status):
    site.policy(WEIGHT + keys)
    before = site.host.snapshot()
    site.host.before_write = refuse(lambda name, _: name.endswith("qos"))
    found, _, errors = site.call("prepare")
    assert found == status
    assert "cannot set the iocost controller of sda" in errors
    assert site.host.snapshot() == before
    assert site.incidents() == [("prepare", bool(status))]


@pytest.mark.parametrize(("keys", "status"), [("", 0), ("strict: true", 1)])
def test_a_failure_once_the_guest_runs_kills_it_only_under_strict(site, keys, status):
    site.policy("io: {weight: 400, priority: 1}\n" + keys)
    site.call("prepare")
    site.launch()
    site.host.before_write = refuse(lambda name, _: name == "ioprio")
    assert site.call("started")[0] == status
    assert site.weight() == "default 100"
    assert site.incidents() == [("started", bool(status))]
    site.host.before_write = refuse(lambda *_: False)
    assert site.call("started") == SILENCE
    assert site.incidents() == []


def test_an_old_incident_that_cannot_be_cleared_kills_no_guest(site, monkeypatch):
    def read_only(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    site.policy("strict: true\n" + WEIGHT)
    monkeypatch.setattr(domain_files, "clear_incident", read_only)
    site.launch()
    assert site.call("started") == SILENCE


def test_a_stale_pid_file_does_not_lead_to_another_process(site):
    site.policy(WEIGHT)
    site.process = site.host.spawn("db", "another-uuid")
    assert "cannot find QEMU's process" in site.call("started")[2]
    assert site.weight() == "default 100"


def test_a_guest_that_starts_without_its_policy_still_gets_its_hugepages(site):
    site.policy("on_failure: start\nhugepages: 2M\n" + WEIGHT)
    site.define(PAGES)
    site.host.before_write = refuse(lambda name, _: name.endswith("qos"))
    assert site.call("prepare")[0] == 0
    assert site.host.sizes() == [8]


@pytest.mark.parametrize("on_failure", ["refuse", "start"])
def test_too_few_hugepages_refuse_the_start(site, on_failure):
    site.policy(f"on_failure: {on_failure}\nhugepages: 2M\n")
    site.define(PAGES)
    site.host.numa[0].most = 5
    status, _, errors = site.call("prepare")
    assert status == 1
    assert errors.count("too few 2M hugepages on node 0: 8 needed, 5 available") == 1
    assert site.host.sizes() == [0]


def test_hugepages_that_the_policy_does_not_name_are_not_ours(site):
    site.policy(WEIGHT)
    site.define(PAGES)
    assert site.call("prepare") == SILENCE
    assert site.host.sizes() == [0]


def test_a_reverted_domain_starts_without_its_policy(site):
    site.policy("strict: true\n" + WEIGHT + LIMIT)
    domain_files.set_reverted(site.paths, UUID, True)
    site.launch()
    before = site.host.snapshot()
    assert {site.call(phase) for phase in PHASES[:-1]} == {SILENCE}
    assert site.host.snapshot() == before


def test_a_crash_of_ours_blocks_no_domain_whose_policy_is_unknown(site, monkeypatch):
    monkeypatch.setattr(store, "load", lambda _: 1 / 0)
    assert site.call("prepare") == (0, "", "vm-iopolicy: ZeroDivisionError: division by zero\n")


def test_a_damaged_ledger_blocks_only_a_domain_that_needs_it(site):
    with open(site.paths.in_state("host.json"), "w") as file:
        file.write("{")
    site.policy(LIMIT)
    assert site.call("prepare")[0] == 0
    site.policy(LIMIT + WEIGHT)
    status, _, errors = site.call("prepare")
    assert status == 1
    assert "host.json is damaged" in errors


@pytest.mark.parametrize("phase", ["migrate", "restore", "prepare"])
def test_an_inhibited_guest_is_refused_though_it_has_no_policy(site, phase):
    inhibit.add(site.paths, "db", "it is being moved")
    assert site.call(phase) == (1, "", "vm-iopolicy: db cannot start here: it is being moved\n")
    assert site.call(phase, "web") == SILENCE
    inhibit.remove(site.paths, "db")
    assert site.call(phase) == SILENCE


def test_an_inhibit_does_not_touch_a_guest_that_is_already_there(site):
    site.policy(WEIGHT)
    before = site.host.snapshot()
    site.call("prepare")
    site.launch()
    inhibit.add(site.paths, "db", "it is being moved")
    assert (site.call("started"), site.weight()) == (SILENCE, "default 400")
    site.host.end(site.process)
    assert (site.call("release"), site.host.snapshot()) == (SILENCE, before)
