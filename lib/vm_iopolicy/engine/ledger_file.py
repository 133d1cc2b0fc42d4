"""The file that holds the ledger."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from vm_iopolicy.host import kernel
from vm_iopolicy.state import overflow
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import LEDGER, Paths

VERSION = 1
PARTS = {"claims": dict, "holdings": dict, "journal": list}

Record = dict[str, Any]


def stamp(paths: Paths) -> tuple[int, int] | None:
    """Return a value that changes with every write of the ledger."""
    with suppress(FileNotFoundError):
        found = os.stat(overflow.locate(paths.in_state(LEDGER)))
        return found.st_ino, found.st_mtime_ns
    return None


class LedgerFile:
    """Hides what only a newer release knows from its caller, and writes that back unchanged."""

    def __init__(self, paths: Paths, is_known: Callable[[Record], bool]) -> None:
        """`is_known` is asked about each holding and each step of the journal."""
        self._path = paths.in_state(LEDGER)
        self._stored = _read(self._path) or {part: kind() for part, kind in PARTS.items()}
        holdings, journal = self._stored["holdings"], self._stored["journal"]
        self.claims: Record = self._stored["claims"]
        self.holdings: Record = {key: each for key, each in holdings.items() if is_known(each)}
        self.journal: list[Record] = [step for step in journal if is_known(step)]
        self._other_holdings = {key: holdings[key] for key in holdings if key not in self.holdings}
        self._other_steps = [step for step in journal if not is_known(step)]

    def write(self, claims: Record, holdings: Record, journal: list[Record]) -> None:
        record = self._stored | {
            "boot": kernel.boot_id(),
            "claims": claims,
            "holdings": holdings | self._other_holdings,
            "journal": self._other_steps + journal,
        }
        overflow.write_record(self._path, VERSION, record)
        self.journal = journal

    def remove_drafts(self) -> None:
        """Only for the holder of the host's lock."""
        with suppress(FileNotFoundError):
            files.remove_drafts(self._path)


def _read(path: str) -> Record | None:
    """An earlier boot's ledger is void, so it does not matter whether it can be read."""
    try:
        record = overflow.read_record(path, VERSION)
        if record and not (
            "boot" in record and all(type(record.get(part)) is PARTS[part] for part in PARTS)
        ):
            raise Refused(f"{path} is damaged: a part of it is missing", "move the file away")
    except Refused:
        if _is_from_earlier_boot(path):
            return None
        raise
    return record if record and record["boot"] == kernel.boot_id() else None


def _is_from_earlier_boot(path: str) -> bool:
    """The file's time decides only if its boot id is lost, because clocks can be set."""
    _, has_id, rest = overflow.read(path).partition(b'"boot": "')
    boot, is_whole, _ = rest.partition(b'"')
    if has_id and is_whole and b"\0" not in boot:
        return boot != kernel.boot_id().encode()
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return os.path.getmtime(overflow.locate(path)) < booted
