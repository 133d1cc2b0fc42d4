"""A Xen host and its guests."""

from collections.abc import Mapping, Sequence

from tests.lab.harness import xen_measurement
from tests.lab.harness.measurement import Measurement
from tests.lab.harness.storage import Storage
from tests.lab.harness.xen_config import XenDisk
from tests.lab.harness.xen_guest import AUTO, SAVED, XenGuest
from tests.lab.harness.xen_image import GUEST_INITRD, PACKED_GUEST_KERNEL

FILES = "/srv/xen"

REMOVE_GUESTS = f"""
if systemctl --quiet is-active libvirtd.service libvirtd.socket; then
    for step in destroy 'undefine --managed-save'; do
        for domain in $(virsh list --all --name | grep -vx Domain-0); do
            echo "$step $domain"
        done | virsh || true
    done
    systemctl stop libvirtd.service 'libvirtd*.socket'
fi
domains() {{ xl list | awk 'NR > 2 {{ print $(NF - 4) }}'; }}
# Pausing all of them first frees the CPU for the rest.
for step in pause destroy; do
    for domain in $(domains); do xl $step $domain || true; done
done
test -z "$(domains)"
rm -rf /etc/xen/*.cfg {AUTO}/* /var/lib/xen/save/* {SAVED}
losetup --detach-all
[ ! -d {FILES} ] || find {FILES} -mindepth 1 -name lost+found -prune -o ! -type d -exec rm {{}} +
udevadm settle
lvremove --yes --autobackup=n --select 'vg_name=lab && lv_name!~^files-'
systemctl start xendomains
"""

INSTALL_KERNEL = f"""
root=$(mktemp -d)
mkdir -p "$root/boot/grub"
cp {PACKED_GUEST_KERNEL} {GUEST_INITRD} "$root/boot"
cat >"$root/boot/grub/menu.lst"
mkfs.ext4 -qF -O ^has_journal -E nodiscard -d "$root" "$1"
rm -r "$root"
"""


class XenHost(Storage):
    files = FILES

    def disk(
        self,
        vdev: str = "xvda2",
        backing: str = "lv",
        size: int = 64,
        spec: str = "",
        name: str = "",
    ) -> XenDisk:
        """A new "lv" or "file" of `size` MiB on /dev/vdb. `spec` can use {path} and {vdev}."""
        return XenDisk(vdev, self._create_backing(backing, size, name), spec)

    def guest(
        self,
        name: str,
        workload: str | Mapping[str, str] = "idle",
        *,
        disks: Sequence[XenDisk | str] = ("xvda2",),
        define: bool = True,
        **options,
    ) -> XenGuest:
        """Write a guest's file, without starting it. A disk given as a vdev is a new LV."""
        volumes = [f"{name}-disk{index or ''}" for index in range(len(disks))]
        made = [
            self.disk(disk, name=volume) if isinstance(disk, str) else disk
            for disk, volume in zip(disks, volumes, strict=True)
        ]
        guest = XenGuest(self, name, workload, disks=made, **options)
        if options.get("pygrub"):
            self._make_bootable(made[0], guest.kernel_arguments)
        return guest.define() if define else guest

    def start_guests(self, guests: Sequence[XenGuest]) -> None:
        """Start the guests together. One by one, each busy guest would slow the next start."""
        # A nearly still disk keeps the first guests to boot from taking the CPU from the rest.
        with self.throttled(iops=5):
            for guest in guests:
                guest.create(wait=False)
            for guest in guests:
                guest.progress(timeout=60 * len(guests) + 120)
        for guest in guests:
            guest.wait_for_progress()

    def measure(self, guests: Sequence[XenGuest], seconds: float, settle: float = 0) -> Measurement:
        return xen_measurement.measure(self, guests, seconds, settle)

    def reset(self) -> None:
        """Remove all guests, their files, their disks and all policy files; restore the speed."""
        self.throttle()
        self.run(REMOVE_GUESTS)
        self.remove_all_policies()
        self.throttle(self.hardware.disk_iops, self.hardware.disk_bps)

    def _make_bootable(self, disk: XenDisk, arguments: str) -> None:
        menu = ["default 0", "timeout 0", "title lab", "root (hd0,0)"]
        menu += [f"kernel {PACKED_GUEST_KERNEL} {arguments}", f"initrd {GUEST_INITRD}", ""]
        with self.unthrottled():
            self.run(["sh", "-ec", INSTALL_KERNEL, "sh", disk.path], stdin="\n".join(menu))
