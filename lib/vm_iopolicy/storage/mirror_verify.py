"""Checks that the two legs of a mirror hold the same data, while a guest writes to both."""

from __future__ import annotations

import time
from collections.abc import Callable

from vm_iopolicy.storage import block_io
from vm_iopolicy.storage.lvm_metadata import CopiedRange
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.units import SECTOR

# Seconds between reads of a chunk that differs. A write reaches one leg before the other.
PAUSES = (0, 0.01, 0.05, 0.1, 0.2, 0.5, 1, 1, 2, 2, 3)


class Differs(Error):
    pass


def compare(old: str, new: str, pair: CopiedRange) -> None:
    """Raise Differs if the range is not the same on both devices."""
    with block_io.opened(old) as source, block_io.opened(new) as copy:
        for at, size in block_io.chunks(0, pair.length):
            sector = differing_sector(
                _reader(source, pair.old + at, size), _reader(copy, pair.new + at, size)
            )
            if sector is not None:
                where = pair.new + at + sector * SECTOR
                raise Differs(f"the copy differs from the original at byte {where} of its volume")


def differing_sector(
    original: Callable[[], bytes],
    copy: Callable[[], bytes],
    sleep: Callable[[float], None] = time.sleep,
) -> int | None:
    """Return the number of a sector that really differs, or None. The guest is not paused.

    A sector passes once both legs have been seen to agree on it. If the guest rewrites a sector too
    often for that, it passes if it keeps changing on both legs, because it then holds no copied
    byte.
    """
    before, copied = original(), copy()
    if before == copied:
        return None
    unconfirmed = {n: 0 for n in range(len(before) // SECTOR) if not _same(n, before, copied)}
    for pause in PAUSES:
        sleep(pause)
        now = original()
        unconfirmed = {n: count for n, count in unconfirmed.items() if not _same(n, now, copied)}
        if not unconfirmed:
            return None
        again = copy()
        unconfirmed = {
            n: count + (not _same(n, before, now) and not _same(n, copied, again))
            for n, count in unconfirmed.items()
            if not _same(n, now, again)
        }
        if not unconfirmed:
            return None
        before, copied = now, again
    return next((n for n, changes in unconfirmed.items() if changes < len(PAUSES) // 2), None)


def _same(sector: int, one: bytes, other: bytes) -> bool:
    part = slice(sector * SECTOR, (sector + 1) * SECTOR)
    return one[part] == other[part]


def _reader(device: block_io.Device, offset: int, length: int) -> Callable[[], bytes]:
    return lambda: bytes(device.read(offset, length))
