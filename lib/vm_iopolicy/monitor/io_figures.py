"""Computes the totals, the latency and each user's share of the I/O on a disk or a datastore."""

from __future__ import annotations

from collections.abc import Collection

from vm_iopolicy.host.block.io_counters import AMOUNTS, Counts, latency


def shares(used: dict[str, Counts]) -> dict[str, float]:
    """Return the mean of each consumer's fraction of the requests and its fraction of the bytes.

    Either figure alone would hide a guest with many small requests, or one with few large ones.
    """
    by_requests, by_size = (
        fractions({instance: of(each) for instance, each in used.items()})
        for of in (requests, size)
    )
    return fractions({instance: by_requests[instance] + by_size[instance] for instance in used})


def fractions(amounts: dict[str, float]) -> dict[str, float]:
    whole = sum(amounts.values()) or 1
    return {instance: amount / whole for instance, amount in amounts.items()}


def total(parts: Collection[Counts]) -> Counts:
    return {key: sum(each[key] for each in parts) for key in AMOUNTS}


def requests(counts: Counts) -> float:
    return counts.get("reads", 0) + counts.get("writes", 0)


def size(counts: Counts) -> float:
    return counts.get("read_bytes", 0) + counts.get("write_bytes", 0)


def latency_ms(parts: Collection[Counts]) -> float | None:
    seconds = latency(parts)
    return None if seconds is None else round(1000 * seconds, 3)


def percent(part: float | None) -> float | None:
    return None if part is None else round(100 * min(1, part), 1)
