"""Reads and writes host.json, the file that holds the ledger."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from vm_iopolicy.engine import knob_kinds
from vm_iopolicy.engine.ledger_entries import Claim, Entries, Holding, PoolHolding, Record
from vm_iopolicy.engine.transaction import Change
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.hugepages import Pool
from vm_iopolicy.state import disk_full_fallback
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import LEDGER, Paths

VERSION = 1
PARTS = {"claims": dict, "holdings": dict, "journal": list}
MOVE_AWAY = "move the file away"


def stamp(paths: Paths) -> tuple[int, int] | None:
    """Return a value that changes with every write of the ledger."""
    with suppress(FileNotFoundError):
        found = os.stat(disk_full_fallback.locate(paths.in_state(LEDGER)))
        return found.st_ino, found.st_mtime_ns
    return None


def contains(paths: Paths, text: str) -> bool:
    """Return whether the file has this text. That is much faster than parsing it."""
    with suppress(OSError), open(disk_full_fallback.locate(paths.in_state(LEDGER)), "rb") as file:
        return text.encode() in file.read()
    return False


class LedgerFile:
    """The file's entries and journal.

    Holdings and journal steps of a kind that only a newer release knows are hidden from the
    caller, and are written back unchanged.
    """

    def __init__(self, paths: Paths) -> None:
        self._path = paths.in_state(LEDGER)
        self._stored = _read(self._path) or {part: kind() for part, kind in PARTS.items()}
        self._unknown_holdings: dict[str, Record] = {}
        self._unknown_steps: list[Record] = []
        self.entries = Entries({}, {}, {})
        self.journal: list[Change] = []
        try:
            self._parse()
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise Refused(f"{self._path} is damaged: an entry is malformed", MOVE_AWAY) from error

    def write(self, entries: Entries, journal: list[Change]) -> None:
        holdings = {key: holding.as_record() for key, holding in entries.holdings.items()}
        holdings |= {key: pool.as_record() for key, pool in entries.pools.items()}
        record = self._stored | {
            "boot": kernel_files.boot_id(),
            "claims": {uuid: claim.as_record() for uuid, claim in entries.claims.items()},
            "holdings": holdings | self._unknown_holdings,
            "journal": self._unknown_steps + [change.as_record() for change in journal],
        }
        disk_full_fallback.write_record(self._path, VERSION, record)
        self.entries, self.journal = entries, journal

    def remove_drafts(self) -> None:
        """Remove the temporary files of interrupted writes. The caller holds the host's lock."""
        with suppress(FileNotFoundError):
            files.remove_drafts(self._path)

    def _parse(self) -> None:
        for uuid, record in self._stored["claims"].items():
            self.entries.claims[uuid] = Claim.from_record(record)
        for key, record in self._stored["holdings"].items():
            kind = record["knob"][0]
            if kind == Pool.kind:
                self.entries.pools[key] = PoolHolding.from_record(record)
            elif knob_kinds.is_known(kind):
                self.entries.holdings[key] = Holding.from_record(record)
            else:
                self._unknown_holdings[key] = record
        for step in self._stored["journal"]:
            if knob_kinds.is_known(step["knob"][0]):
                knob = knob_kinds.from_record(step["knob"])
                self.journal.append(Change(knob, step["before"], step["after"]))
            else:
                self._unknown_steps.append(step)


def _read(path: str) -> Record | None:
    """Return this boot's ledger. The file of an earlier boot is ignored, even if it is damaged."""
    try:
        record = disk_full_fallback.read_record(path, VERSION)
        if record and not (
            "boot" in record and all(type(record.get(part)) is PARTS[part] for part in PARTS)
        ):
            raise Refused(f"{path} is damaged: a part of it is missing", MOVE_AWAY)
    except Refused:
        if _is_from_earlier_boot(path):
            return None
        raise
    return record if record and record["boot"] == kernel_files.boot_id() else None


def _is_from_earlier_boot(path: str) -> bool:
    """Go by the boot id. The clock can be set, so the file's time counts only without an id."""
    _, has_id, rest = disk_full_fallback.read(path).partition(b'"boot": "')
    boot, is_whole, _ = rest.partition(b'"')
    if has_id and is_whole and b"\0" not in boot:
        return boot != kernel_files.boot_id().encode()
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return os.path.getmtime(disk_full_fallback.locate(path)) < booted
