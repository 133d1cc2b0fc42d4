"""What `prepare` admits, `started` does not kill."""

import time
from types import SimpleNamespace

import pytest

from tests.fakes.host import refuse
from vm_iopolicy.policy.overrides import records

STRICT = "strict: true\nio: {weight: 400}\n"
# Nothing can make a block device a loop device.
IMPOSSIBLE = STRICT + "disks: {vda: {backing: loop}}\n"


def start(kvm, between=lambda: None, group=None):
    """The exit statuses of the two phases."""
    domain = kvm.libvirt.lookupByName("db")
    prepared = kvm.hook("db", "prepare")
    between()
    domain.create()
    scope = kvm.host.unit("machine-qemu-db.scope", group)
    qemu = kvm.host.process("qemu", domain.UUIDString(), cgroup=scope)
    kvm.host.write("run/libvirt/qemu/db.pid", qemu)
    return prepared, kvm.hook("db", "started")


def end_overrides(monkeypatch):
    monkeypatch.setattr(records, "time", SimpleNamespace(time=lambda: time.time() + 9000))


def test_a_pause_ends(kvm):
    kvm.define("db", IMPOSSIBLE)
    kvm.run("pause")
    assert start(kvm, lambda: kvm.run("resume")) == (0, 0)
    found = kvm.findings("db")
    assert (found["io.weight"][0], found["disks.vda.backing"][0]) == ("enforced", "unenforceable")


@pytest.mark.parametrize("earlier", ["{}", "io: {weight: 400}", STRICT])
def test_the_files_change(kvm, earlier):
    kvm.define("db", earlier)
    assert start(kvm, lambda: kvm.policy("db", IMPOSSIBLE)) == (0, 0)


def test_an_override_ends(kvm, monkeypatch):
    kvm.define("db", IMPOSSIBLE)
    assert kvm.run("override", "db", "disks.vda.backing=phy", "--for", "1h")[0] == 0
    assert start(kvm, lambda: end_overrides(monkeypatch)) == (0, 0)


def test_an_override_of_the_group_has_ended_and_is_not_removed(kvm, monkeypatch):
    for group in ("acme", "penalty"):
        kvm.file(f"groups.d/{group}.yaml", "io: {weight: 200}")
    kvm.define("db", STRICT + "group: acme")
    assert kvm.run("override", "db", "group=penalty", "--for", "1h")[0] == 0
    end_overrides(monkeypatch)
    assert start(kvm, group="penalty") == (0, 0)


@pytest.mark.parametrize(("is_paused", "status"), [(False, 1), (True, 0)])
def test_a_failed_change_kills_only_a_guest_that_was_admitted_strictly(kvm, is_paused, status):
    def between():
        kvm.run("resume")
        kvm.host.before_write = refuse(lambda name, _: name == "systemctl")

    kvm.define("db", STRICT)
    if is_paused:
        kvm.run("pause")
    assert start(kvm, between) == (0, status)
