"""Checks that the LUN of `migrate --via` is empty, and wipes it after the migration."""

from __future__ import annotations

from vm_iopolicy.host import commands
from vm_iopolicy.storage import block_io, iscsi_initiator, lvm, volumes
from vm_iopolicy.storage.iscsi_initiator import Link
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.units import MIB, round_size

EMPTY_IT = "if none of it is needed, zero it: blkdiscard --zeroout"
STRIDE = 256 * MIB


def examine(link: Link, used: int, sector: int) -> None:
    """Log in, check the LUN quickly, and log out. Raise Error if the LUN is unusable."""
    if iscsi_initiator.is_known(link.target):
        raise Refused(
            f"open-iscsi already has a session with {link.target}, or a record of it",
            "give the migration a target that is used for nothing else; if a killed migrate has "
            f"left the session, run: iscsiadm --mode node --targetname {link.target} --logout",
        )
    try:
        check(iscsi_initiator.log_in(link), used, sector, thoroughly=False)
    finally:
        iscsi_initiator.forget(link.target)


def check(device: str, used: int, sector: int, thoroughly: bool) -> None:
    """Refuse a LUN that is unsuitable or holds data. `thoroughly` reads all that we would write."""
    with block_io.opened(device) as lun:
        size, its_sector = lun.size, lun.sector()
    if size < (needed := volumes.outer_size(used)):
        raise Refused(f"the LUN has {round_size(size)}, and {round_size(needed)} is needed")
    if its_sector != sector:
        raise Refused(f"the LUN has {its_sector}-byte sectors, and the guest's disks {sector}-byte")
    listing = commands.run("wipefs", "--noheadings", "--output=TYPE", device, timeout=None)
    if kinds := sorted(set(listing.split())):
        raise Refused(f"the LUN holds data: {', '.join(kinds)}", EMPTY_IT)
    if (at := block_io.first_data(device, 0, lvm.HEAD + (used if thoroughly else 0))) is not None:
        raise Refused(f"the LUN holds data, near byte {at}", EMPTY_IT)


def wipe(device: str, labels: list[str], used: int) -> None:
    """Zero the LUN if it has one of our PV labels. The label is zeroed last, so a retry works."""
    if block_io.physical_uuid(device) not in [label.replace("-", "") for label in labels]:
        return
    with block_io.opened(device, writable=True) as lun:
        for chunk in block_io.chunks(MIB, lvm.HEAD + used - MIB, STRIDE):
            lun.zero(*chunk)
        lun.flush()
        lun.zero(0, MIB)
        lun.flush()
