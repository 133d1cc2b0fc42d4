"""A lab host: its throttled disk and its guests."""

import ast
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

from tests.lab.domain import Disk
from tests.lab.guest import Guest
from tests.lab.measurement import Measurement, Rates
from tests.lab.product import Product

FILES = "/var/lib/libvirt/images"

REMOVE_GUESTS = f"""
# Suspending all of them first frees the CPU for the rest.
for step in suspend destroy 'undefine --managed-save --snapshots-metadata'; do
    for domain in $(virsh list --all --uuid); do echo "$step $domain"; done | virsh || true
done
test -z "$(virsh list --all --uuid)"
rm -f {FILES}/disk-*
lvremove --yes --autobackup=n --select 'vg_name=lab && lv_name=~^disk-'
"""


class Host(Product):
    def throttle(self, iops: int = 0, bps: int = 0) -> None:
        """Set the speed of /dev/vdb. Zero is no limit."""
        directions = dict.fromkeys(["iops_rd", "iops_wr", "bps_rd", "bps_wr"], 0)
        self.qmp("block_set_io_throttle", device="disk", iops=iops, bps=bps, **directions)

    @contextmanager
    def throttled(self, iops: int = 0, bps: int = 0) -> Iterator[None]:
        disk = next(each for each in self.qmp("query-block") if each["device"] == "disk")
        self.throttle(iops, bps)
        try:
            yield
        finally:
            self.check_alive()
            self.throttle(disk["inserted"]["iops"], disk["inserted"]["bps"])

    def unthrottled(self) -> AbstractContextManager[None]:
        return self.throttled()

    def create_volume_group(self) -> None:
        with self.unthrottled():
            self.run(["vgcreate", "lab", "/dev/vdb"])

    def disk(self, target: str = "vda", backing: str = "lv", size: int = 64, **xml: str) -> Disk:
        """A new disk of `size` MiB on /dev/vdb, backed by an "lv" or a "file"."""
        name = f"disk-{uuid.uuid4().hex[:8]}"
        create = {"lv": self._create_volume, "file": self._create_file}[backing]
        return Disk(target, create(name, size), **xml)

    def guest(
        self,
        name: str,
        workload: str | Mapping[str, str] = "idle",
        *,
        disks: Sequence[Disk | str] = ("vda",),
        define: bool = True,
        **options,
    ) -> Guest:
        """Define a guest, without starting it. A disk given as a target name is a new LV."""
        made = [self.disk(disk) if isinstance(disk, str) else disk for disk in disks]
        guest = Guest(self, name, workload, disks=made, **options)
        return guest.define() if define else guest

    def start_guests(self, guests: Sequence[Guest]) -> None:
        """Quicker than one by one, where each busy guest slows the start of the next."""
        for guest in guests:
            guest.virsh("start", "--paused")
        # A nearly still disk keeps the first guests to boot from taking the CPU from the rest.
        with self.throttled(iops=5):
            for guest in guests:
                guest.virsh("resume")
            for guest in guests:
                guest.progress(timeout=60 * len(guests) + 120)
        for guest in guests:
            guest.wait_for_progress()

    def measure(self, guests: Sequence[Guest], seconds: float, settle: float = 0) -> Measurement:
        names = [guest.name for guest in guests]
        command = ["lab-probe", "measure", str(settle), str(seconds), *names]
        idle, found = ast.literal_eval(self.run(command, timeout=settle + seconds + 60).stdout)
        keys = ["rios", "wios", "rbytes", "wbytes", "rx_bytes", "tx_bytes"]
        rates = {name: Rates(*(found[name][key] for key in keys)) for name in names}
        return Measurement(100 * idle, rates)

    def reset(self) -> None:
        """Remove all guests, their disks and all policy files, and restore the disk's speed."""
        self.run(REMOVE_GUESTS)
        self.remove_all_policies()
        self.throttle(self.hardware.disk_iops, self.hardware.disk_bps)

    def _create_volume(self, name: str, size: int) -> str:
        options = ["--yes", "--zero=n", "--wipesignatures=n", "--autobackup=n", f"--size={size}m"]
        self.run(["lvcreate", *options, "--name", name, "lab"])
        return f"/dev/lab/{name}"

    def _create_file(self, name: str, size: int) -> str:
        with self.unthrottled():
            if self.run(["mountpoint", FILES], check=False).returncode:
                volume = self._create_volume(f"files-{self.name}", 2048)
                # Lazy initialisation would use the disk in the background.
                eager = "lazy_itable_init=0,lazy_journal_init=0,nodiscard"
                self.run(["mkfs.ext4", "-qF", "-N", "1024", "-J", "size=8", "-E", eager, volume])
                self.write("/etc/fstab", f"{volume} {FILES} ext4 noatime 0 0\n")
                self.run(["mount", FILES])
            # Reads of a hole would never reach the disk.
            fill = ["if=/dev/zero", "bs=1M", f"count={size}", "oflag=direct", "conv=fsync"]
            self.run(["dd", *fill, f"of={FILES}/{name}"])
        return f"{FILES}/{name}"
