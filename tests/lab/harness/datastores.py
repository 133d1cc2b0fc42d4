"""Builds each kind of storage that guests can share, on one slow device of a host or a server."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tests.lab.harness import ceph, extras
from tests.lab.harness.storage import Storage

BUCKET = "bucket"
MODELLED = "spindle"
# With a faster device, the emulated CPU would be the bottleneck of three nested guests.
IOPS = 60
# The volumes are small, so the modelled spindle has short seeks and does 600 IOPS at full speed.
SLOWDOWN = 10

NUMBERS = (1, 2, 3)
EXPORT = "/srv/store"
MOUNT = "/mnt/vms"
OVERLAYS = "/var/lib/libvirt/overlays"
POOL = "tank"
TARGET = "iqn.2026-12.invalid.lab:store"
LUN = "/dev/disk/by-path/ip-192.0.2.{}:3260-iscsi-" + TARGET + "-lun-0"

# Each script starts with these. $group is the volume group on the slow device.
FUNCTIONS = f"""
lv() {{ lvcreate --yes --zero=n --wipesignatures=n --autobackup=n -L "$2"m -n "$1" "$3"; }}
fill() {{ dd if=/dev/zero of="$1" bs=1M count="${{2:-64}}" oflag=direct conv=fsync status=none; }}
part() {{ lv "store-$1" "$2" $group; fill "/dev/$group/store-$1" 2; }}
guest_volumes() {{ vgcreate --yes store "$1"; for n in 1 2 3; do lv guest$n 64 store; done; }}
filesystem() {{
    part files 512
    mkfs.ext4 -qF -b 4096 -N 64 -O ^has_journal -E lazy_itable_init=0,nodiscard \\
        /dev/$group/store-files
    blockdev --setra 0 /dev/$group/store-files
    mkdir -p {EXPORT}; mount -o noatime,lazytime /dev/$group/store-files {EXPORT}
}}
"""

REMOVE = f"""
if mountpoint -q {MOUNT}; then umount {MOUNT}; fi
systemctl stop 'lab-store-*'
if systemctl --quiet is-active nfs-server; then systemctl stop nfs-server; fi
if mountpoint -q {EXPORT}; then umount {EXPORT}; fi
rm -rf {OVERLAYS} {ceph.DATA}
udevadm settle
if [ -d /proc/spl/kstat/zfs/{POOL} ]; then zpool destroy {POOL}; fi
if [ -d /dev/store ]; then vgremove --yes --force store; fi
if [ -e /dev/md0 ]; then
    mdadm --stop /dev/md0
    # Otherwise udev would put the next LV that gets a member's extents into an array.
    mdadm --zero-superblock /dev/mapper/*-store--*
fi
if [ -e /dev/mapper/store-crypt ]; then cryptsetup close store-crypt; fi
if [ -n "$(ls /sys/class/iscsi_session 2>/dev/null)" ]; then iscsiadm --mode=session --logout; fi
if [ -d /sys/kernel/config/target/iscsi ]; then
    python3 -c 'import rtslib_fb; rtslib_fb.RTSRoot().clear_existing(confirm=True)'
fi
if ls /dev/mapper | grep -q store--; then
    lvremove --yes --force --autobackup=n --select 'lv_name=~^store-'
fi
"""

# The files are so small that the server would soon answer every read from its page cache.
EVICT = f"""
import glob, os, time
files = [os.open(path, os.O_RDONLY) for path in glob.glob("{EXPORT}/guest*")]
while not time.sleep(2):
    for file in files:
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
"""

NFS_SETTINGS = """
[general]
pipefs-directory=/var/lib/nfs/rpc_pipefs
[nfsd]
threads=64
grace-time=10
"""

EXPORT_LUN = f"""
import sys, rtslib_fb as lio
group = lio.TPG(lio.Target(lio.FabricModule("iscsi"), "{TARGET}"), 1)
lio.LUN(group, 0, lio.BlockStorageObject("store", dev=sys.argv[1]))
for name, value in dict(authentication=0, generate_node_acls=1, demo_mode_write_protect=0).items():
    group.set_attribute(name, str(value))
lio.NetworkPortal(group, "0.0.0.0", 3260)
group.enable = True
"""


@dataclass(frozen=True)
class Device:
    """The bottleneck: a host's /dev/vdb behind a token bucket, or one of its modelled disks."""

    host: Storage
    name: str = BUCKET

    @property
    def path(self) -> str:
        return "/dev/vdb" if self.name == BUCKET else f"/dev/disk/by-id/virtio-{self.name}"

    @property
    def group(self) -> str:
        return "lab" if self.name == BUCKET else self.name

    def run(self, script: str) -> None:
        create = f"vgs $group >/dev/null 2>&1 || vgcreate $group {self.path}"
        self.host.run(f"group={self.group}\n{FUNCTIONS}\n{create}\n{script}", timeout=900)

    def slow_down(self, requests_each: float, seeks_each: float = 0) -> None:
        """Make the device the bottleneck, if a guest's request costs it so much."""
        if self.name == BUCKET:
            self.host.throttle(round(IOPS * requests_each))
        else:
            self._set_slowdown(SLOWDOWN / (seeks_each or requests_each))

    def speed_up(self) -> None:
        if self.name == BUCKET:
            self.host.throttle()
        else:
            self._set_slowdown(0.1)

    def _set_slowdown(self, factor: float) -> None:
        # The disk's server must never read half a file.
        draft = self.host.directory / "slowdown"
        draft.write_text(str(factor))
        draft.rename(self.host.directory / f"{self.name}.slowdown")


class Datastore(NamedTuple):
    sources: list[str]  # One disk for each of three guests.
    match: list[str]  # What an administrator would write for it in host.yaml.
    format: str = "raw"


def local(device: Device, _: Sequence[Storage]) -> Datastore:
    device.run("for n in 1 2 3; do part guest$n 64; done")
    return Datastore([f"/dev/{device.group}/store-guest{n}" for n in NUMBERS], [device.path])


def raid5(device: Device, _: Sequence[Storage]) -> Datastore:
    return _array(device, 3, "--level=5 --chunk=64 --bitmap=none")


def raid1(device: Device, _: Sequence[Storage]) -> Datastore:
    return _array(device, 2, "--level=1 --bitmap=internal")


def luks(device: Device, _: Sequence[Storage]) -> Datastore:
    device.run("""
        part luks 256
        head -c 32 /dev/urandom >/run/store.key
        cryptsetup luksFormat --batch-mode --pbkdf=pbkdf2 --pbkdf-force-iterations=1000 \\
            /dev/$group/store-luks /run/store.key
        cryptsetup open --key-file=/run/store.key /dev/$group/store-luks store-crypt
        guest_volumes /dev/mapper/store-crypt
    """)
    return Datastore(_guest_volumes(), ["/dev/mapper/store-crypt"])


def thin(device: Device, _: Sequence[Storage]) -> Datastore:
    """The volumes are empty and large, so that nearly every write allocates a block."""
    device.run("""
        lvcreate --yes --autobackup=n -L 8g --chunksize 64k --zero n --thinpool store-pool $group
        for n in 1 2 3; do
            lvcreate --yes --autobackup=n --virtualsize 16g -n store-guest$n $group/store-pool
        done
    """)
    return Datastore([f"/dev/{device.group}/store-guest{n}" for n in NUMBERS], [device.path])


def overlays(device: Device, _: Sequence[Storage]) -> Datastore:
    """The overlays are on the host's fast root disk, and their common base is on the device."""
    device.run(f"""
        filesystem; fill {EXPORT}/base; mkdir -p {OVERLAYS}
        for n in 1 2 3; do
            qemu-img create -f qcow2 -F raw -b {EXPORT}/base {OVERLAYS}/guest$n
        done
    """)
    return Datastore([f"{OVERLAYS}/guest{n}" for n in NUMBERS], [device.path], "qcow2")


def zvols(device: Device, _: Sequence[Storage]) -> Datastore:
    create = f"zfs create -V 64m -o volblocksize=4k {POOL}/guest$n; udevadm settle"
    return _zpool(device, f"/dev/zvol/{POOL}", create)


def zfs_files(device: Device, _: Sequence[Storage]) -> Datastore:
    return _zpool(device, MOUNT, ":")


def nfs(device: Device, hosts: Sequence[Storage]) -> Datastore:
    return _nfs(device, hosts, "raw", f"fill {EXPORT}/guest$n")


def nfs_qcow2(device: Device, hosts: Sequence[Storage]) -> Datastore:
    create = f"qemu-img create -f qcow2 -o preallocation=full {EXPORT}/guest$n 64M"
    return _nfs(device, hosts, "qcow2", create)


def nbd(device: Device, _: Sequence[Storage]) -> Datastore:
    """qemu-nbd serves one disk, so each guest's has a port of its own."""
    device.run("""
        for n in 1 2 3; do
            part guest$n 64
            systemd-run --collect --unit=lab-store-nbd$n --service-type=forking qemu-nbd --fork \\
                --persistent --shared=4 --format=raw --cache=none --aio=native --port=1081$n \\
                /dev/$group/store-guest$n
        done
    """)
    sources = [f"nbd://{device.host.name}:1081{n}" for n in NUMBERS]
    return Datastore(sources, sources)


def iscsi(device: Device, hosts: Sequence[Storage]) -> Datastore:
    """The guests have LVs on one LUN of LIO's, which the host's kernel logs in to."""
    (host,), server = hosts, device.host
    device.run("part lun 256; mkdir -p /etc/rtslib-fb-target")
    server.run(["python3", "-c", EXPORT_LUN, f"/dev/{device.group}/store-lun"])
    node = f"iscsiadm --mode=node --targetname={TARGET} --portal=192.0.2.{server.hardware.number}"
    host.run(f"{node} --op=new; {node} --login")
    lun = LUN.format(server.hardware.number)
    host.wait_until(["test", "-e", lun], "the LUN")
    host.run(f"{FUNCTIONS}\nguest_volumes {lun}")
    return Datastore(_guest_volumes(), [lun])


def rbd(device: Device, _: Sequence[Storage]) -> Datastore:
    device.run("part osd 4096")
    ceph.start(device.host, f"/dev/{device.group}/store-osd", "vms")
    device.run("for n in 1 2 3; do rbd create --thick-provision --size=64 vms/guest$n; done")
    sources = [f"rbd://{device.host.name}:{ceph.PORT}/vms/guest{n}" for n in NUMBERS]
    return Datastore(sources, ["rbd:vms"])


class Kind(NamedTuple):
    build: Callable[[Device, Sequence[Storage]], Datastore]
    is_remote: bool = False  # The device is the storage server's.
    workload: str = "randmixed"
    # How many of the device's requests one request of that workload takes, roughly.
    requests_each: float = 1
    seeks_each: float = 0  # The same on the spindle, if it differs.


KINDS = {
    "nfs": Kind(nfs, is_remote=True, seeks_each=1.7),
    "nfs-qcow2": Kind(nfs_qcow2, is_remote=True, seeks_each=1.7),
    "nbd": Kind(nbd, is_remote=True),
    "iscsi": Kind(iscsi, is_remote=True),
    "local": Kind(local),
    "raid5": Kind(raid5, requests_each=2.5),
    "raid1": Kind(raid1, requests_each=1.5),
    "luks": Kind(luks),
    "thin": Kind(thin, workload="randwrite"),
    # A write would move its cluster from the base to the overlay.
    "overlays": Kind(overlays, workload="randread"),
    "zvols": Kind(zvols),
    "zfs-files": Kind(zfs_files),
    "rbd": Kind(rbd, is_remote=True, requests_each=2),
}
# ZFS and Ceph are not in the host image, and are used only when they are asked for by name.
USUAL_KINDS = [name for name in KINDS if name not in ("zvols", "zfs-files", "rbd")]
# Those whose disks are block devices, which blkback serves.
XEN_KINDS = ["iscsi", "local", "raid5", "raid1", "luks", "thin"]


def remove(hosts: Sequence[Storage]) -> None:
    """Remove every kind of datastore. Give the clients before their server."""
    for host in hosts:
        with host.unthrottled():
            host.run(REMOVE)


def _guest_volumes() -> list[str]:
    return [f"/dev/store/guest{n}" for n in NUMBERS]


def _array(device: Device, members: int, options: str) -> Datastore:
    device.run(f"""
        for n in $(seq {members}); do part member$n 256; done
        mdadm --create /dev/md0 --run --assume-clean --raid-devices={members} {options} \\
            /dev/$group/store-member*
        guest_volumes /dev/md0
    """)
    return Datastore(_guest_volumes(), ["/dev/md0"])


def _zpool(device: Device, folder: str, create: str) -> Datastore:
    extras.install_zfs(device.host)
    # Without these settings, reads would be answered by the ARC, or by a hole in place of zeros.
    device.run(f"""
        part zfs 1024
        zpool create -f -m {MOUNT} -o ashift=12 -o cachefile=none -O primarycache=metadata \\
            -O compression=off -O recordsize=4k -O atime=off {POOL} /dev/$group/store-zfs
        for n in 1 2 3; do {create}; fill {folder}/guest$n; done
        zpool sync
    """)
    return Datastore([f"{folder}/guest{n}" for n in NUMBERS], [MOUNT])


def _nfs(device: Device, hosts: Sequence[Storage], format: str, create: str) -> Datastore:
    server = device.host
    device.run(f"filesystem; for n in 1 2 3; do {create}; done; sync")
    server.write("/etc/nfs.conf.d/lab.conf", NFS_SETTINGS)
    server.write("/etc/exports", f"{EXPORT} 192.0.2.0/24(rw,no_root_squash,no_subtree_check)\n")
    server.run(["systemctl", "start", "nfs-server"])
    server.run(["systemd-run", "--collect", "--unit=lab-store-evict", "python3", "-ISc", EVICT])
    address = f"192.0.2.{server.hardware.number}"
    for host in hosts:
        host.run(f"mkdir -p {MOUNT}; mount -t nfs4 {address}:{EXPORT} {MOUNT}")
    return Datastore([f"{MOUNT}/guest{n}" for n in NUMBERS], [MOUNT], format)
