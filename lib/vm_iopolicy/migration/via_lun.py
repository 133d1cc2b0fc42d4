"""Checks that the LUN of `migrate --via` is empty, and wipes it after the migration."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any

from vm_iopolicy.host import commands, kernel_files
from vm_iopolicy.migration import journal as journals
from vm_iopolicy.storage import block_io, iscsi_initiator, lvm, lvm_label, volumes
from vm_iopolicy.storage.iscsi_initiator import Link
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import RUN_DIR, Paths, file_name
from vm_iopolicy.util.units import MIB, round_size

EMPTY_IT = "if none of it is needed, zero it: blkdiscard --zeroout"
STRIDE = 256 * MIB


def examine(paths: Paths, via: list[Any], used: int, sector: int) -> None:
    """Log in, check the LUN quickly, and log out. Raise Error if the LUN is unusable.

    No journal exists yet, so a file in /run tells the next preflight that the session is ours.
    """
    link = Link(*via)
    target, key = link.target, file_name(link.target)
    marker = kernel_files.path(f"{RUN_DIR}/preflight-session-{key}")
    with files.Lock(paths.in_state("locks", "luns", key)):
        journals.check_lun_is_free(paths, via)
        has_session = bool(iscsi_initiator.session(target))
        # Reading from a session whose link is down would block.
        may_reuse = os.path.exists(marker) and not iscsi_initiator.is_failing(target)
        if iscsi_initiator.has_foreign_record(target) or (has_session and not may_reuse):
            raise Refused(
                f"open-iscsi already has a session with {target}, or a record of it",
                "give the migration a target that is used for nothing else; if nothing uses this "
                f"one, run iscsiadm --mode node --targetname {target} with --logout, and then "
                "with --op delete",
            )
        if has_session:
            # A killed preflight has left the session. It stays if somebody has filled the LUN.
            check(iscsi_initiator.log_in(link), used, sector)
            iscsi_initiator.forget(target)
        files.write_atomically(marker, b"")
        try:
            check(iscsi_initiator.log_in(link), used, sector)
        finally:
            iscsi_initiator.forget(target)
            files.remove(marker)


def check(device: str, used: int, sector: int) -> None:
    """Refuse a LUN that is unsuitable, or that has a signature or data at its start."""
    with block_io.opened(device) as lun:
        size, its_sector = lun.size, lun.sector()
    if size < (needed := volumes.outer_size(used)):
        raise Refused(f"the LUN has {round_size(size)}, and {round_size(needed)} is needed")
    if its_sector != sector:
        raise Refused(f"the LUN has {its_sector}-byte sectors, and the guest's disks {sector}-byte")
    listing = commands.run("wipefs", "--noheadings", "--output=TYPE", device, timeout=None)
    if kinds := sorted(set(listing.split())):
        raise Refused(f"the LUN holds data: {', '.join(kinds)}", EMPTY_IT)
    _refuse_data(device, 0, lvm.HEAD)


def check_all(device: str, used: int, sector: int, report: Callable[[int, int], None]) -> None:
    """Also read all that we would write. `report` takes the bytes that are done and the total."""
    check(device, used, sector)
    for offset, length in block_io.chunks(0, used, STRIDE):
        _refuse_data(device, lvm.HEAD + offset, length)
        report(offset + length, used)
    # Another host may have started to use the LUN meanwhile.
    check(device, used, sector)


def wipe(device: str, labels: list[str], used: int) -> Iterator[tuple[int, int]]:
    """Zero the LUN if it has one of our PV labels, and yield the bytes done and the total.

    The label is zeroed last, so a retry works.
    """
    if lvm_label.physical_uuid(device) not in [label.replace("-", "") for label in labels]:
        return
    with block_io.opened(device, writable=True) as lun:
        for offset, length in block_io.chunks(MIB, lvm.HEAD + used - MIB, STRIDE):
            lun.zero(offset, length)
            yield offset + length, lvm.HEAD + used
        lun.flush()
        lun.zero(0, MIB)
        lun.flush()


def _refuse_data(device: str, offset: int, length: int) -> None:
    if (at := block_io.first_data(device, offset, length)) is not None:
        raise Refused(f"the LUN holds data, near byte {at}", EMPTY_IT)
