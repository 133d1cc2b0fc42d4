"""A guest that writes numbered blocks to its disks, and what its migrations leave behind."""

import json
from concurrent.futures import ThreadPoolExecutor
from string import ascii_lowercase

from tests.lab.harness import guest_storage
from tests.lab.harness.storage import Audit
from tests.lab.harness.xen_config import XenDisk
from tests.lab.harness.xen_host import XenHost

TARGET = "iqn.2026-12.invalid.lab:scratch"
LUN = "/dev/lab/lun"
SECRETS = "/root/via-secrets"
PASSWORD = "a-secret-of-the-lab"
VIA = ("--via", f"iscsi://host3/{TARGET}/0", "--via-secrets", SECRETS)

# Each line is something that only a migration makes.
LEFTOVERS = """
ls -d /var/lib/vm-iopolicy/migrations/* /var/lib/vm-iopolicy/barred/* \
    /run/vm-iopolicy/export-* /run/vm-iopolicy/mirror-throttle \
    /sys/class/iscsi_session/* /sys/kernel/config/target/iscsi/iqn* \
    /sys/kernel/config/target/core/*/vm* /var/lib/iscsi/nodes/* /etc/iscsi/nodes/* \
    /sys/class/net/vmio* /run/libvirt/vmio-* /sys/kernel/tracing/instances/* \
    /srv/images/.[!.]* /srv/export/.[!.]* \
    /etc/xen/.*.migrating 2>/dev/null || true
grep -h -e pvmove -e vmiopolicy /sys/block/dm-*/dm/name 2>/dev/null || true
"""
GUEST_DATA = """
lvs --noheadings --options lv_name --select 'lv_name!~^files-' lab
cat /sys/block/dm-*/dm/name 2>/dev/null | grep -v ^lab-files || true
ls /etc/libvirt/qemu/*.xml /etc/xen/*.cfg /etc/xen/auto/* /var/lib/vm-iopolicy/travelled/* \
    /srv/images/mover* /var/lib/libvirt/qemu/nvram/* /var/lib/libvirt/swtpm/*/*/* \
    2>/dev/null || true
"""

CLEAR = "import rtslib_fb; rtslib_fb.RTSRoot().clear_existing(confirm=True)"
SCRUB = r"""
systemctl kill --signal=KILL 'vm-iopolicy-migrate-*' || true
pkill --signal KILL --full 'vm-iopolicy [p]eer' || true
if [ -n "$(ls /sys/class/iscsi_session 2>/dev/null)" ]; then iscsiadm --mode=session --logout; fi
for name in $(cat /sys/block/dm-*/dm/name 2>/dev/null | grep 'pvmove0$'); do
    dmsetup wipe_table --force --noflush --nolockfs "$name"
done
for name in $(dmsetup info -c --noheadings -o name --select suspended=Suspended); do
    dmsetup resume "$name" || true
done
for name in $(virsh list --name 2>/dev/null); do virsh destroy "$name" || true; done
for id in $(xl list 2>/dev/null | awk 'NR > 2 { print $(NF - 4) }'); do xl destroy "$id"; done
if [ -d /sys/kernel/config/target/iscsi ]; then
    python3 -c 'import rtslib_fb; rtslib_fb.RTSRoot().clear_existing(confirm=True)'
fi
for round in 1 2 3; do
    for name in $(cat /sys/block/dm-*/dm/name 2>/dev/null | grep -e ^vm -e ^bad); do
        dmsetup remove "$name" 2>/dev/null || true
    done
done
for link in $(ls /sys/class/net | grep ^vmio); do ip link delete "$link"; done
rmdir /sys/kernel/tracing/instances/* 2>/dev/null || true
rm -rf /run/libvirt/vmio-* /var/lib/libvirt/qemu/nvram/* /var/lib/libvirt/swtpm/*
find /srv/images -mindepth 1 -delete 2>/dev/null || true
for folder in migrations barred travelled; do rm -rf /var/lib/vm-iopolicy/$folder; done
rm -rf /run/vm-iopolicy /var/lib/iscsi/nodes/* /etc/iscsi/nodes/* /etc/xen/.*.migrating
lvremove --yes --force --autobackup=n --select 'lv_name!~^files-' lab
"""

EXPORT = f"""
import rtslib_fb as lio
store = lio.BlockStorageObject("scratch", dev="{LUN}")
group = lio.TPG(lio.Target(lio.FabricModule("iscsi"), "{TARGET}"), 1)
lio.LUN(group, 0, store)
for name, value in dict(authentication=1, generate_node_acls=1, demo_mode_write_protect=0).items():
    group.set_attribute(name, str(value))
group.chap_userid, group.chap_password = "lab", "{PASSWORD}"
lio.NetworkPortal(group, "0.0.0.0", 3260)
group.enable = True
"""


def on_each(hosts, function):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(function, hosts))


def leftovers(host):
    """List the records, sessions and devices that exist only during a migration."""
    return host.run(LEFTOVERS).stdout.split()


def guest_data(host):
    """List the volumes, images, definitions and migrated policies of the host's guests."""
    return host.run(GUEST_DATA).stdout.split()


def scrub(host):
    """Remove the guests, volumes and iSCSI state of an earlier test, without using the product."""
    if leftovers(host) or guest_data(host):
        host.run(SCRUB)


def export_lun(server, hosts, size=512):
    """Export an empty LUN from the storage server, and give the hosts its CHAP secret."""
    server.run(["mkdir", "-p", "/etc/rtslib-fb-target"])
    server.run(["python3", "-c", CLEAR])
    server.run(f"[ ! -e {LUN} ] || lvremove --yes {LUN}; lvcreate --yes -L {size}m -n lun lab")
    server.run(["python3", "-c", EXPORT])
    server.run(["blkdiscard", "--force", "--zeroout", LUN])
    for host in hosts:
        auth = "node.session.auth."
        host.write(SECRETS, f"{auth}username = lab\n{auth}password = {PASSWORD}\n", 0o600)


class WritingGuest:
    """A guest that runs the `journal` workload. `host` is where it is now."""

    def __init__(self, hosts, name="mover", kinds=("two-tier",), size=32, others=(), **options):
        """It has a disk of each of the `kinds` in guest_storage.py. It leaves `others` alone."""
        self.hosts, self.name, host = hosts, name, hosts[0]
        is_xen = isinstance(host, XenHost)
        targets = (f"{'xvd' if is_xen else 'vd'}{letter}" for letter in ascii_lowercase)
        self.disks = {
            target: guest_storage.create(kind, hosts, name, target, size)
            for kind, target in zip(kinds, targets, strict=False)
        }
        self.paths = {target: disk.source for target, disk in self.disks.items()}
        made = [XenDisk(*pair) for pair in self.paths.items()] if is_xen else self.disks.values()
        self.guest = host.guest(name, disks=[*made, *others], **options)
        self.boot = None
        self.errors = 0  # The failed requests that the guest is known to have seen.

    @property
    def host(self):
        return self.guest.host

    @property
    def other(self):
        return self.hosts[self.hosts[0] is self.host]

    def start(self):
        self.guest.start()
        return self.write()

    def write(self):
        for target in self.paths:
            self.guest.work("journal", target)
        self.boot = self.guest.wait_for_progress().boot
        return self

    def migrate(self, *flags, expect=0):
        """Migrate the guest to the other host, and return the result that --json prints."""
        command = ["vm-iopolicy", "migrate", "--json", *flags, self.name, self.other.name]
        done = self.host.run(command, check=False, timeout=3000)
        assert done.returncode == expect, done.stdout + done.stderr
        (result,) = json.loads(done.stdout)["migrations"]
        if result["outcome"] == "moved":
            self.guest.host = self.other
        return result

    def audit(self, target):
        return guest_storage.audit(self.guest, self.disks[target])

    def check(self):
        """Stop the writes. Check for a reboot, a new I/O error, and a lost or damaged write."""
        self.guest.wait_for_progress()
        for target in self.paths:
            self.guest.work("idle", target)
        now = self.guest.progress()
        for target in self.paths:
            assert self.audit(target) == Audit(now.devices[target].requests, [])
        assert (now.boot, now.errors) == (self.boot, self.errors)
        return now

    def check_tidy(self):
        """Check that the migration has left nothing, and that the other host has no copy."""
        left, data = on_each(self.hosts, leftovers), guest_data(self.other)
        assert (left, data) == ([[], []], []), (left, data)
