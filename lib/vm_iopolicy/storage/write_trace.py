"""Has the kernel's event tracing record where a block device is written.

Each trace is an instance of its own, so it does not disturb an administrator's tracing. Its buffer
has a fixed size, and never makes a write wait.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress

from vm_iopolicy.host import kernel_files
from vm_iopolicy.storage import device_mapper
from vm_iopolicy.util.units import SECTOR

INSTANCES = "/sys/kernel/tracing/instances"
EVENT = "events/block/block_bio_queue"
BUFFER_KIB = 64  # For each CPU.
MOST_TEXT = 256 << 10
# The text of an event, such as "8,16 WS 2048 + 8 [kworker/0:1]", has a sector and a count.
RANGE = re.compile(rb"^[^[\n]* (\d+) \+ (\d+) \[", re.MULTILINE)
MINOR_BITS = 20


def start(name: str, device: str) -> None:
    """Raise OSError if tracing is not mounted, or if the kernel's lockdown forbids it."""
    major, minor = map(int, device_mapper.number_of(device).split(":"))
    kernel_files.make_folder(f"{INSTANCES}/{name}")
    settings = {
        "buffer_size_kb": str(BUFFER_KIB),
        "options/context-info": "0",
        f"{EVENT}/filter": f'dev == {major << MINOR_BITS | minor} && rwbs ~ "*W*"',
        f"{EVENT}/enable": "1",
    }
    for file, value in settings.items():
        kernel_files.write(f"{INSTANCES}/{name}/{file}", value)


def take(name: str) -> list[tuple[int, int]]:
    """Return the offset and length of each write since the last call, as far as they were kept."""
    text = bytearray()
    with suppress(BlockingIOError, FileNotFoundError):
        pipe = kernel_files.path(f"{INSTANCES}/{name}/trace_pipe")
        descriptor = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
        try:
            while len(text) < MOST_TEXT and (part := os.read(descriptor, MOST_TEXT)):
                text += part
        finally:
            os.close(descriptor)
    found = ((int(sector) * SECTOR, int(count) * SECTOR) for sector, count in RANGE.findall(text))
    return [(offset, length) for offset, length in found if length]


def stop(name: str) -> None:
    """A trace that cannot be removed is harmless, and must not fail a migration."""
    with suppress(OSError):
        kernel_files.remove_folder(f"{INSTANCES}/{name}")
