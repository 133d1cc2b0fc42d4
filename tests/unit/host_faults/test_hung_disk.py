"""A hung disk affects only its own guests."""

import os

import pytest

from vm_iopolicy.engine import ledger
from vm_iopolicy.host import hung_storage, kernel_files
from vm_iopolicy.host.block import disk_knobs


class Hang:
    """A child's access to sda hangs. Any other access to it fails the test."""

    def __init__(self, machine, monkeypatch):
        self.machine, self.child, self.action = machine, None, None
        self.begins_at = None  # A word in the name of a file, at whose write the disk hangs.
        self.is_on = False
        number, read, write = machine.sda.number, kernel_files.read, kernel_files.write

        def is_of_sda(name, text=""):
            is_own = f"/{number}/" in name or "/sda/" in name
            waits = "/queue/" in name or name.endswith(("serial", "wwid"))
            return (is_own and waits) or text.startswith(f"{number} ")

        def guarded_read(name):
            self._stop_at(is_of_sda(name))
            return read(name)

        def guarded_write(name, text):
            self.is_on |= bool(self.begins_at and self.begins_at in name)
            self._stop_at(is_of_sda(name, text))
            write(name, text)

        def run(device, action):
            try:
                action()
            except Blocked:
                self.child, self.action = machine.host.process("vm-iopolicy"), action
                raise hung_storage._give_up(device, self.child) from None

        monkeypatch.setattr(kernel_files, "read", guarded_read)
        monkeypatch.setattr(kernel_files, "write", guarded_write)
        monkeypatch.setattr(hung_storage, "_run_in_child", run)
        monkeypatch.setattr(hung_storage, "TRUSTED", 0)
        monkeypatch.setattr(hung_storage, "_answered", {})

    def end(self):
        self.is_on, self.begins_at = False, None
        self.action()
        self.machine.host.exit(self.child)
        hung_storage._left_behind.clear()

    def _stop_at(self, touches_sda):
        if self.is_on and touches_sda:
            raise Blocked


class Blocked(BaseException):
    """Where the process would wait for ever."""


@pytest.fixture
def hang(machine, monkeypatch):
    return Hang(machine, monkeypatch)


def scheduler(machine):
    return disk_knobs.Scheduler.of(machine.sda).read()


@pytest.mark.parametrize("controller", ["auto", "bfq", "off"])
def test_a_guest_on_another_disk_starts_and_changes(machine, hang, controller):
    sda = machine.host.node("sda")
    machine.file("host.yaml", f'disks: {{{sda}: {{controller: "{controller}"}}}}')
    machine.file("groups.d/acme.yaml", "io: {weight: 200}")
    assert machine.start("db")
    hang.is_on = True
    machine.policy("db", "io: {weight: 200}" if controller == "bfq" else "io: {class: idle}")
    assert "db: sda does not answer" in machine.run("apply", "db")[2]

    machine.policy("web", "io: {weight: 400}")
    assert machine.start("web", on="sdb") and machine.weight("web") == 400
    machine.policy("web", "io: {weight: 300}\ngroup: acme")
    machine.apply("web")
    assert machine.weight("web") == 300
    status, said = machine.check()
    assert status and "/dev/sda: does not answer" in said


def test_a_group_keeps_the_weight_that_it_has_on_the_hung_disk(kvm, monkeypatch):
    kvm.disks(sda="{controller: bfq}")
    kvm.file("groups.d/acme.yaml", "io: {weight: 200}")
    kvm.boot("db", "", "acme")
    Hang(kvm, monkeypatch).is_on = True
    kvm.boot("web", "strict: true", "acme", on=("sdb",))
    assert kvm.findings("web")["group.weight"][0] == "enforced"


@pytest.mark.parametrize(
    ("policy", "file"),
    [("io: {class: idle}", "scheduler"), ("io: {weight: 400}", "io.cost.qos")],
)
def test_a_write_that_lands_after_its_failure_is_put_back(machine, hang, policy, file):
    assert machine.start("db")
    hang.begins_at = file
    machine.policy("db", policy)
    status, _, errors = machine.run("apply")
    assert status == 5 and "sda does not answer" in errors
    os.unlink(machine.etc / "domains.d/db.yaml")
    machine.run("apply")

    hang.end()
    assert scheduler(machine) == disk_knobs.DEADLINE or disk_knobs.iocost_is_on(machine.sda)
    machine.apply()
    assert (scheduler(machine), disk_knobs.iocost_is_on(machine.sda)) == ("none", False)
    assert not ledger.Ledger(machine.paths).knobs()


def test_a_guest_stops_and_its_values_go_back_when_the_disk_answers(machine, hang):
    machine.policy("db", "io: {class: idle}")
    assert machine.start("db") and scheduler(machine) == disk_knobs.DEADLINE
    hang.is_on = True
    machine.stop("db")
    assert machine.report("status")["leftovers"] == ["the scheduler of sda"]
    hang.end()
    machine.apply()
    assert scheduler(machine) == "none"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("vm_iopolicy.cli.change_runner.BUSY_TIMEOUT", 0)
