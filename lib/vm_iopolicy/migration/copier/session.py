"""Opens the channels of one copy, and closes them again."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from vm_iopolicy.migration.channel import Channels, Route
from vm_iopolicy.migration.copier.disks import Disk
from vm_iopolicy.migration.copier.stream import Bandwidth, Pool, Stream

# ssh encrypts on one core, so one stream cannot fill a fast link.
MOST_WRITERS = 3


def log_in(route: Route) -> Channels:
    """Start the logins for `open_pools`, without waiting for them."""
    return Channels(route, sum(_stream_counts()))


@contextmanager
def open_pools(
    channels: Channels, sources: Sequence[Disk], targets: Sequence[Disk], bandwidth: Bandwidth
) -> Iterator[tuple[Pool, Pool]]:
    """Yield the copier's writers and its readers. The link stays busy while the readers compare."""
    with closing(channels):
        writers, readers = (
            Pool([Stream(channels.open(disks=targets), sources, bandwidth) for _ in range(count)])
            for count in _stream_counts()
        )
        try:
            yield writers, readers
        finally:
            # A stream that waits for the destination ends with its channel.
            channels.close()
            writers.close()
            readers.close()


def _stream_counts() -> tuple[int, int]:
    writers = min(MOST_WRITERS, len(os.sched_getaffinity(0)))
    return writers, (writers + 1) // 2
