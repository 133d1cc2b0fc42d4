"""A ZFS pool holds both files and volumes, and the kernel has counters only for the volumes."""

from pytest import approx

from tests.fakes import kvm_host
from tests.unit.engine.test_steering import block, boot
from tests.unit.service.steered_host import SteeredHost
from vm_iopolicy.host.block import disks
from vm_iopolicy.service.steering import qemu_throttles

kvm = kvm_host.kvm
# These two are from OpenZFS 2.3 on Debian 13.
UDEV_RECORD = "S:disk/by-diskseq/14\nS:zvol/tank/guest2\nI:118334717\nG:systemd\nQ:systemd\nV:1"
STAT = "2271 0 22977 1022008 2296 0 148928 3056 10 136000 1025064 0 0 0 0 0 0"


def test_guests_on_files_get_their_shares_beside_an_idle_volume(kvm, monkeypatch):
    monkeypatch.setattr(qemu_throttles, "INTERVAL", 0.002)
    host = SteeredHost(kvm, monkeypatch)
    host.folder = kvm.host.mount("tank", "zfs", "tank", "rw,xattr,noacl,casesensitive")
    kvm.host.virtual("zd0", (), {"stat": STAT})
    kvm.host.write(f"run/udev/data/b{disks.describe('zd0').number}", UDEV_RECORD)
    boot(kvm, "idle", "io: {weight: 100}", block(kvm.host.node("zd0")))
    host.boot("high", "io: {weight: 400}")
    host.boot("low", "io: {weight: 100}")
    host.run(26)
    assert host.run(4)["low"] == approx(200, abs=30)
