"""Editing a definition never stops a guest from starting, and a failed start names the edits."""

import gzip
from xml.etree import ElementTree

import pytest

from tests.lab.harness import observe, process
from tests.lab.harness.domain import Disk
from tests.lab.harness.faults import service_stopped
from tests.lab.harness.observe import cli, configure

pytestmark = [pytest.mark.release, pytest.mark.debian12]

LARGE_SECTORS, NO_DIRECT, BTRFS = "/srv/4k", "/srv/ramfs", "/srv/btrfs"
UNALIGNED = 2**20 + 512
GENERAL = "profile: general"

MOUNT = f"""
mkdir -p {LARGE_SECTORS} {NO_DIRECT} {BTRFS}
truncate -s 32M /srv/4k.img
mkfs.ext4 -qF -b 4096 /srv/4k.img
device=$(losetup --find --show --sector-size 4096 /srv/4k.img)
mount $device {LARGE_SECTORS}
losetup --detach $device
mount -t ramfs ramfs {NO_DIRECT}
gunzip /srv/btrfs.img.gz
mount -t btrfs -o loop /srv/btrfs.img {BTRFS}
mkdir {BTRFS}/nocow
chattr +C {BTRFS}/nocow
truncate -s {UNALIGNED} {LARGE_SECTORS}/router.img
truncate -s 1M {NO_DIRECT}/base.img {BTRFS}/win.img {BTRFS}/nocow/win.img
cd {LARGE_SECTORS}
truncate -s 1M polled.img named.img extreme.img growing.img
qemu-img create -q -f qcow2 -F raw -b {NO_DIRECT}/base.img top.qcow2
"""
UNMOUNT = f"""
virsh net-undefine vf-pool
umount {LARGE_SECTORS} {NO_DIRECT} {BTRFS}
rm /srv/4k.img /srv/btrfs.img
"""
VF_POOL = """<network><name>vf-pool</name><forward mode='hostdev' managed='yes'>
<pf dev='eth9'/></forward></network>"""
ON_VF_POOL = "<interface type='network'><source network='vf-pool'/></interface>"
OVERLAY = f"""<disk type='file'><driver name='qemu' type='qcow2'/>
<source file='{LARGE_SECTORS}/top.qcow2'/><target dev='vda' bus='virtio'/></disk>"""
OWN_THREAD = """<commandline xmlns='http://libvirt.org/schemas/domain/qemu/1.0'>
<arg value='-object'/><arg value='iothread,id=iothread1'/></commandline>"""
EXTREMES = """
disks: {vda: {limit: {iops: 1000000000000000, bandwidth: 1kB/s}}}
network: {net0: {egress: 8kbit/s, ingress: 8kbit/s}, net1: {egress: 1Tbit/s, ingress: 1Tbit/s}}
"""


def image(path, driver="", target="vda"):
    return Disk(target, path, driver)


class Site:
    """One host with all the guests, since each definition and each report takes seconds."""

    def __init__(self, host):
        self.host = host
        made = {
            "router": {"disks": [image(f"{LARGE_SECTORS}/router.img")]},
            "clone": {"disks": [], "devices": OVERLAY},
            "polled": {"disks": [image(f"{LARGE_SECTORS}/polled.img", "ioeventfd='off'")]},
            "named": {"disks": [image(f"{LARGE_SECTORS}/named.img")], "extra": OWN_THREAD},
            "win": {
                "disks": [image(f"{BTRFS}/win.img"), image(f"{BTRFS}/nocow/win.img", "", "vdb")]
            },
            "nfv": {"disks": [], "devices": ON_VF_POOL},
            "extreme": {"disks": [image(f"{LARGE_SECTORS}/extreme.img")], "nics": 2},
        }
        self.guests = {name: host.guest(name, **options) for name, options in made.items()}
        policies = dict.fromkeys(made, GENERAL) | {"win": "profile: windows", "extreme": EXTREMES}
        policies["nfv"] = "network: {'*': {egress: 100Mbit/s}}"
        configure(host, **policies)
        cli(host, "apply")
        self.settings = settings(host)


def settings(host, *names):
    """By domain and key."""
    domains = observe.status(host, *names)["domains"]
    return {
        (domain["name"], each["key"]): each for domain in domains for each in domain["settings"]
    }


def refusal_with(guest, edits):
    """libvirt's error for a copy of the guest that has no policy, and these edits by hand."""
    xml = guest.xml.replace(f"<uuid>{guest.uuid}</uuid>", "").replace("<name>", "<name>copy-")
    for old, new in edits.items():
        xml = xml.replace(old, new)
    result = guest.host.run(["virsh", "create", "--paused", "/dev/stdin"], stdin=xml, check=False)
    assert result.returncode
    return result.stderr


@pytest.fixture(scope="module")
def site(shared_host, tmp_path_factory):
    host = shared_host.take()
    btrfs = tmp_path_factory.mktemp("btrfs") / "image"
    btrfs.write_bytes(bytes(32 << 20))
    process.run(["mkfs.btrfs", "--quiet", "--mixed", btrfs])
    host.write("/srv/btrfs.img.gz", gzip.compress(btrfs.read_bytes()))
    host.run(MOUNT)
    host.run(["virsh", "net-define", "/dev/stdin"], stdin=VF_POOL)
    yield Site(host)
    host.reset()
    host.run(UNMOUNT)


DIRECT = {"<driver ": "<driver cache='none' "}
THREAD = {"<driver ": "<driver iothread='1' ", "<devices>": "<iothreads>1</iothreads><devices>"}


@pytest.mark.parametrize(
    ("name", "reason"),
    [("router", str(2**20 + 4096)), ("clone", f"{NO_DIRECT}/base.img")],
    ids=["router", "clone"],
)
def test_direct_io_that_qemu_would_refuse_is_left_out(site, name, reason):
    guest, cache = site.guests[name], site.settings[name, "disks.vda.cache"]
    assert (cache["state"], reason in cache["reason"]) == ("unenforceable", True), cache
    refusal = refusal_with(guest, DIRECT)
    assert "multiple of request alignment" in refusal or "O_DIRECT" in refusal
    guest.virsh("start", "--paused")
    assert "discard='unmap'" in guest.dumpxml()


@pytest.mark.parametrize(("name", "cause"), [("polled", "ioeventfd"), ("named", "iothread1")])
def test_an_iothread_that_qemu_would_refuse_is_left_out(site, name, cause):
    guest = site.guests[name]
    assert cause in refusal_with(guest, THREAD)
    guest.virsh("start", "--paused")
    assert "iothread" not in observe.argument(guest, driver="virtio-blk-pci")


def test_btrfs_gets_direct_writes_only_where_they_are_safe(site, release):
    guest, cache = site.guests["win"], site.settings["win", "disks.vda.cache"]
    guest.virsh("start", "--paused")
    direct = {name: drive["cache"]["direct"] for name, drive in observe.drives(guest).items()}
    assert direct == {"vda": release == 13, "vdb": True}
    if release == 13:
        cache = settings(site.host, "win")["win", "disks.vda.cache"]
        assert (cache["state"], "btrfs" in cache["reason"].lower()) == ("enforced", True)
    else:
        assert (cache["state"], "checksum" in cache["reason"]) == ("unenforceable", True)


def test_an_interface_on_a_pool_of_pci_devices_is_not_shaped(site):
    egress = site.settings["nfv", "network.net0.egress"]
    assert (egress["state"], "vf-pool" in egress["reason"]) == ("unenforceable", True)
    assert "<bandwidth>" not in site.guests["nfv"].dumpxml()


def test_the_lowest_and_highest_rates_that_a_policy_allows_start(site):
    guest = site.guests["extreme"]
    guest.virsh("start", "--paused")
    drive = observe.drives(guest)["vda"]
    assert (drive["iops"], drive["bps"]) == (10**15, 1000)
    assert all("rate 8Kbit" in each for each in observe.shaping(guest, 0))
    assert all("rate 1Tbit" in each for each in observe.shaping(guest, 1))


def test_a_failed_start_names_the_new_edit_and_revert_takes_it_back(site):
    host, path = site.host, f"{LARGE_SECTORS}/growing.img"
    guest = host.guest("growing", disks=[image(path)])
    # The service might notice the image's new size, and take the edit back before the start.
    with service_stopped(host):
        configure(host, wait=False, growing="disks: {vda: {discard: unmap}}")
        cli(host, "apply", "growing")
        cursor = host.journal_cursor()
        guest.virsh("start", "--paused")
        guest.destroy()
        configure(host, wait=False, growing="disks: {vda: {discard: unmap, cache: none}}")
        cli(host, "apply", "growing")
        host.run(["truncate", "--size", UNALIGNED, path])
        assert "request alignment" in guest.virsh("start", "--paused", check=False).stderr

        (failure,) = observe.status(host, "growing")["failures"]
        # The edit of discard is not suspected, since the guest has already started with it.
        assert "disk/vda/cache" in failure["message"] and "discard" not in failure["message"]
        assert "vm-iopolicy revert growing" in failure["message"]
        logged = host.journal("VM_IOPOLICY_EVENT=failed", after=cursor)
        assert [each["MESSAGE"] for each in logged] == [f"growing: {failure['message']}"]

        cli(host, "revert", "growing")
        assert observe.status(host, "growing")["failures"] == []
        guest.virsh("start", "--paused")


def test_a_setting_that_fails_libvirts_trial_is_not_stored(site):
    host = site.host
    guest = host.guest("unmounted", disks=[], nics=1)
    host.run("systemctl stop dev-hugepages.mount; systemctl restart libvirtd")
    try:
        policy = "hugepages: 2M\niothreads: {count: 1}"
        configure(host, wait=False, unmounted=policy)
        assert "hugetlbfs" in cli(host, "apply", "unmounted").stderr
        stored = ElementTree.fromstring(guest.dumpxml())
        assert (stored.find("memoryBacking"), stored.findtext("iothreads")) == (None, "1")
        assert settings(host, "unmounted")["unmounted", "hugepages"]["state"] == "unenforceable"
        pages = {"<devices>": "<memoryBacking><hugepages/></memoryBacking><devices>"}
        assert "hugetlbfs" in refusal_with(guest, pages)
        guest.virsh("start", "--paused")
    finally:
        host.run("systemctl start dev-hugepages.mount; systemctl restart libvirtd")
