import os
from types import SimpleNamespace

import pytest

from tests.fakes.disks import FakeDisks
from tests.fakes.lvm import MIB, FakeLvm
from vm_iopolicy.calibration import scratch, scratch_placement
from vm_iopolicy.util.errors import Refused


@pytest.fixture
def fake(tmp_path, monkeypatch):
    fake = FakeDisks(tmp_path, monkeypatch)
    for name in ("sda", "sdb"):
        fake.disk(name)
        fake.partition(f"{name}1", name)
        fake.partition(f"{name}2", name)
    fake.usage = SimpleNamespace(f_bavail=20_000, f_frsize=MIB, f_flag=0)
    monkeypatch.setattr(os, "statvfs", lambda _: fake.usage)
    return fake


@pytest.fixture(autouse=True)
def lvm(fake, monkeypatch):
    return FakeLvm(fake, monkeypatch)


def planned(name, size=None):
    return [
        (os.path.basename(job.place.source.path), job.size // MIB, [d.name for d in job.disks])
        for job in scratch_placement.plan(str(name), size)
    ]


def test_every_way_to_name_a_disk_finds_its_volume_group(fake, lvm):
    lvm.physical("sda2", "vg0")
    fake.virtual("dm-0", ["sda2"])
    for name in ("sda", "sda1", fake.node("sda"), fake.node("dm-0"), "vg0", "/dev/vg0"):
        assert planned(name) == [("sda2", 4096, ["sda"])]


def test_each_disk_of_a_group_gets_scratch_space_of_its_own(lvm):
    lvm.physical("sda1", "vg0")
    lvm.physical("sdb1", "vg0", free=1002)
    assert planned("vg0") == [("sda1", 4096, ["sda"]), ("sdb1", 500, ["sdb"])]


def test_the_members_of_an_array_share_one_job(fake, lvm):
    fake.virtual("md0", ["sda1", "sdb1"], {"md/level": "raid1"})
    lvm.physical("md0", "vg0")
    assert planned("vg0") == [("md0", 4096, ["sda", "sdb"])]
    assert planned("sdb") == [("md0", 4096, ["sdb"])]


def test_a_named_path_is_used_before_a_volume_group(fake, lvm):
    lvm.physical("sda2", "vg0")
    image = fake.mount("srv", "ext4", "sda1") / "images/db1.img"
    image.parent.mkdir()
    image.touch()
    assert planned(image) == [("images", 4096, ["sda"])]
    assert planned("sda") == [("sda2", 4096, ["sda"])]


def test_a_full_group_gives_way_to_a_filesystem(fake, lvm):
    lvm.physical("sda2", "vg0", free=0)
    fake.mount("srv", "xfs", "sda1")
    assert planned("vg0") == [("srv", 4096, ["sda"])]


@pytest.mark.parametrize(("free", "size"), [(127, None), (1000, 501 * MIB)])
def test_more_than_half_of_the_free_space_is_refused(lvm, free, size):
    lvm.physical("sda1", "vg0", free=free)
    with pytest.raises(Refused, match=f"has {free} MiB free"):
        planned("vg0", size)


def test_a_disk_with_nothing_known_on_it_is_refused(lvm):
    lvm.physical("sdb1", "vg0")
    lvm.physical("sda1", "")
    with pytest.raises(Refused, match="no scratch space on sda: it holds no volume group"):
        planned("sda")


@pytest.mark.parametrize("name", ["", "sdz", "--all", "/no/such/path"])
def test_an_unknown_name_is_refused(name):
    with pytest.raises(Refused, match="not a device, a volume group or a path"):
        planned(name)


def test_storage_where_weights_cannot_hold_is_refused(fake):
    with pytest.raises(Refused, match=r"weights cannot be enforced.*nfs4"):
        planned(fake.mount("srv", "nfs4", "filer"))


def test_a_read_only_filesystem_is_refused(fake):
    fake.mount("srv", "ext4", "sda1")
    fake.usage.f_flag = os.ST_RDONLY
    with pytest.raises(Refused, match="read-only"):
        planned("sda")


@pytest.mark.parametrize("layer", ["vg0-pool_tdata", "vg0-home-real"])
def test_no_thin_pool_or_snapshot_is_filled(fake, layer):
    fake.virtual("dm-0", ["sda1"], {"dm/name": layer})
    fake.virtual("dm-1", ["dm-0"])
    with pytest.raises(Refused, match="thin, cached, snapshotted"):
        planned(fake.mount("srv", "ext4", "dm-1"))


@pytest.mark.parametrize(
    "attributes", [{"pv_attr": "u--"}, *({"vg_attr": a} for a in ("rz--n-", "wzx-n-", "wz--ns"))]
)
def test_a_group_that_is_closed_to_us_is_refused(lvm, attributes):
    lvm.physical("sda1", "vg0", **attributes)
    with pytest.raises(Refused, match="not open for allocation"):
        planned("vg0")


@pytest.mark.parametrize("given", ["sda", "sda1"])
def test_the_group_inside_a_running_guests_disk_is_refused(fake, lvm, given):
    lvm.physical("sda1", "inner")
    fake.write("proc/77/comm", "qemu-system-x86")
    fake.link("proc/77/fd/9", f"dev/{given}")
    with pytest.raises(Refused, match=r"process 77 \(qemu-system-x86\) has the device open"):
        planned("inner")


def test_the_group_inside_a_xen_guests_disk_is_refused(fake, lvm):
    lvm.physical("sda1", "inner")
    fake.write("sys/bus/xen-backend/devices/vbd-3-51712/physical_device", "f0:0")
    with pytest.raises(Refused, match="Xen's vbd-3-51712"):
        planned("inner")


def test_a_guest_on_a_volume_does_not_close_its_group(fake, lvm):
    lvm.physical("sda1", "vg0")
    fake.virtual("dm-0", ["sda1"])
    fake.link("proc/77/fd/9", "dev/dm-0")
    assert planned("sda") == [("sda1", 4096, ["sda"])]


def test_a_group_that_this_host_does_not_use_has_to_be_named(lvm):
    lvm.physical("sda1", "inner")
    lvm.logical("inner", "root", active=False)
    with pytest.raises(Refused, match="name it to use it"):
        planned("sda")
    assert planned("inner") == [("sda1", 4096, ["sda"])]


def test_a_scratch_file_never_has_a_name(tmp_path):
    folder = tmp_path / "images"
    folder.mkdir()
    with scratch.allocate(
        scratch.ScratchLocation(scratch.ScratchFolder(str(folder), "ext4"), 0, ()), MIB
    ) as space:
        assert os.fstat(space.descriptor).st_size == MIB
        assert not list(folder.iterdir())
