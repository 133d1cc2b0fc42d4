"""Weights hold, or are said not to, whatever lies between a guest's disk and the physical one."""

import json

import pytest

from tests.lab.harness.domain import Disk
from tests.lab.harness.observe import HOST_WITH_MODEL, configure, states

WEIGHTS = {"heavy": 300, "light": 100}
LAYOUTS = ("partition", "ext4", "xfs", "thin", "md", "crypt")
MIB = 2048  # Sectors.
# Each guest's disk in each layout is /srv/GUEST-LAYOUT.
BUILD = f"""
vgremove --yes lab; wipefs -aq /dev/vdb
printf '%s\\n' ,64M ,64M ,4G | sfdisk --quiet /dev/vdb
udevadm settle; vgcreate lab /dev/vdb3
lv() {{ lvcreate --yes --autobackup=n --size "$2"m --name "$1" lab; }}
fill() {{ dd if=/dev/zero of="$1" bs=1M count=64 oflag=direct conv=fsync status=none; }}
lv ext4 320; mkfs.ext4 -qF -E lazy_itable_init=0,lazy_journal_init=0 /dev/lab/ext4
lv xfs 320; mkfs.xfs -q /dev/lab/xfs
for each in ext4 xfs; do mkdir /mnt/$each; mount -o noatime,lazytime /dev/lab/$each /mnt/$each; done
lvcreate --yes --autobackup=n --size 256m --chunksize 4m --zero n --thinpool pool lab
number=0
for guest in heavy light; do
    number=$((number + 1))
    lvcreate --yes --autobackup=n --virtualsize 64m --name thin$number lab/pool
    lv left$number 68; lv right$number 68; lv crypt$number 64
    mdadm --create /dev/md$number --run --level=1 --raid-devices=2 --assume-clean --bitmap=none \\
        /dev/lab/left$number /dev/lab/right$number
    table="crypt aes-xts-plain64 {"0123456789abcdef" * 2}{"fedcba9876543210" * 2} 0"
    dmsetup create crypt$number --table "0 {64 * MIB} $table /dev/lab/crypt$number 0"
    ln -s /dev/vdb$number /srv/$guest-partition
    ln -s /dev/lab/thin$number /srv/$guest-thin
    ln -s /dev/md$number /srv/$guest-md
    ln -s /dev/mapper/crypt$number /srv/$guest-crypt
    for each in ext4 xfs; do ln -s /mnt/$each/$guest /srv/$guest-$each; done
    for each in ext4 xfs thin; do fill /srv/$guest-$each; done
done
sync
"""
MULTIPATH = f"""
vgremove --yes lab; wipefs -aq /dev/vdb; modprobe --all dm-multipath dm-round-robin
table="0 {4096 * MIB} multipath 2 queue_mode mq 0 1 1 round-robin 0 1 1 /dev/vdb 1"
dmsetup create paths --uuid mpath-lab --table "$table"
dmsetup create heavy --table "0 {64 * MIB} linear /dev/mapper/paths 0"
dmsetup create light --table "0 {64 * MIB} linear /dev/mapper/paths {64 * MIB}"
"""


def start(host, sources, settings=HOST_WITH_MODEL):
    guests = [
        host.guest(name, disks=[Disk(f"vd{c}", p) for c, p in zip("abcdef", paths, strict=False)])
        for name, paths in sources.items()
    ]
    policies = {name: f"io: {{weight: {weight}}}" for name, weight in WEIGHTS.items()}
    configure(host, settings=settings, **policies)
    host.start_guests(guests)
    return guests


def heavy_share(host, guests, target):
    """By the guests' own count, since what the host counts is the question."""
    for guest in guests:
        guest.work("randmixed", target)
    host.run(["sleep", "8"])
    first = [guest.progress() for guest in guests]
    host.run(["sleep", "20"])
    last = [guest.progress() for guest in guests]
    for guest in guests:
        guest.work("idle", target)
    iops = [
        (b.requests - a.requests) / (b.uptime - a.uptime) for a, b in zip(first, last, strict=True)
    ]
    return round(100 * iops[0] / sum(iops), 1), round(sum(iops), 1)


def test_every_local_layout(fresh_host, figures):
    host = fresh_host
    with host.unthrottled():
        host.run(BUILD, timeout=900)
    real = [["realpath", *(f"/srv/{name}-{each}" for each in LAYOUTS)] for name in WEIGHTS]
    sources = {n: host.run(c).stdout.split() for n, c in zip(WEIGHTS, real, strict=True)}
    # Because of the thin LVs, `auto` would steer the whole disk.
    guests = start(host, sources, HOST_WITH_MODEL + "    controller: iocost\n")
    found = {
        layout: heavy_share(host, guests, f"vd{letter}")
        for layout, letter in zip(LAYOUTS, "abcdef", strict=True)
    }
    figures("the share of 300 beside 100 in %, and IOPS", found)
    status = host.run(["vm-iopolicy", "status", "--json", "heavy"], check=False).stdout
    figures("status", json.loads(status)["domains"][0]["settings"])
    assert {name: share for name, (share, _) in found.items()} == pytest.approx(
        dict.fromkeys(LAYOUTS, 75), abs=3
    )


def test_multipath(fresh_host, figures):
    fresh_host.run(MULTIPATH)
    sources = {name: [f"/dev/mapper/{name}"] for name in WEIGHTS}
    guests = start(fresh_host, sources, HOST_WITH_MODEL.replace("vdb", "mapper/paths"))
    assert states(guests[0]) == {"io.weight": "enforced"}
    number = fresh_host.run("dmsetup info -c --noheadings -o devno paths").stdout.strip()
    assert f"{number} enable=1" in fresh_host.read("/sys/fs/cgroup/io.cost.qos")
    share, iops = heavy_share(fresh_host, guests, "vda")
    figures("the share of 300 beside 100 in %, and IOPS", (share, iops))
    assert share == pytest.approx(75, abs=3)
