"""Stores each disk's measured speed, as iocost's six coefficients, under the disk's identity."""

from __future__ import annotations

from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from vm_iopolicy.host.block.disks import Disk
    from vm_iopolicy.util.paths import Paths

KEYS = ("rbps", "rseqiops", "rrandiops", "wbps", "wseqiops", "wrandiops")
PAGE = 4096  # iocost's page size, which is the same on every architecture.
FOLDER = "models"
VERSION = 1
LONGEST_NAME = 200
FREE_BYTES = 10**15  # A bandwidth so high that a request's size costs nothing.


def load(paths: Paths, disk: Disk) -> dict[str, int] | None:
    """Return the disk's model, or None if the disk was never measured."""
    path = record_path(paths, disk)
    record = files.read_record(path, VERSION)
    if record is None or record.get("identity") != disk.identity:
        return None
    model = record.get("model")
    # The kernel takes a missing or zero coefficient as free I/O, or fills in a very slow default.
    if not isinstance(model, dict) or not all(_is_rate(model.get(key)) for key in KEYS):
        raise Refused(
            f"{path} is damaged: it needs positive numbers for {', '.join(KEYS)}",
            f"run: vm-iopolicy calibrate {disk.name}",
        )
    return {key: model[key] for key in KEYS}


def save(paths: Paths, disk: Disk, model: dict[str, int]) -> None:
    record = {"identity": disk.identity, "model": {key: model[key] for key in KEYS}}
    files.write_record(record_path(paths, disk), VERSION, record)


def small_requests(model: dict[str, int]) -> int:
    """Return how many small random requests a second the disk can serve in either direction."""
    return min(model["rrandiops"], model["wrandiops"])


def by_count(model: dict[str, int]) -> dict[str, int]:
    """Return a model in which every request costs the same, at the faster direction's rate."""
    rate = max(model["rrandiops"], model["wrandiops"])
    return {key: FREE_BYTES if key.endswith("bps") else rate for key in KEYS}


def record_path(paths: Paths, disk: Disk) -> str:
    name = "".join(
        c if c.isascii() and (c.isalnum() or c in "-_.:") else f"%{ord(c):02x}"
        for c in disk.identity
    )
    if len(name) > LONGEST_NAME:
        import hashlib

        name = hashlib.sha256(name.encode()).hexdigest()
    return paths.in_state(FOLDER, f"{name}.json")


def _is_rate(value: object) -> bool:
    return type(value) is int and value > 0
