"""A ZFS pool holds both files and volumes, and the kernel has counters only for the volumes."""

from pytest import approx

from tests.fakes import kvm_host
from tests.unit.engine.test_steering import block, boot
from tests.unit.service.steered_host import SteeredHost
from vm_iopolicy.host.block import disks
from vm_iopolicy.service.steering import qemu_throttles

kvm = kvm_host.kvm


def test_guests_on_files_get_their_shares_beside_an_idle_volume(kvm, monkeypatch):
    monkeypatch.setattr(qemu_throttles, "INTERVAL", 0.002)
    host = SteeredHost(kvm, monkeypatch)
    host.folder = kvm.host.mount("tank", "zfs", "tank", "rw,noxattr,noacl,casesensitive")
    kvm.host.virtual("zd0", (), {"stat": "0 0 0 0 0 0 0 0 0 0 0"})
    kvm.host.write(f"run/udev/data/b{disks.describe('zd0').number}", "S:zvol/tank/idle")
    boot(kvm, "idle", "io: {weight: 100}", block(kvm.host.node("zd0")))
    host.boot("high", "io: {weight: 400}")
    host.boot("low", "io: {weight: 100}")
    host.run(26)
    assert host.run(4)["low"] == approx(200, abs=30)
