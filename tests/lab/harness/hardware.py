"""The hardware of an emulated host."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field

NUMBERS = (1, 2, 3)


@dataclass(frozen=True)
class Hardware:
    cpus: int = 1
    memory: int = 4096
    numa_nodes: int = 1
    disk_iops: int = 100
    disk_bps: int = 0
    # Otherwise /dev/vdb is shared with the hosts in sibling directories.
    own_disk: bool = False
    # What Xen's PVH guests need: a newer emulator, and one more CPU, which dom0 keeps off.
    pvh: bool = False
    # The CPU has instructions for AES-GCM, as every server's has. Without them, ssh sends 8 MB/s.
    aes: bool = False
    # Names from tests/devices/models.py. Each is a further disk, with that name as its serial.
    modelled: Sequence[str] = ()
    number: int = 1
    uuid: str = field(default_factory=lambda: str(uuid.uuid4()))

    @property
    def disk(self) -> str:
        """The path of the file behind /dev/vdb, relative to the host's directory."""
        return "disk.img" if self.own_disk else "../disk.img"

    @property
    def peers(self) -> list[int]:
        """The hosts to which this one has a link, whether or not they exist."""
        return [number for number in NUMBERS if number != self.number]
