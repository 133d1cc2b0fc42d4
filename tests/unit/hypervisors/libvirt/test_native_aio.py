"""The host's limit on native AIO, and a QEMU that has fallen back to threads."""

import pytest

from tests.fakes import kvm_host
from tests.fakes.host import refuse
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import aio

kvm = kvm_host.kvm
NATIVE = "disks: {vda: {aio: native}}"


def set_aio(kvm, limit, in_use):
    kvm.host.write(aio.LIMIT_FILE[1:], limit)
    kvm.host.write(aio.IN_USE_FILE[1:], in_use)


def limit():
    return int(kernel_files.read(aio.LIMIT_FILE))


@pytest.mark.parametrize(
    ("before", "in_use", "after"),
    [(65536, 0, 1 << 20), (1 << 20, 600_000, 2 << 20), (5_000_000, 600_000, 5_000_000)],
)
def test_a_start_raises_the_limit_and_nothing_lowers_it(kvm, before, in_use, after):
    set_aio(kvm, before, in_use)
    kvm.define("db", NATIVE)
    kvm.apply()
    assert limit() == before
    assert kvm.hook("db", "prepare") == 0
    assert limit() == after
    kvm.hook("db", "release")
    kvm.run("revert")
    assert limit() == after


def test_a_guest_without_native_aio_leaves_the_limit_alone(kvm):
    set_aio(kvm, 65536, 65536)
    kvm.boot("db", "io: {weight: 400}")
    assert limit() == 65536


def test_a_limit_that_cannot_be_raised_stops_no_start(kvm):
    set_aio(kvm, 65536, 0)
    kvm.host.before_write = refuse(lambda name, _: name == aio.LIMIT_FILE)
    kvm.boot("db", NATIVE, aio="native")
    assert any("raise fs.aio-max-nr" in message for _, message in kvm.host.journal)


def test_a_plan_tells_of_the_limit(kvm):
    set_aio(kvm, 65536, 0)
    kvm.define("db", NATIVE)
    assert any("fs.aio-max-nr" in each for each in kvm.report("plan")["host_effects"])
    assert limit() == 65536


STARTED = "2026-01-01 00:00:00.000+0000: starting up libvirt version: 11.3.0\n"
FELL_BACK = "qemu: Unable to use Linux AIO, falling back to thread pool: no room\n"


@pytest.mark.parametrize(
    ("older", "newer", "state"),
    [
        ("", STARTED + FELL_BACK, "unenforceable"),
        (STARTED + FELL_BACK, "something else", "unenforceable"),
        ("", STARTED + FELL_BACK + STARTED, "enforced"),
    ],
    ids=["this run", "a rotated log", "an earlier run"],
)
def test_a_fallback_to_threads_is_reported(kvm, older, newer, state):
    kvm.boot("db", NATIVE, aio="native")
    kvm.host.write("var/log/libvirt/qemu/db.log.0", older)
    kvm.host.write("var/log/libvirt/qemu/db.log", newer)
    assert kvm.findings("db")["disks.vda.aio"][0] == state
