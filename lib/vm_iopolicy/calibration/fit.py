"""From measured rates to iocost's coefficients.

The kernel (calc_lcoefs in blk-iocost.c) charges each request that reaches the disk

    max(1 / iops - page, 0) + pages * page        where page = 4096 / bps

so a measured bandwidth taken as bps would charge large requests twice.
"""

from __future__ import annotations

from typing import NamedTuple

from vm_iopolicy.host.block.cost_models import PAGE

# Weights bite only while the queue stands in iocost, and not in the disk.
SHARE_OF_CAPACITY = 0.96
# A disk limited by requests alone would fit to infinite bps. This costs large I/O half a percent.
HIGHEST_BPS_FACTOR = 200


class Rate(NamedTuple):
    """Per second, as the disk counts them: after any splitting and merging."""

    requests: float
    bytes: float


class Capacity(NamedTuple):
    """One direction of one disk."""

    random: Rate
    sequential: Rate
    large: Rate


def model(read: Capacity, write: Capacity) -> dict[str, int]:
    return {**_fit("r", read), **_fit("w", write)}


def _fit(prefix: str, capacity: Capacity) -> dict[str, int]:
    random = SHARE_OF_CAPACITY * capacity.random.requests
    requests = SHARE_OF_CAPACITY * capacity.large.requests
    pages = SHARE_OF_CAPACITY * capacity.large.bytes / PAGE
    # The kernel calls any seek under 16 MiB sequential, and the pieces of a large request too.
    sequential = max(SHARE_OF_CAPACITY * capacity.sequential.requests, random, requests)

    # A second of large I/O must cost one second. Each request's first page is in its own charge.
    page_cost = (1 - requests / sequential) / max(pages - requests, 1)
    # No request costs less than its pages, so they alone must fit both workloads.
    page_cost = min(page_cost, 1 / pages, 1 / random)
    page_cost = max(page_cost, min(1 / (HIGHEST_BPS_FACTOR * pages), 1 / random))
    rates = {"bps": PAGE / page_cost, "seqiops": sequential, "randiops": random}
    return {prefix + key: max(round(rate), 1) for key, rate in rates.items()}
