"""What the preflight finds out about thin pools, and about the other guests of both hosts."""

import pytest

from vm_iopolicy.hypervisors.migration_driver import OFF, Manifest
from vm_iopolicy.migration import PLAIN, preflight_destination
from vm_iopolicy.migration.refusal_reasons import Reasons
from vm_iopolicy.storage import block_io, lvm, volumes


def guest(name="db", state=OFF, drives=(), **details):
    return Manifest("qemu", name, None, state, 1, list(drives), [], details)


@pytest.mark.parametrize(("attributes", "is_refused"), [("twi-aotz", False), ("twi-aot-", True)])
def test_a_thin_pool_must_zero_new_blocks(monkeypatch, attributes, is_refused):
    pool = lvm.Volume("vg0", "pool", "1", 8, [], attributes, "", "")
    group = lvm.VolumeGroup("vg0", 8, 1, ["/dev/sda"])
    monkeypatch.setattr(lvm.Lvm, "volumes", lambda _: [pool])
    monkeypatch.setattr(lvm.Lvm, "groups", lambda _: {"vg0": group})
    monkeypatch.setattr(volumes, "free_in_pool", lambda _: 8)
    monkeypatch.setattr(block_io, "sector_size", lambda _: 512)
    wanted = {"size": 4, "sector": 512, "pool": "pool", "allocated": 1}
    request, reasons = {"media": [], "mode": PLAIN, "volumes": {"vg0/db": wanted}}, Reasons()
    preflight_destination._examine_volumes(guest(), request, reasons, {"needs": {}, "free": {}})
    remedies = [reason.partition("; ")[2] for reason in reasons]
    assert remedies == ["run: lvchange --zero y vg0/pool"] * is_refused
