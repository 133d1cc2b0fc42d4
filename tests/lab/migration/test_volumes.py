"""Two-tier volumes on one host."""

import json

import pytest

from tests.lab.harness import migration
from tests.lab.harness.domain import Disk
from tests.lab.harness.guest_storage import two_tier
from tests.lab.harness.migration import WritingGuest
from tests.lab.harness.observe import cli

# On the other host, which has no /dev/lab to stop vgcreate.
NEST = """
rm -f /run/nested; truncate --size=16M /run/nested
loop=$(losetup --find --show /run/nested)
own="--devices $loop --config backup/backup=0"
vgcreate $own "$1" "$loop"; lvcreate $own --activate=n --zero=n --extents=1 --name=secret "$1"
losetup --detach "$loop"
ssh host1 dd of="$2" conv=fsync </run/nested
"""


def size_of(host, path):
    return int(host.run(["blockdev", "--getsize64", path]).stdout) >> 20


def test_options_take_effect_and_the_last_disk_takes_the_outer_volume_along(cluster):
    host, name = cluster[0], "db 1_mlog$"
    options = ("--extent-size", "16M", "--read-ahead", "1M", "--thin", "pool")
    first, second = two_tier(host, name, "root", 20, *options), two_tier(host, name, "data", 16)
    assert (size_of(host, first), size_of(host, second)) == (32, 16)
    assert host.run(["blockdev", "--getra", first]).stdout.strip() == "2048"
    chunk = host.run("lvs --noheadings --units m -o chunk_size lab/pool").stdout
    assert chunk.split() == ["4.00m"]
    (listed,) = json.loads(cli(host, "volume", "list", "--json").stdout)["volumes"]
    assert (listed["domain"], listed["pool"]) == (name, "pool")
    assert {each["path"] for each in listed["disks"]} == {first, second}

    for words, cause in (
        (("create", name, "root", "4M"), "already has"),
        (("create", "other", "root", "1T", "--vg", "lab"), "is needed"),
        (("create", "other", "root", "4M", "--vg", "typo"), "no volume group"),
        (("grow", name, "root", "4M"), "never shrink"),
        (("remove", name, "root"), "add --yes"),
    ):
        assert cause in cli(host, "volume", *words, expect=1).stderr
    for disk in ("root", "data"):
        cli(host, "volume", "remove", name, disk, "--yes")
    host.run(["lvremove", "--yes", "lab/pool"])
    assert migration.guest_data(host) == []


def test_a_new_disk_has_nothing_of_a_deleted_one_and_growing_it_loses_nothing(cluster):
    host = cluster[0]
    host.stamp(deleted := host.disk(size=96).source)
    host.run(["lvremove", "--yes", deleted])
    first = two_tier(host, "tenant", "root", 16)
    host.run(["cmp", "--bytes=16M", first, "/dev/zero"])
    host.stamp(first)
    host.stamp(second := two_tier(host, "tenant", "data", 16))
    before = host.run(f"head --bytes=16M {first} {second} | cksum").stdout
    cli(host, "volume", "grow", "tenant", "root", "+32M")
    host.run(["cmp", "--ignore-initial=16M", "--bytes=32M", first, "/dev/zero"])
    assert host.run(f"head --bytes=16M {first} {second} | cksum").stdout == before


def test_a_running_guests_disk_grows_and_then_moves_in_pieces(cluster):
    host = cluster[0]
    writer = WritingGuest(cluster, kinds=["two-tier"] * 2, size=16)
    # Behind the second disk, so that the copy has the extents in another order.
    cli(host, "volume", "grow", "mover", "vda", "+16M")
    host.stamp(writer.paths["vda"])
    writer.start()
    assert "detach" in cli(host, "volume", "remove", "mover", "vdb", "--yes", expect=1).stderr
    writer.migrate()
    writer.check()
    cli(writer.host, "volume", "grow", "mover", "vdb", "48M")
    assert f"Capacity:       {48 << 20}" in writer.guest.virsh("domblkinfo", "vdb").stdout


@pytest.mark.release
def test_volumes_and_images_are_adopted_and_released(cluster):
    host = cluster[0]
    plain, raw, qcow = (
        host.disk("vda", size=16),
        f"{host.files}/disk-raw",
        f"{host.files}/disk-qcow",
    )
    host.stamp(plain.source)
    host.run(
        f"head -c 5000000 /dev/urandom >{raw}; qemu-img convert -O qcow2 {plain.source} {qcow}"
    )
    guest = host.guest("mover", disks=[plain, Disk("vdb", raw), Disk("vdc", qcow)], define=False)
    head, _, tail = guest.xml.rpartition("type='raw'")
    guest.xml = f"{head}type='qcow2'{tail}"
    guest.define().virsh("start", "--paused")
    assert "shut it down" in cli(host, "volume", "adopt", "mover", "--vg", "lab", expect=1).stderr
    guest.destroy()

    for action, prefix in (("adopt", "/dev/vm-mover/"), ("release", "/dev/lab/mover-")):
        paths = [prefix + name for name in ("vda", "vdb", "vdc")]
        assert cli(host, "volume", action, "mover", "--vg", "lab").stdout.split() == paths
        assert guest.virsh("domblklist").stdout.split()[4::2] == paths
        host.run(f"cmp {plain.source} {paths[0]}; cmp {plain.source} {paths[2]}")
        host.run(f"cmp -n 5000000 {raw} {paths[1]}; cmp -n 3388608 {paths[1]} /dev/zero 5000000")
        guest.start().destroy()


def test_guests_find_their_disks_after_an_upgrade_a_purge_and_reboots(cluster):
    host = cluster[0]
    writer = WritingGuest(cluster)
    # Inside guests' disks: groups that have the name of the host's own, and of an inner one.
    for group in ("lab", "vm-mover"):
        path = two_tier(host, "nested", group, 16)
        cluster[1].run(["sh", "-ec", NEST, "sh", group, path])
    two_tier(host, "leaving", "root", 4)
    host.run("lvchange --deltag vm-iopolicy.1.owned --addtag vm-iopolicy.1.moving lab/vm-leaving")
    writer.guest.virsh("autostart")
    writer.start()
    since = ["systemctl", "show", "--property=InvocationID", "vm-iopolicy-volumes"]
    before = host.run(since).stdout
    host.install()
    assert host.run(since).stdout == before
    writer.check()

    for purge in (False, True):
        if purge:
            assert (
                "two-tier-volumes.service stays" in host.run("apt-get purge -y vm-iopolicy").stdout
            )
        host.run(["sync"])
        host.reboot(crash=True)
        writer.write().check()
        mapped = host.run("cat /sys/block/dm-*/dm/name").stdout
        assert "secret" not in mapped and "vm--leaving-root" not in mapped
        seen = host.run("vgs --noheadings -o vg_name; pvs --noheadings -o pv_name")
        assert (seen.stdout.split(), seen.stderr) == (["lab", "/dev/vdb"], "")
    host.install()
    host.run("test ! -e /etc/systemd/system/two-tier-volumes.service")
