"""A benchmark: how soon an override limits a guest during a backup, without an emulated host."""

import time
from statistics import median

from tests.lab.harness import observe
from tests.lab.harness.container import Container
from tests.lab.harness.domain import Disk
from tests.lab.harness.errors import LabError
from tests.lab.harness.guest import Guest
from tests.lab.harness.observe import cli, configure

ROUNDS = 5
TARGET_SECONDS = 5
LIMIT, OVERRIDE = 300, 50
FILES = 200
GOLD = f"match: {{tag: gold}}\nio: {{limit: {{iops: {LIMIT}}}}}\njobs: {{bandwidth: 5MiB/s}}"
FOLDER = "/var/lib/libvirt/qemu"
DISKS = f"<disks><disk name='vda' type='file'><{{}} file='{FOLDER}/backup'/></disk></disks>"
SERVER = f"<server transport='unix' socket='{FOLDER}/backup.sock'/>"
BACKUPS = {
    "push": f"<domainbackup>{DISKS.format('target')}</domainbackup>",
    "pull": f"<domainbackup mode='pull'>{SERVER}{DISKS.format('scratch')}</domainbackup>",
}
# It reads the export again and again, as fast as it can, until the backup ends.
CLIENT = f"""
while qemu-img convert -n 'nbd+unix:///vda?socket={FOLDER}/backup.sock' \\
    --target-image-opts driver=null-co,size=1G; do :; done </dev/null >/dev/null 2>&1 &
"""
CLIENT_IS_READING = ["pgrep", "--runstates=R,S,D", "--exact", "qemu-img"]


def bench(host: Container) -> int:
    """Print the figures, and return 1 if the target is missed."""
    guest = _busy_guest(host)
    slowest = 0.0
    for mode, backup in BACKUPS.items():
        host.run(["rm", "-f", f"{FOLDER}/backup"])
        guest.virsh("backup-begin", "/dev/stdin", stdin=backup)
        if mode == "pull":
            host.run(CLIENT)
        seconds, before, after = zip(*(_override(guest) for _ in range(ROUNDS)), strict=True)
        if mode == "pull":
            host.wait_until(CLIENT_IS_READING, timeout=5)
        # This fails if the backup has not lasted through every round.
        guest.virsh("domjobabort")
        host.wait_until(lambda: not observe.monitor(guest, "query-block-jobs"), "the backup's end")
        print(
            f"{mode}: override takes {median(seconds):.2f} s (at worst {max(seconds):.2f}, "
            f"target {TARGET_SECONDS}); the guest counts {median(before):.0f} IOPS of {LIMIT} "
            f"before it, and {median(after):.0f} of {OVERRIDE} after it"
        )
        slowest = max(slowest, *seconds)
    return int(slowest > TARGET_SECONDS)


def _busy_guest(host: Container) -> Guest:
    others = {f"guest{number}": "io: {weight: 200}" for number in range(FILES - 1)}
    configure(host, wait=False, gold=GOLD, **others)
    base, overlay = f"{FOLDER}/base.raw", f"{FOLDER}/db.qcow2"
    host.run(["dd", "if=/dev/urandom", f"of={base}", "bs=1M", "count=1024", "conv=fsync"])
    host.run(["qemu-img", "create", "-f", "qcow2", "-F", "raw", "-b", base, overlay])
    guest = Guest(host, "db", "randread", disks=[Disk("vda", overlay, format="qcow2")])
    guest.xml = guest.xml.replace("<domain type='kvm'>", "<domain type='qemu'>")
    guest.define()
    cli(host, "tag", "add", "db", "gold")
    return guest.start()


def _override(guest: Guest) -> tuple[float, float, float]:
    """Return the seconds until QEMU has the new limit, and the guest's IOPS before and after."""
    before = _iops(guest)
    began = time.monotonic()
    cli(guest.host, "override", "db", f"io.limit.iops={OVERRIDE}", "--for=1h")
    limit = observe.drives(guest)["vda"]["iops"]
    seconds = time.monotonic() - began
    if limit != OVERRIDE:
        raise LabError(f"after the override, QEMU's limit is {limit} IOPS")
    after = _iops(guest)
    cli(guest.host, "override", "--end", "db")
    return seconds, before, after


def _iops(guest: Guest) -> float:
    first = guest.progress()
    time.sleep(3)
    last = guest.progress()
    return (last.requests - first.requests) / (last.uptime - first.uptime)
