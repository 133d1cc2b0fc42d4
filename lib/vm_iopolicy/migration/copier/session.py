"""Opens the channels of one copy, and closes them again."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

from vm_iopolicy.migration.channel import Channels, Route
from vm_iopolicy.migration.copier.copier import Copier
from vm_iopolicy.migration.copier.disks import Disk
from vm_iopolicy.migration.copier.stream import Bandwidth, Pool, Stream

# ssh encrypts on one core, so one stream cannot fill a fast link.
MOST_WRITERS = 3


@contextmanager
def open_copier(
    route: Route,
    sources: Sequence[Disk],
    targets: Sequence[Disk],
    bandwidth: Bandwidth,
    barrier: Callable[[], None],
    watch: Callable[[int, int], None],
) -> Iterator[Copier]:
    """The comparison has streams of its own, so that the link stays busy meanwhile."""
    writers = min(MOST_WRITERS, len(os.sched_getaffinity(0)))
    count = writers + (writers + 1) // 2
    with closing(Channels(route, count)) as channels:
        streams = [Stream(channels.open(disks=targets), sources, bandwidth) for _ in range(count)]
        pools = Pool(streams[:writers]), Pool(streams[writers:])
        try:
            yield Copier(sources, *pools, barrier, watch)
        finally:
            # A stream that waits for the destination ends with its channel.
            channels.close()
            for pool in pools:
                pool.close()
