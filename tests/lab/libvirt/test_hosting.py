"""A hosting company's week: tiers by tag, backups, the history and the capacity."""

import json
import time
from xml.etree import ElementTree

import pytest

from tests.lab.harness import domain, observe
from tests.lab.harness.image import GUEST_INITRD, GUEST_KERNEL
from tests.lab.harness.observe import HOST_WITH_MODEL, cli, configure

GOLD = "match: {tag: gold}\nio: {limit: {iops: 30}}\njobs: {bandwidth: 1MiB/s}"
TIERS = {
    "gold": "{weight: 400, minimum: {iops: 35}, limit: {iops: 90}}",
    "silver": "{weight: 200, minimum: {iops: 15}, limit: {iops: 70}}",
    "bronze": "{weight: 100, limit: {iops: 50}}",
}
TUNED = """
iothreads: {count: 2}
disks: {vda: {queues: 4, on_error: stop}}
network: {"*": {ingress: 8Mbit/s, egress: 8Mbit/s, peak: 16Mbit/s, burst: 1M}}
"""
TARGET = "/var/lib/libvirt/qemu/backup"
DISK = f"<disks><disk name='vda' type='file'><{{}} file='{TARGET}'/></disk></disks>"
PUSH = f"<domainbackup>{DISK.format('target')}</domainbackup>"
SOCKET = "/var/lib/libvirt/qemu/backup.sock"
SERVER = f"<server transport='unix' socket='{SOCKET}'/>"
PULL = f"<domainbackup mode='pull'>{SERVER}{DISK.format('scratch')}</domainbackup>"
READ_FOR_EVER = f"""
import itertools, nbd, time
client = nbd.NBD()
client.connect_uri("nbd+unix:///vda?socket={SOCKET}")
for at in itertools.cycle(range(0, client.get_size(), 1 << 16)):
    client.pread(1 << 16, at)
    time.sleep(0.03)
"""


def installed(host, name):
    """Define a guest as virt-install does, on a qcow2 overlay."""
    base = host.disk("vda", "file", size=192).source
    host.stamp(base)
    host.run(["qemu-img", "create", "-f", "qcow2", "-F", "raw", "-b", base, f"{base}.qcow2"])
    disk = domain.Disk("vda", f"{base}.qcow2", format="qcow2")
    guest = host.guest(name, disks=[disk], define=False)
    arguments = ElementTree.fromstring(guest.xml).findtext("os/cmdline")
    options = {
        "--name": name,
        "--uuid": guest.uuid,
        "--memory": "160",
        "--disk": f"{disk.source},bus=virtio,format=qcow2,serial=vda,cache=none",
        "--boot": f'kernel={GUEST_KERNEL},initrd={GUEST_INITRD},kernel_args="{arguments}"',
        "--serial": f"unix,mode=bind,path={domain.console_socket(name)}",
        "--security": "type=none",
        "--osinfo": "generic",
        "--network": "none",
        "--graphics": "none",
    }
    words = [word for pair in options.items() for word in pair]
    host.run(["virt-install", *words, "--import", "--noreboot", "--noautoconsole"], timeout=600)
    return guest


def speed(guest):
    return [job["speed"] for job in observe.monitor(guest, "query-block-jobs")]


def iops(guest, settle):
    """Ask the guest, because the host counts a backup's requests as the guest's."""
    time.sleep(settle)
    before, began = guest.progress().requests, time.monotonic()
    time.sleep(15)
    return (guest.progress().requests - before) / (time.monotonic() - began)


def report(host, *words):
    return json.loads(cli(host, *words, "--json").stdout)


@pytest.mark.release
def test_a_tier_holds_through_backups_and_follows_a_clone_and_a_rename(host, figures):
    configure(host, gold=GOLD)
    db = installed(host, "db")
    cli(host, "tag", "add", "db", "gold")
    # Without this, the backup would take all of the emulated CPU, and end within seconds.
    host.throttle(iops=200, bps=8 << 20)
    db.start().work("randread")
    rates = {"alone": iops(db, settle=2)}

    host.run(["rm", "-f", TARGET])
    db.virsh("backup-begin", "/dev/stdin", stdin=PUSH)
    host.wait_until(lambda: speed(db) == [1 << 20], "the job's bandwidth")
    # QEMU has asked the disk for 64 MiB before anybody can limit the job.
    rates["push"] = iops(db, settle=12)
    figures("top", top := "\n" + cli(host, "top", "--once").stdout)
    began = time.monotonic()
    cli(host, "override", "db", "io.limit.iops=15", "jobs.bandwidth=2MiB/s", "--for=1h")
    figures("seconds for an override during the backup", time.monotonic() - began)
    assert (observe.drives(db)["vda"]["iops"], speed(db)) == (15, [2 << 20])
    cli(host, "override", "--end", "db")
    db.virsh("domjobabort", check=False)

    host.run(["rm", "-f", TARGET])
    db.virsh("backup-begin", "/dev/stdin", stdin=PULL)
    host.run(["systemd-run", "--collect", "python3", "-c", READ_FOR_EVER])
    rates["pull"] = iops(db, settle=5)
    db.virsh("domjobabort")
    figures("IOPS at a limit of 30", rates)
    assert all(27 <= rate <= 33 for rate in rates.values()) and "(backup:db)" in top

    db.work("idle")
    host.run(["systemctl", "restart", "vm-iopolicy"])
    figures("history", "\n" + cli(host, "history", "db", "--since", "10m").stdout)
    found = report(host, "history", "db", "--since", "10m")
    assert 15 < max(step["iops"] for step in found["series"][0]["steps"]) < 33
    assert {"overridden", "job"} <= {event["kind"] for event in found["events"]}

    db.destroy()
    clone = ["virt-clone", "--original=db", "--name=copy", "--preserve-data"]
    clone.append("--check=path_in_use=off")  # The two never run at the same time.
    host.run([*clone, f"--file={db.disks[0].source}"], timeout=300)
    db.virsh("domrename", "renamed")
    for name in ("copy", "renamed"):
        host.run(["virsh", "start", "--paused", name])
        assert "total_iops_sec : 30\n" in host.run(["virsh", "blkdeviotune", name, "vda"]).stdout
        host.run(["virsh", "destroy", name])


def test_a_tier_holds_for_every_block_job_and_through_snapshots(host):
    configure(host, gold=GOLD)
    db = installed(host, "db")
    cli(host, "tag", "add", "db", "gold")
    db.virsh("snapshot-create-as", "before")
    db.virsh("snapshot-revert", "before")
    db.virsh("snapshot-delete", "before")
    host.throttle(iops=200, bps=8 << 20)
    db.virsh("start", "--paused")
    db.virsh("snapshot-create-as", "--disk-only", "--no-metadata", "later")
    copy = ["blockcopy", f"--dest={db.disks[0].source}.copy", "--transient-job"]
    for job in (["blockpull"], ["blockcommit", "--active", "--shallow"], copy):
        db.virsh(*job, "--path=vda")
        host.wait_until(lambda: speed(db) == [1 << 20], f"the bandwidth of {job[0]}")
        assert "total_iops_sec : 30\n" in db.virsh("blkdeviotune", "vda").stdout
        db.virsh("blockjob", "vda", "--abort")
    assert set(observe.states(db).values()) == {"enforced"}


def test_three_tiers_share_a_disk_and_the_history_names_who_slowed_a_guest(host, figures):
    files = {
        tag: f"match: {{tag: {tag}}}\nprofile: general\nio: {io}" for tag, io in TIERS.items()
    }
    configure(host, settings=HOST_WITH_MODEL, **files)
    db, shop, blog = guests = [installed(host, name) for name in ("db", "shop", "blog")]
    for guest, tag in zip(guests, TIERS, strict=True):
        cli(host, "tag", "add", guest.name, tag)
        guest.start()
    figures("status", "\n" + cli(host, "status", "--summary").stdout)
    blog.work("journal")
    time.sleep(150)

    def clock():
        return host.run(["date", "--utc", "+%FT%TZ"]).stdout.strip()

    began = clock()
    for guest in (db, shop):
        guest.work("randread")
    rates = [iops(guest, settle=20) for guest in guests]
    figures("IOPS of gold, silver and bronze", rates)
    for guest in (db, shop):
        guest.work("idle")
    ended = clock()
    assert rates == sorted(rates, reverse=True) and rates[0] >= 35 and rates[1] >= 15

    host.run(["systemctl", "restart", "vm-iopolicy"])
    figures("history", "\n" + cli(host, "history", "blog", "--since", "12m").stdout)
    [series] = report(host, "history", "blog", "--since", "12m")["series"]
    [slow] = [p for p in series["slow_periods"] if p["since"] < ended and p["until"] > began]
    assert [each["name"] for each in slow["busiest"][:2]] == ["db", "shop"]


def test_as_many_guests_start_as_capacity_says(host, figures):
    gold = "match: {tag: gold}\nio: {minimum: {iops: 35}}"
    configure(host, gold=gold, settings=HOST_WITH_MODEL)
    guests = [host.guest(f"gold{number}") for number in range(3)]
    for guest in guests:
        cli(host, "tag", "add", guest.name, "gold")
    figures("capacity", "\n" + cli(host, "capacity").stdout)
    [fit] = report(host, "capacity", "/dev/vdb")["datastores"][0]["fit"]
    started = [not guest.virsh("start", "--paused", check=False).returncode for guest in guests]
    assert (fit["more"], started) == (2, [True, True, False])


def test_queues_errors_and_bursts_reach_qemu_and_the_kernel(host, release):
    guest = host.guest("db", nics=1, extra="<vcpu>2</vcpu>")
    configure(host, db=TUNED)
    guest.virsh("start", "--paused")
    device = observe.argument(guest, driver="virtio-blk-pci")
    assert (device["num-queues"], device["werror"]) == (4, "stop")
    assert len(device.get("iothread-vq-mapping", ())) == (2 if release >= 13 else 0)
    to_guest, from_guest = observe.shaping(guest)
    assert "ceil 16Mbit" in to_guest and "burst 1Mb" in from_guest
    assert set(observe.states(guest).values()) == {"enforced"}
