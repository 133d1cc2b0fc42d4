"""Computes iocost's cost model from measured rates.

The kernel (calc_lcoefs in blk-iocost.c) charges each request that reaches the disk

    max(1 / iops - page, 0) + pages * page        where page = 4096 / bps

so a measured bandwidth taken as bps would charge large requests twice.
"""

from __future__ import annotations

from typing import NamedTuple

from vm_iopolicy.host.block.cost_models import PAGE

# Weights have an effect only while requests queue in iocost and not in the disk. So the model
# describes a disk that is slightly slower than the real one.
SHARE_OF_CAPACITY = 0.96
# For a disk that is limited only by the number of requests, the fit would give an infinite bps.
# This upper bound costs large I/O half a percent of its throughput.
HIGHEST_BPS_FACTOR = 200


class MeasuredRate(NamedTuple):
    """Requests and bytes a second, as the disk counts them after splitting and merging."""

    requests: float
    bytes: float


class Capacity(NamedTuple):
    """What a disk can do in one direction, with each of the three workloads."""

    random: MeasuredRate
    sequential: MeasuredRate
    large: MeasuredRate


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
    # A request costs at least its pages. So in both workloads the pages alone must fit in a second.
    page_cost = min(page_cost, 1 / pages, 1 / random)
    page_cost = max(page_cost, min(1 / (HIGHEST_BPS_FACTOR * pages), 1 / random))
    rates = {"bps": PAGE / page_cost, "seqiops": sequential, "randiops": random}
    return {prefix + key: max(round(rate), 1) for key, rate in rates.items()}
