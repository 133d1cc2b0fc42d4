"""Makes a disk of each kind that `migrate` moves, filled with blocks for the journal workload."""

from contextlib import contextmanager

from tests.lab.harness.datastores import NFS_SETTINGS
from tests.lab.harness.domain import Disk
from tests.lab.harness.observe import cli

IMAGES = "/srv/images"
SHARED = "/mnt/shared"
# The name begins like that of the lab's own volumes, so that the pool stays between tests.
THIN_POOL = "lab/files-thin"
STORAGE_POOL = "images"

MAKE_THIN_POOL = f"""
lvs {THIN_POOL} >/dev/null 2>&1 ||
    lvcreate --yes --autobackup=n --size=256m --chunksize=64k --thinpool {THIN_POOL}
"""
MAKE_STORAGE_POOL = f"""
virsh pool-refresh {STORAGE_POOL} || virsh pool-create-as {STORAGE_POOL} dir --target {IMAGES}
"""


def two_tier(host, domain, name, size, *options):
    made = cli(host, "volume", "create", domain, name, f"{size}M", "--vg", "lab", *options)
    return made.stdout.splitlines()[-1]


def create(kind, hosts, domain, target, size):
    """Make the disk on the first host, and the folder or pool for its copy on the others."""
    host, name = hosts[0], f"{domain}-{target}"
    if kind in ("raw", "qcow2", "overlay", "pool"):
        for each in hosts:
            each.run(["mkdir", "-p", IMAGES])
    if kind in ("thin", "two-tier-thin"):
        for each in hosts:
            each.run(MAKE_THIN_POOL)
    path = f"{SHARED if kind == 'shared' else IMAGES}/{name}"
    match kind:
        case "two-tier":
            path = two_tier(host, domain, target, size)
        case "two-tier-thin":
            path = two_tier(host, domain, target, size, "--thin", THIN_POOL.partition("/")[2])
        case "lv":
            host.disk(target, size=size, name=name)
            path = f"/dev/lab/{name}"
        case "thin":
            host.run(["lvcreate", "--yes", f"--virtualsize={size}m", f"--name={name}", THIN_POOL])
            path = f"/dev/lab/{name}"
        case _:
            host.run(["truncate", f"--size={size}M", path])
    host.stamp(path)
    match kind:
        case "qcow2":
            host.run(f"qemu-img convert -f raw -O qcow2 {path} {path}.qcow2; rm {path}")
            return Disk(target, f"{path}.qcow2", format="qcow2")
        case "overlay":
            base = f"{IMAGES}/base-{name}"
            # A migration never deletes a base, so an earlier test may have left one.
            for each in hosts:
                each.run(["rm", "-f", base])
            host.run(f"mv {path} {base}; qemu-img create -f qcow2 -F raw -b {base} {path}.qcow2")
            return Disk(target, f"{path}.qcow2", format="qcow2")
        case "pool":
            for each in hosts:
                each.run(MAKE_STORAGE_POOL)
            return Disk(target, path, pool=STORAGE_POOL)
    return Disk(target, path)


def audit(guest, disk):
    """Audit a disk that the guest has stopped writing to."""
    host = guest.host
    if disk.format == "raw":
        return host.audit(disk.source)
    if guest.state() == "running":
        # QEMU writes out its cached metadata when it stops the guest.
        guest.virsh("suspend")
        guest.virsh("resume")
    host.run(["qemu-img", "convert", "--force-share", "-f", disk.format, disk.source, "/srv/audit"])
    return host.audit("/srv/audit")


@contextmanager
def shared_folder(hosts):
    """The last host serves `SHARED` over NFS, because a third emulator would slow all three."""
    server = hosts[-1]
    server.write("/etc/nfs.conf.d/lab.conf", NFS_SETTINGS)
    server.write("/etc/exports", "/srv/export 192.0.2.0/24(rw,no_root_squash,no_subtree_check)\n")
    server.run("rm -rf /srv/export; mkdir /srv/export; systemctl start nfs-server")
    source = f"192.0.2.{server.hardware.number}:/srv/export"
    for host in hosts:
        host.run(f"mkdir -p {SHARED}; mount -t nfs4 {source} {SHARED}")
    try:
        yield
    finally:
        for host in hosts:
            host.run(f"virsh list --name | xargs -r -n1 virsh destroy; umount {SHARED}")
        server.run(["systemctl", "stop", "nfs-server"])
