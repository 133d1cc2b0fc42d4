"""The entries of the ledger, and their form in its JSON file.

An entry is never changed in place: a change replaces it. Each entry keeps the fields that only a
newer release knows in `unknown`, and writes them back.
"""

from __future__ import annotations

from collections.abc import Mapping

from vm_iopolicy.engine import knob_kinds
from vm_iopolicy.host.hugepages import Pool
from vm_iopolicy.host.processes import Process
from vm_iopolicy.util.knob import Knob, Value
from vm_iopolicy.util.light_typing import Any, NamedTuple

Record = dict[str, Any]
Pages = Mapping[int, Mapping[int, int]]  # Numbers of hugepages, by page size and NUMA node.


class Claim(NamedTuple):
    """A domain that is running or starting, and for which something is held on the host."""

    name: str
    process: Process | None  # None until QEMU runs, and always under Xen.
    pid_file: str | None
    since: float  # Seconds after boot.
    pages: Pages
    unknown: Mapping[str, Any] = {}

    @classmethod
    def from_record(cls, record: Record) -> Claim:
        rest = dict(record)
        process = rest.pop("process")
        pages = {
            int(size): {int(node): count for node, count in by_node.items()}
            for size, by_node in rest.pop("pages").items()
        }
        return cls(
            name=rest.pop("name"),
            process=Process(*process) if process else None,
            pid_file=rest.pop("pid_file"),
            since=rest.pop("since"),
            pages=pages,
            unknown=rest,
        )

    def as_record(self) -> Record:
        return {
            "name": self.name,
            "process": list(self.process) if self.process else None,
            "pid_file": self.pid_file,
            "since": self.since,
            "pages": {
                str(size): {str(node): count for node, count in by_node.items()}
                for size, by_node in self.pages.items()
            },
            **self.unknown,
        }


class Holding(NamedTuple):
    """A knob that is set for some domains, with the value that it had before."""

    knob_record: list[str]
    original: Value
    written: Value
    requested: Mapping[str, Value] = {}  # Each domain's target value, by the key of its claim.
    changed_at: float = 0  # Seconds after boot. 0 if the knob already had the value.
    unknown: Mapping[str, Any] = {}

    @classmethod
    def from_record(cls, record: Record) -> Holding:
        rest = dict(record)
        return cls(
            knob_record=rest.pop("knob"),
            original=rest.pop("original"),
            written=rest.pop("written"),
            requested=rest.pop("wants"),
            changed_at=rest.pop("at", 0),
            unknown=rest,
        )

    def as_record(self) -> Record:
        return {
            "knob": self.knob_record,
            "original": self.original,
            "wants": self.requested,
            "at": self.changed_at,
            "written": self.written,
            **self.unknown,
        }

    @property
    def kind(self) -> str:
        return self.knob_record[0]

    @property
    def knob(self) -> Knob:
        return knob_kinds.from_record(self.knob_record)

    def with_request(self, uuid: str, value: Value) -> Holding:
        requested = {**self.requested, uuid: value}
        written = self.knob.merge(value, list(requested.values()))
        return self._replace(requested=requested, written=written)

    def without_request(self, uuid: str) -> Holding:
        return self._replace(requested={key: v for key, v in self.requested.items() if key != uuid})

    def due(self) -> Value:
        """Return the value for the domains that are left, or the original if none is left."""
        if not self.requested:
            return self.original
        return self.knob.merge(self.written, list(self.requested.values()))

    def is_stale(self) -> bool:
        """Return whether the knob still has the value of a domain that no longer asks for it."""
        return not self.requested or self.due() != self.written


class PoolHolding(NamedTuple):
    """A hugepage pool that has been resized. The claims say which domains need its pages."""

    node: int
    page_size: int
    original: int  # The administrator's number of pages.
    written: int
    least: int | None = None  # The lowest number that the administrator has been seen to set.
    recount: bool = False  # Whether the pool may now be larger than it has to be.
    unknown: Mapping[str, Any] = {}

    @classmethod
    def from_record(cls, record: Record) -> PoolHolding:
        rest = dict(record)
        _, node, page_size = rest.pop("knob")
        return cls(
            node=int(node),
            page_size=int(page_size),
            original=rest.pop("original"),
            written=rest.pop("written"),
            least=rest.pop("least", None),
            recount=rest.pop("recount", False),
            unknown=rest,
        )

    def as_record(self) -> Record:
        record = {"knob": self.knob.as_record(), "original": self.original, "written": self.written}
        # Release 0.4.0 looks at whether these two fields are present.
        if self.least is not None:
            record["least"] = self.least
        if self.recount:
            record["recount"] = True
        return {**record, **self.unknown}

    @property
    def knob(self) -> Pool:
        return Pool(str(self.node), str(self.page_size))


class Entries(NamedTuple):
    """All entries of the ledger."""

    claims: dict[str, Claim]  # By `Guest.uuid`.
    holdings: dict[str, Holding]  # By `Knob.key`, in the order in which the knobs were first set.
    pools: dict[str, PoolHolding]  # By `Knob.key`.

    def copy(self) -> Entries:
        return Entries(dict(self.claims), dict(self.holdings), dict(self.pools))

    def claimed_page_sizes(self) -> set[int]:
        return {size for claim in self.claims.values() for size in claim.pages}
