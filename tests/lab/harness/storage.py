"""A host's throttled disk, and the volumes and files on it that guests use."""

import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from tests.lab.harness.product import Product


@dataclass(frozen=True)
class Audit:
    """The number of the last journal write on a disk, and up to ten of its damaged blocks."""

    highest: int
    bad: list[str]


class Storage(Product):
    # The mount point of the file system for guests' image files.
    files: str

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

    def stamp(self, path: str) -> None:
        """Fill a disk with valid blocks that no write of the `journal` workload has reached."""
        self.run(["lab-journal", "stamp", path])

    def audit(self, path: str) -> Audit:
        """Check a stamped disk against the writes of a `journal` workload that has stopped."""
        highest, *bad = self.run(["lab-journal", "audit", path]).stdout.splitlines()
        return Audit(int(highest), bad)

    def has_booted(self) -> bool:
        return (self.directory / "booted").exists()

    def finish_boot(self) -> None:
        super().finish_boot()
        if not self.has_booted() and (self.hardware.own_disk or self.hardware.number == 1):
            with self.unthrottled():
                self.run(["vgcreate", "lab", "/dev/vdb"])
            # A test may pull the plug at once.
            self.run(["sync"])
        (self.directory / "booted").touch()

    def _create_backing(self, backing: str, size: int, name: str = "") -> str:
        create = {"lv": self._create_volume, "file": self._create_file}[backing]
        return create(name or f"disk-{uuid.uuid4().hex[:8]}", size)

    def _create_volume(self, name: str, size: int) -> str:
        options = ["--yes", "--zero=n", "--wipesignatures=n", "--autobackup=n", f"--size={size}m"]
        self.run(["lvcreate", *options, "--name", name, "lab"])
        return f"/dev/lab/{name}"

    def _create_file(self, name: str, size: int) -> str:
        with self.unthrottled():
            if self.run(["mountpoint", self.files], check=False).returncode:
                volume = self._create_volume(f"files-{self.name}", 2048)
                # Lazy initialisation would use the disk in the background.
                eager = "lazy_itable_init=0,lazy_journal_init=0,nodiscard"
                self.run(["mkfs.ext4", "-qF", "-N", "1024", "-J", "size=8", "-E", eager, volume])
                self.write("/etc/fstab", f"{volume} {self.files} ext4 noatime 0 0\n")
                self.run(["mount", self.files])
            # Reads of a hole would never reach the disk.
            fill = ["if=/dev/zero", "bs=1M", f"count={size}", "oflag=direct", "conv=fsync"]
            self.run(["dd", *fill, f"of={self.files}/{name}"])
        return f"{self.files}/{name}"
