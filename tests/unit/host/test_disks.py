import shutil

import pytest

from tests.fakes.disks import PCI, FakeDisks
from vm_iopolicy.host import commands
from vm_iopolicy.host.block import disks, mounts


@pytest.fixture
def fake(tmp_path, monkeypatch):
    fake = FakeDisks(tmp_path, monkeypatch)
    for name in ("sda", "sdb", "sdc"):
        fake.disk(name, {"serial": name.upper()})
        fake.partition(f"{name}1", name)
    return fake


def beneath(path):
    storage = disks.locate(str(path))
    assert storage.obstacle is None
    return [disk.name for disk in storage.disks]


def test_a_whole_disk_is_its_own_physical_disk(fake):
    sda = disks.Disk("sda", "240:0", "1", None)
    assert disks.locate(fake.node("sda")) == ("block", sda, False, False, (sda,), None)


def test_a_partition_leads_to_the_disk_with_the_queue(fake):
    storage = disks.locate(fake.node("sdb1"))
    assert (storage.device.name, storage.is_partition) == ("sdb", True)
    assert storage.disks == (storage.device,)


def test_a_missing_path_says_so(fake):
    storage = disks.locate(fake.node("sdz"))
    assert (storage.kind, storage.device, storage.disks) == ("missing", None, ())
    assert "No such file" in storage.obstacle


def test_a_node_whose_device_has_gone_is_missing(fake):
    shutil.rmtree((fake.root / "sys/class/block/sda").resolve())
    assert disks.locate(fake.node("sda")).kind == "missing"


def test_a_file_is_followed_through_lvm_crypt_and_a_mirror(fake):
    fake.virtual("md0", ["sda1", "sdb1"], {"md/level": "raid1"})
    fake.virtual("dm-0", ["md0"], {"dm/uuid": "CRYPT-LUKS2-1"})
    fake.virtual("dm-1", ["dm-0"], {"dm/uuid": "LVM-1"})
    image = fake.mount("srv", "ext4", "dm-1") / "guest.img"
    image.touch()
    storage = disks.locate(str(image))
    assert (storage.kind, storage.device.name) == ("file", "dm-1")
    assert beneath(image) == ["sda", "sdb"]


def test_a_disk_reached_twice_is_listed_once(fake):
    fake.partition("sda2", "sda")
    fake.virtual("dm-0", ["sda1", "sda2"])
    assert beneath(fake.node("dm-0")) == ["sda"]


@pytest.mark.parametrize("name", ["guest.img", "gone.img (deleted)"])
def test_a_loop_device_leads_to_the_disk_of_its_file(fake, name):
    folder = fake.mount("srv", "xfs", "sdc1")
    (folder / "guest.img").touch()
    fake.loop("loop0", folder / name)
    assert disks.locate(fake.node("loop0")).is_loop
    assert beneath(fake.node("loop0")) == ["sdc"]


def test_multipath_takes_the_place_of_its_paths(fake):
    fake.virtual("dm-0", ["sda", "sdb"], {"mq/0/cpu_list": "0", "dm/uuid": "mpath-36001"})
    fake.virtual("dm-1", ["dm-0"])
    fake.loop("loop0", fake.node("sdc"))
    assert beneath(fake.node("dm-1")) == ["dm-0"]
    assert [disk.identity for disk in disks.physical()] == ["uuid:mpath-36001", "serial:SDC"]


def test_btrfs_leads_to_all_of_its_members(fake):
    for member in ("sda1", "sdc1"):
        fake.link(f"sys/fs/btrfs/1234/devices/{member}", f"sys/class/block/{member}")
    fake.write("sys/fs/btrfs/features/raid56", "0")
    folder = fake.mount("my images", "btrfs", "sdc1")
    assert beneath(folder) == ["sda", "sdc"]
    fake.write("sys/fs/btrfs/1234/allocation/data/raid5/total_bytes", "1")
    assert "RAID5" in disks.locate(str(folder)).obstacle


@pytest.mark.parametrize(
    ("filesystem", "source"),
    [("nfs4", "filer"), ("zfs", "tank"), ("tmpfs", "tmpfs"), ("fuseblk", "sdb1")],
)
def test_filesystems_that_hide_the_guest_are_named(fake, filesystem, source):
    fake.mount("srv", "ext4", "sda1")
    storage = disks.locate(str(fake.mount("srv/images", filesystem, source)))
    assert (storage.kind, storage.disks) == ("file", ())
    assert f"is on {filesystem}," in storage.obstacle


def test_the_last_mount_on_a_point_counts(fake):
    fake.mount("srv", "ext4", "sda1")
    folder = fake.mount("srv", "xfs", "sdb1")
    fake.mount("sr", "tmpfs", "tmpfs")
    assert mounts.mount_of(f"{folder}/x").filesystem == "xfs"


@pytest.mark.parametrize(
    ("name", "words"),
    [("zd0", "ZFS"), ("nvme0n1", "nvme_core.multipath=N"), ("pmem0", "no request queue")],
)
def test_devices_without_a_usable_queue_are_named(fake, name, words):
    fake.virtual(name)
    fake.virtual("dm-0", [name])
    assert words in disks.locate(fake.node("dm-0")).obstacle


def test_parity_raid_is_an_obstacle_above_known_disks(fake):
    fake.virtual("md0", ["sda1", "sdb1", "sdc1"], {"md/level": "raid6"})
    storage = disks.locate(fake.node("md0"))
    assert "md0 is RAID6" in storage.obstacle
    assert len(storage.disks) == 3


@pytest.mark.parametrize(("level", "blocked"), [("raid5_ls", True), ("raid10", False)])
def test_the_level_of_an_lvm_raid_volume_comes_from_its_table(fake, monkeypatch, level, blocked):
    fake.virtual("dm-0", ["sda1"], {"dm/name": "vg-data_rimage_0"})
    fake.virtual("dm-1", ["dm-0"], {"dm/name": "vg-data"})
    monkeypatch.setattr(commands, "run", lambda *_, **__: f"0 8192 raid {level} 3 128\n")
    assert bool(disks.locate(fake.node("dm-1")).obstacle) == blocked


def test_identity_prefers_the_wwid_and_ignores_the_name(fake):
    first = fake.disk("sdx", {"wwid": "t10.ATA   DISK  7", "serial": "7"})
    second = fake.disk("sdy", {"wwid": "t10.ATA   DISK  7"})
    assert first.identity == second.identity == "wwid:t10.ATA_DISK_7"
    assert first.sequence != second.sequence


def test_a_disk_without_a_serial_is_known_by_slot_and_size(fake):
    first = fake.disk("vda", {"serial": ""}, parent=f"{PCI}/virtio1").identity
    assert fake.disk("vdb", parent=f"{PCI}/virtio4").identity == first
    assert fake.disk("vdc", {"size": 4096}, parent=f"{PCI}/virtio5").identity != first
    assert fake.disk("vdd", parent="pci0000:00/0000:00:06.0/virtio1").identity != first


def test_a_device_with_no_identity_gets_none_that_outlives_the_boot(fake):
    fake.virtual("nbd0", (), {"mq/0/cpu_list": "0"})
    before = disks.describe("nbd0").identity
    fake.write("proc/sys/kernel/random/boot_id", "second-boot")
    assert disks.describe("nbd0").identity != before


@pytest.mark.parametrize(("text", "node"), [("1", 1), ("0", 0), ("-1", None)])
def test_the_numa_node_is_that_of_the_controller(fake, text, node):
    fake.write(f"sys/devices/{PCI}/numa_node", text)
    fake.virtual("dm-0", ["sda1", "sdb1"])
    assert disks.describe("sda").numa_node == disks.describe("dm-0").numa_node == node
