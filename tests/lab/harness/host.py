"""A libvirt host and its guests."""

import ast
from collections.abc import Mapping, Sequence

from tests.lab.harness.domain import Disk
from tests.lab.harness.guest import Guest
from tests.lab.harness.measurement import Measurement, Rates
from tests.lab.harness.storage import Storage

FILES = "/var/lib/libvirt/images"

REMOVE_GUESTS = f"""
# Suspending all of them first frees the CPU for the rest.
for step in suspend destroy 'undefine --managed-save --snapshots-metadata --nvram'; do
    for domain in $(virsh list --all --uuid); do echo "$step $domain"; done | virsh || true
done
test -z "$(virsh list --all --uuid)"
rm -f {FILES}/disk-*
lvremove --yes --autobackup=n --select 'vg_name=lab && lv_name=~^disk-'
"""


class Host(Storage):
    files = FILES

    def disk(
        self, target: str = "vda", backing: str = "lv", size: int = 64, name: str = "", **xml: str
    ) -> Disk:
        """A new disk of `size` MiB on /dev/vdb, backed by an "lv" or a "file"."""
        return Disk(target, self._create_backing(backing, size, name), **xml)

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
        """Start the guests together. One by one, each busy guest would slow the next start."""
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

    def finish_boot(self) -> None:
        again = self.has_booted()
        super().finish_boot()
        if again:
            # libvirt serves no client until it has started its autostart guests.
            self.run(["virsh", "list"], check=False, timeout=900)

    def reset(self) -> None:
        """Remove all guests, their disks and all policy files, and restore the disk's speed."""
        self.run(REMOVE_GUESTS)
        self.remove_all_policies()
        self.throttle(self.hardware.disk_iops, self.hardware.disk_bps)
