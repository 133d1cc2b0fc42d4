"""The datastores beneath paths and URIs, and their counters."""

import os
import time

import pytest

from tests.fakes.disks import FakeDisks
from vm_iopolicy.host import datastore_counters, datastores, hung_storage
from vm_iopolicy.host.block import direct_io, disks, image_sizes, images
from vm_iopolicy.util import datastore_uris

RUN_IN_CHILD = hung_storage._run_in_child


@pytest.fixture
def fake(tmp_path, monkeypatch):
    fake = FakeDisks(tmp_path, monkeypatch)
    fake.write("proc/sys/kernel/osrelease", "6.12.90")
    for name in ("sda", "sdb"):
        fake.disk(name, {"wwid": f"naa.{name}"})
        fake.partition(f"{name}1", name)
    return fake


def only(source):
    (found,) = datastores.locate(str(source)).datastores
    return found


def names(devices):
    return [each.name for each in devices]


def test_an_lv_and_a_file_on_one_disk_have_that_disk_as_their_datastore(fake):
    volume, folder = fake.logical_volume("vg-a", "sda1"), fake.mount("srv", "ext4", "sda1")
    found = only(volume)
    assert found == only(folder) == only(fake.node("sda"))
    assert (found.id, found.name, found.kind) == ("disk:wwid:naa.sda", "sda", "disk")
    assert (names(found.devices), found.obstacle, found.caveat) == (["sda"], None, None)
    assert datastores.locate(volume)[1:] == (disks.locate(volume).device, True)
    assert datastores.locate(str(folder))[1:] == (disks.describe("sda"), False)


def test_an_lv_on_two_disks_has_two_datastores_and_a_missing_path_has_none(fake):
    found = datastores.locate(fake.logical_volume("vg-a", "sda1", "sdb1"))
    assert names(found.datastores) == ["sda", "sdb"]
    assert datastores.locate(f"{fake.root}/missing") == datastores.Location()


def test_everything_on_a_parity_array_competes_for_the_array(fake):
    array = only(fake.raid5())
    assert (array.id, array.kind, names(array.devices)) == ("md:uuid:uuid-of-md0", "md", ["md0"])
    assert names(array.disks) == ["sdx", "sdy", "sdz"]
    assert "RAID5" in array.obstacle
    encrypted = fake.logical_volume("vg-a", fake.luks("secret", "md0"))
    assert only(encrypted).id == array.id
    assert datastores.locate(encrypted).device == disks.locate(encrypted).device


@pytest.mark.parametrize(("bitmap", "in_part"), [("+8", True), ("none", False)])
def test_iocost_shares_a_mirror_with_a_bitmap_only_in_part(fake, bitmap, in_part):
    fake.virtual("md1", ["sda1", "sdb1"], {"md/level": "raid1", "md/bitmap/location": bitmap})
    found = only(fake.logical_volume("vg-a", "md1"))
    assert (found.kind, found.obstacle, bool(found.caveat)) == ("md", None, in_part)


def test_guests_with_arrays_of_their_own_lvs_compete_for_the_disks(fake):
    legs = [fake.mapped(f"vg-{disk}", [disk], f"LVM-{disk}") for disk in ("sda1", "sdb1")]
    fake.virtual("md1", legs, {"md/level": "raid1"})
    assert names(datastores.locate(fake.node("md1")).datastores) == ["sda", "sdb"]


def test_a_luks_device_is_a_datastore_only_if_guests_share_it(fake):
    shared = only(fake.logical_volume("vg-a", fake.luks("secret", "sda1")))
    assert (shared.kind, shared.name, names(shared.disks)) == ("dm-crypt", "secret", ["sda"])
    assert shared.obstacle is None
    assert "one thread" in shared.caveat
    assert only(fake.node(fake.luks("own", "sdb1"))) == only(fake.node("sdb"))


@pytest.mark.parametrize(
    ("release", "is_charged"),
    [("6.1.169", False), ("6.1.170", True), ("6.8.0", False), ("6.12.84", False), ("7.0", True)],
)
def test_older_kernels_do_not_charge_encrypted_writes(fake, release, is_charged):
    fake.write("proc/sys/kernel/osrelease", release)
    assert (only(fake.node(fake.luks("own", "sdb1"))).caveat is None) == is_charged


def test_thin_pools_and_vdo_are_datastores(fake):
    parts = [fake.mapped(f"vg-pool_{part}", ["sda1"], f"LVM-{part}") for part in ("tmeta", "tdata")]
    thin = only(fake.logical_volume("vg-a", fake.mapped("vg-pool-tpool", parts, "LVM-p-tpool")))
    assert (thin.kind, thin.obstacle, bool(thin.caveat)) == ("thin-pool", None, True)
    vdo = only(fake.logical_volume("vg-b", fake.mapped("vg-v-vpool", ["sdb1"], "LVM-v-vpool")))
    assert (vdo.kind, bool(vdo.obstacle)) == ("vdo", True)


def test_the_datasets_and_zvols_of_a_pool_are_one_datastore(fake):
    fake.virtual("zd0")
    fake.write(f"run/udev/data/b{disks.describe('zd0').number}", "S:disk/x\nS:zvol/tank/vms/db1")
    folder = fake.mount("tank/images", "zfs", "tank/images", "rw")
    assert only(folder).id == only(fake.node("zd0")).id == "zpool:tank"
    assert datastores.locate(str(folder)).device is None
    assert datastores.locate(fake.node("zd0")).device.name == "zd0"


def test_a_loop_device_has_the_datastore_of_its_image(fake):
    image = fake.nfs() / "a.img"
    image.touch()
    fake.loop("loop0", image)
    assert only(fake.node("loop0")).id == "nfs://192.0.2.10"
    assert datastores.locate(fake.node("loop0")).device.name == "loop0"


def test_all_mounts_of_an_nfs_server_are_one_datastore_under_any_name(fake):
    first, second = fake.nfs(), fake.nfs("mnt/iso", "filer.example:/iso")
    assert only(first).id == only(second).id == only("nfs://FILER/vms/a").id == "nfs://192.0.2.10"
    assert (only(second).name, datastores.locate(str(first)).device) == ("nfs://filer", None)
    assert only(fake.nfs("mnt/v6", "[2001:db8::1]:/x", "2001:db8::1")).id == "nfs://[2001:db8::1]"


def test_a_link_on_nfs_leads_to_its_target(fake):
    (fake.nfs() / "disk.0").symlink_to(fake.logical_volume("vg-a", "sda1"))
    assert only(fake.root / "mnt/vms/disk.0").name == "sda"


@pytest.mark.parametrize(
    ("filesystem", "source", "options", "expected"),
    [
        ("cifs", "//files/vms", "rw,username=me,addr=192.0.2.7", "cifs://192.0.2.7"),
        ("fuse.glusterfs", "node1:/vms", "rw", "gluster:vms"),
        ("ceph", "192.0.2.1:6789,192.0.2.2:6789:/", "rw,mds_namespace=fast", "cephfs:fast"),
        ("ceph", "admin@1234.fast=/vms", "rw,secret=<hidden>", "cephfs:fast"),
        ("fuse.sshfs", "me@files:/vms", "rw", "ssh://files"),
        ("fuse.davfs", "https://me:hunter2@files", "rw", "davfs:{folder}"),
    ],
)
def test_other_network_filesystems(fake, filesystem, source, options, expected):
    folder = fake.mount("mnt/x", filesystem, source, options)
    assert only(folder).id == expected.format(folder=folder)
    assert only(folder).obstacle


def test_luns_and_qemus_own_client_lead_to_one_iscsi_server(fake):
    lun = only(fake.iscsi_lun("sdc"))
    assert (lun.id, names(lun.disks), lun.obstacle) == ("iscsi://192.0.2.20", ["sdc"], None)
    assert only("iscsi://192.0.2.20:3260/iqn.x/1").id == lun.id
    fake.iscsi_lun("sdd", "192.0.2.21", session=2)
    fake.virtual("dm-9", ["sdc", "sdd"], {"dm/uuid": "mpath-36001", "mq/0/cpu_list": "0"})
    both = only(fake.logical_volume("vg-a", "dm-9"))
    assert (both.id, names(both.devices)) == (lun.id, ["dm-9"])
    assert "iscsi://192.0.2.21" in both.aliases


def test_the_kernels_rbd_and_nbd_clients(fake):
    fake.disk("rbd0")
    fake.write("sys/bus/rbd/devices/0/pool", "vms")
    assert only(fake.node("rbd0")).id == only("rbd:vms/db1").id == "rbd:vms"
    fake.disk("nbd0", {"pid": 70})
    fake.write("proc/70/cmdline", "nbd-client\0san\0-N\0db1\0/dev/nbd0\0")
    fake.disk("nbd1")
    fake.write("etc/nbdtab", "# comment\n\nnbd1 san db2")
    assert only(fake.node("nbd0")).id == only(fake.node("nbd1")).id == "nbd://san"


def test_an_nvme_multipath_head_can_be_capped_but_has_no_iocost(fake):
    fake.virtual("nvme0n1", (), {"wwid": "eui.1"})
    assert (only(fake.node("nvme0n1")).id, only(fake.node("nvme0n1")).disks) == (
        "disk:wwid:eui.1",
        (),
    )
    assert datastores.locate(fake.node("nvme0n1")).device.name == "nvme0n1"
    fake.set("nvme0n1", "device/nvme0/transport", "tcp")
    fake.set("nvme0n1", "device/nvme0/address", "traddr=192.0.2.30,trsvcid=4420")
    assert only(fake.node("nvme0n1")).id == "nvme://192.0.2.30"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nbd://SAN:10809/db@1", "nbd://san"),
        ("nbd:san:10809:exportname=db", "nbd://san"),
        ("nbd+unix:///db?socket=/run/db.sock", "nbd:unix:/run/db.sock"),
        ("nbd://[2001:db8::1]:10809/db", "nbd://[2001:db8::1]"),
        ("iscsi://me%hun?ter/2@san/iqn.x/1", "iscsi://san"),
        ("https://me:hun@ter2@web/a.img?token=hunter2", "https://web"),
        ("rbd:vms/db:id=me:key=hunter2", "rbd:vms"),
        ("gluster+tcp://node1:24007/vms/db.img", "gluster:vms"),
        ('json:{"file": {"driver": "rbd", "pool": "vms"}, "driver": "raw"}', "rbd:vms"),
        ('json:{"file.driver": "nbd", "file.server.host": "san"}', "nbd://san"),
        ("json:{", None),
        ("iscsi://me%hunter2", None),
        ("blkdebug:a:b", None),
    ],
)
def test_an_id_names_only_the_server_or_pool(name, expected):
    assert datastore_uris.id_of(datastore_uris.from_qemu(name)) == expected
    assert expected is None or datastore_uris.id_of(expected) == expected


def test_a_dead_nfs_server_is_not_waited_for(fake, monkeypatch):
    folder = fake.nfs()
    (fake.root / "images").symlink_to("mnt/vms")
    image = f"{fake.root}/images/db.qcow2"

    def unless_on_nfs(call):
        def guarded(path, *rest, **named):
            assert not str(path).startswith((str(folder), image)), "it would wait for ever"
            return call(path, *rest, **named)

        return guarded

    with monkeypatch.context() as patch:
        for name in ("stat", "lstat", "readlink", "open"):
            patch.setattr(os, name, unless_on_nfs(getattr(os, name)))
        patch.setattr(os, "statvfs", lambda path: time.sleep(30))
        patch.setattr(hung_storage, "_run_in_child", RUN_IN_CHILD)
        patch.setattr(hung_storage, "IDLE_TIMEOUT", 0.05)
        patch.setattr(hung_storage, "_give_up", lambda key, pid: end(pid))
        assert only(image).id == "nfs://192.0.2.10"
        assert images.header(image, "qcow2") == images.Header()
        assert direct_io.read_obstacle(image) is None
        with pytest.raises(hung_storage.Hung, match="mnt/vms does not answer"):
            image_sizes.of(image, "raw")


def end(pid):
    os.kill(pid, 9)
    os.waitpid(pid, 0)
    return hung_storage.Hung("it does not answer")


def test_mounts_that_share_counters_are_counted_once(fake):
    server = only(fake.nfs("mnt/my vms")).nfs_servers
    fake.nfs("mnt/again")
    fake.nfs("mnt/iso", "filer:/iso")
    fake.nfs("mnt/other", "other:/vms", "192.0.2.11")
    before = datastore_counters.read((), with_nfs=True)
    fake.complete_on_nfs(10, 3)
    fake.complete_on_nfs(5, 2, "filer:/iso", "WRITE")
    fake.complete_on_nfs(99, 1, "other:/vms")
    after = datastore_counters.read((), with_nfs=True)
    assert datastore_counters.between(before, after, server) == (15, 15 * 4096, 40)


def test_a_devices_time_may_wrap_and_a_device_may_vanish(fake):
    numbers = [disks.describe("sda").number, "240:99"]
    fake.set("sda", "stat", f"1 0 8 {2**32 - 5} 1 0 8 7 0 0 0")
    before = datastore_counters.read(numbers, with_nfs=False)
    fake.set("sda", "stat", "3 0 24 5 2 0 16 9 0 0 0")
    after = datastore_counters.read(numbers, with_nfs=False)
    assert datastore_counters.between(before, after, numbers) == (3, 24 * 512, 12)
    assert datastore_counters.between(before, after, numbers[1:]) is None
    assert datastore_counters.between(after, before, numbers) is None
