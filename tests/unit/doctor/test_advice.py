import pytest

from tests.unit.doctor.hosts import MIB, disk
from vm_iopolicy.host.block import direct_io

SCSI = "<controller type='scsi' model='{}'>{}</controller>"
THREAD = "<driver iothread='1'/>"
DIRECT = "cache='none'"


def test_images(kvm):
    kvm.guest("raw", disk(kvm.image("raw")))
    kvm.guest("cow", disk(kvm.image("cow"), form="qcow2"))
    kvm.guest("cow-lv", disk(kvm.volume_on("cow"), form="qcow2"))
    kvm.guest("base", disk(kvm.image("base"), more="<readonly/>"))
    remote = kvm.host.mount("srv/nfs", "nfs4", "filer") / "remote"
    remote.touch()
    kvm.guest("remote", disk(remote, form="qcow2"))
    kvm.guest("typo", disk("/dev/vg0/typo"))
    seen = kvm.doctor()
    assert seen.status == 0
    assert seen.cases == {
        "disk-missing": ["typo: vda (/dev/vg0/typo)"],
        "qcow2": ["cow: vda (qcow2)", "cow-lv: vda (qcow2)"],
        "image-file": ["raw: vda"],
    }


@pytest.mark.parametrize(
    ("cache", "more", "found"),
    [
        ("cache='unsafe'", "", {"cache-unsafe", "read-ahead"}),
        ("cache='unsafe'", "<readonly/>", {"read-ahead"}),
        ("cache='writeback'", "", {"cache-writeback", "read-ahead"}),
        ("", "", {"cache-writeback", "read-ahead"}),
        ("", "<shareable/>", set()),
        ("cache='writethrough'", "", {"read-ahead"}),
        ("cache='directsync'", "", set()),
    ],
)
def test_cache_modes(kvm, cache, more, found):
    kvm.guest("db", disk(kvm.volume_on("db"), driver=f"{cache} iothread='1'", more=more))
    assert set(kvm.doctor().cases) == found


@pytest.mark.parametrize(
    ("release", "cache", "found"),
    [
        ("6.1.0-37-amd64", "writeback", {}),
        ("6.1.0-37-amd64", "none", {"btrfs-direct": ["win: vda"]}),
        ("6.1.0-37-amd64", "unsafe", {"cache-unsafe": ["win: vda (btrfs)"]}),
        ("6.12.77+deb13-amd64", "writeback", {"cache-writeback": ["win: vda"]}),
        ("6.12.77+deb13-amd64", "none", {}),
    ],
)
def test_direct_io_is_not_advised_where_btrfs_would_store_wrong_checksums(
    kvm, monkeypatch, release, cache, found
):
    monkeypatch.setattr(direct_io, "_flags", lambda path: 0)
    kvm.host.write("proc/sys/kernel/osrelease", release)
    image = kvm.host.mount("srv/btrfs", "btrfs", "sdz") / "win"
    image.touch()
    kvm.guest("win", disk(image, driver=f"cache='{cache}' iothread='1'"))
    assert kvm.doctor().cases == found
    assert ("on btrfs `cache: writeback`" in " ".join(kvm.run("doctor")[1].split())) == (
        cache == "unsafe"
    )


def test_a_read_ahead_that_the_policy_chooses_is_not_questioned(kvm):
    kvm.guest("db", disk(kvm.volume_on("db"), driver="cache='writethrough' iothread='1'"))
    assert kvm.doctor().cases == {"read-ahead": ["db: vda (128 KiB)"]}
    kvm.policy("db", "disks: {vda: {read_ahead: 128K}}")
    assert kvm.doctor().cases == {}


@pytest.mark.parametrize(
    ("name", "bus", "controller", "found"),
    [
        ("hda", "ide", "", {"emulated-disk": ["db: hda (IDE)"]}),
        ("sda", "sata", "", {"emulated-disk": ["db: sda (SATA)"]}),
        (
            "sda",
            "scsi",
            SCSI.format("lsilogic", ""),
            {"emulated-disk": ["db: sda (lsilogic SCSI)"]},
        ),
        ("sda", "scsi", SCSI.format("virtio-scsi", THREAD), {"virtio-scsi": ["db: sda"]}),
        (
            *("sda", "scsi", SCSI.format("virtio-scsi", "")),
            {"virtio-scsi": ["db: sda"], "no-iothread": ["db: sda"]},
        ),
        ("vda", "virtio", "", {"no-iothread": ["db: vda"]}),
    ],
)
def test_buses(kvm, name, bus, controller, found):
    kvm.guest("db", controller + disk(kvm.volume_on("db"), name, bus, DIRECT))
    assert kvm.doctor().cases == found


def test_virtio_scsi_suits_many_disks_and_luns(kvm):
    controller = SCSI.format("virtio-scsi", THREAD)
    at = "<address type='drive' controller='0' unit='{}'/>"
    many = [
        disk(kvm.volume_on(letter), f"sd{letter}", "scsi", DIRECT, more=at.format(n))
        for n, letter in enumerate("abcdefghi")
    ]
    kvm.guest("many", controller + "".join(many), vcpus=4)
    kvm.guest("lun", controller + many[0].replace("<disk ", "<disk device='lun' "))
    assert kvm.doctor().cases == {}


def test_vhost_user(kvm):
    source = "<source type='unix' path='/run/spdk.sock'/>"
    shared = "<memoryBacking><access mode='shared'/></memoryBacking>"
    kvm.guest("db", f"<disk type='vhostuser'>{source}<target dev='vda'/></disk>", more=shared)
    assert kvm.doctor().cases == {"vhost-user": ["db: vda"]}


def test_vcpus(kvm):
    two = disk(kvm.volume_on("root")) + disk(kvm.volume_on("data"), "vdb")
    kvm.guest("two", two)
    kvm.guest("enough", two, vcpus=2)
    kvm.volume_on("swap")
    kvm.host.link("dev/vg0/a-swap", f"dev/dm-{len(kvm.host.nodes) - 1}")
    kvm.guest("swap", disk(kvm.volume_on("a")) + disk(kvm.host.node("vg0/a-swap"), "vdb"))
    kvm.guest("db")
    kvm.policy("db", "io: {weight: 400}")
    assert kvm.doctor().cases == {
        "few-vcpus": [
            "db: only 1 vCPU, though its policy gives it a high weight or a minimum",
            "two: only 1 vCPU, though it has 2 data disks",
        ]
    }


def test_lvm(kvm):
    kvm.pool("fine", 64 << 10, zero=False)
    kvm.pool("wiped", 4 * MIB, zero=True)
    kvm.guest("a", disk(kvm.volume_on("a", pool="fine")))
    kvm.guest("b", disk(kvm.volume_on("b", extent=4 * MIB)))
    outer = kvm.volume_on("outer", pool="wiped").rpartition("/")[2]
    kvm.guest("two-tier", disk(kvm.volume_on("inner", outer, listed=False)))
    seen = kvm.doctor()
    assert seen.unchecked == {}
    assert seen.cases == {
        "thin-chunk": ["a: vg0/fine has 64 KiB chunks"],
        "thin-zeroing": ["two-tier: vg0/wiped"],
        "small-extents": ["b: vg0 has 4 MiB extents"],
    }
    assert "read what others have deleted" in seen.finding("thin-zeroing")["remedy"]


def test_a_volume_that_lvm_hides_does_not_pass(kvm):
    kvm.guest("db", disk(kvm.volume_on("db", listed=False)))
    assert "lvs does not list" in kvm.doctor().unchecked["thin-chunk"]


def test_what_an_interface_joins(kvm):
    network = "<network><name>{}</name><forward mode='bridge'/><bridge name='{}'/></network>"
    kvm.libvirt.networkDefineXML(network.format("stopped", "br0"))
    for name, bridge in (("lan", "br0"), ("dmz", "br7")):
        kvm.libvirt.networkCreateXML(network.format(name, bridge))
    sources = {
        "a": ("bridge", "bridge='br9'"),
        "b": ("bridge", "bridge='eth0'"),
        "c": ("network", "network='stopped'"),
        "d": ("network", "network='dmz'"),
        "e": ("direct", "dev='eth9' mode='bridge'"),
        "good": ("network", "network='lan'"),
        "fine": ("direct", "dev='eth0' mode='bridge'"),
    }
    for name, (kind, source) in sources.items():
        kvm.guest(name, f"<interface type='{kind}'><source {source}/></interface>")
    assert kvm.doctor().cases["bridge-missing"] == [
        *("a: the bridge br9", "b: the bridge eth0", "c: the network stopped"),
        *("d: the bridge br7", "e: the interface eth9"),
    ]


def test_a_running_guest_is_checked_now_and_at_its_next_start(kvm):
    path = kvm.volume_on("db")
    kvm.guest("db", disk(path, driver=DIRECT)).create()
    kvm.guest("db", disk(path, driver="cache='unsafe' iothread='1'"))
    seen = kvm.doctor()
    assert seen.cases["no-iothread"] == ["db: vda until its next start"]
    assert seen.cases["cache-unsafe"] == ["db: vda from its next start"]
