"""The host's limit on native AIO requests, fs.aio-max-nr.

QEMU reserves 1,024 requests for each of its threads that uses native AIO, so the kernel's default
of 65,536 lasts for about 32 guests. The limit itself takes no memory. It is only ever raised:
running guests need room under it for their first request and for every disk that is plugged in.
"""

from __future__ import annotations

from vm_iopolicy.host import kernel_files
from vm_iopolicy.util.knob import Knob, Value

LIMIT_FILE = "/proc/sys/fs/aio-max-nr"
IN_USE_FILE = "/proc/sys/fs/aio-nr"
LOWEST_LIMIT = 1 << 20


class RequestLimit(Knob):
    kind = "aio-max-nr"
    host_wide = True

    def describe(self) -> str:
        return "the host's limit on native AIO requests (fs.aio-max-nr)"

    def exists(self) -> bool:
        return kernel_files.exists(LIMIT_FILE)

    def read(self) -> int:
        return int(kernel_files.read(LIMIT_FILE))

    def write(self, value: Value) -> None:
        if self.read() < value:
            kernel_files.write(LIMIT_FILE, str(value))

    def matches(self, found: Value, wanted: Value) -> bool:
        return bool(found >= wanted)

    def needed(self) -> int:
        """Return a limit of which at least half is free.

        That is far more than one guest takes, because guests start in parallel, and because QEMU
        reserves some of its requests only when the guest first uses a disk.
        """
        in_use, limit = int(kernel_files.read(IN_USE_FILE)), LOWEST_LIMIT
        while limit < 2 * in_use:
            limit *= 2
        return limit
