import pytest

from tests.unit.hypervisors.libvirt.xml_bench import Bench, at, disk, domain
from vm_iopolicy.host import commands, kernel_files
from vm_iopolicy.hypervisors.libvirt import low_weight_freeze
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition

NATIVE = "cache='none' io='native'"


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


def install_qemu(monkeypatch, version):
    entries = kernel_files.entries
    monkeypatch.setattr(
        kernel_files,
        "entries",
        lambda name: ["qemu-system-x"] if name == "/usr/bin" else entries(name),
    )
    monkeypatch.setattr(commands, "run", lambda *_: f"QEMU emulator version {version} (Debian)")


@pytest.mark.parametrize(
    ("version", "weight", "bus", "aio"),
    [
        ("7.2.19", 19, "virtio", "threads"),
        ("7.2.19", 20, "virtio", "native"),
        ("10.0.3", 1, "virtio", "native"),
        ("10.0.3", 1, "sata", "threads"),
        ("unknown", 1, "virtio", "threads"),
    ],
)
def test_a_very_low_weight_takes_the_thread_pool(bench, monkeypatch, version, weight, bus, aio):
    install_qemu(monkeypatch, version)
    xml, policy = domain(disk("sda", NATIVE, bus=bus)), f"io: {{weight: {weight}}}"
    rendered = bench.render(xml, policy)
    assert at(rendered, "//driver/@io") == [aio]
    assert bench.render(rendered, policy) == rendered


def test_native_aio_that_the_weight_rules_out_is_unenforceable(bench, monkeypatch):
    install_qemu(monkeypatch, "7.2.19")
    xml, policy = domain(disk()), "io: {weight: 1}\ndisks: {vda: {cache: none, aio: native}}"
    assert not at(bench.render(xml, policy), "//driver/@io")
    assert bench.state_of(xml, policy, "disks.vda.aio")[0] == "unenforceable"


@pytest.mark.parametrize(
    ("version", "driver", "exposed"),
    [
        ("7.2.19", "cache='none'", False),
        ("7.2.19", NATIVE + " iothread='1'", True),
        ("10.0.3", NATIVE + " iothread='1'", False),
        ("10.0.3", NATIVE, True),
    ],
)
def test_which_running_guests_are_exposed(monkeypatch, version, driver, exposed):
    install_qemu(monkeypatch, version)
    assert low_weight_freeze.can_freeze(Definition(domain(disk("vda", driver)))) == exposed
