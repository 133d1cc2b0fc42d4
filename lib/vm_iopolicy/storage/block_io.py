"""Reads and writes block devices with O_DIRECT. The page cache misses another host's writes."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import functools
import mmap
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from vm_iopolicy.host import kernel_files
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.units import MIB, round_up

CHUNK = MIB
BLKZEROOUT, BLKSSZGET = 0x127F, 0x1268
ZEROS = bytes(CHUNK)
# O_DIRECT needs whole sectors, and no disk has larger ones than this.
BLOCK = 4096


class Device:
    def __init__(self, path: str, writable: bool = False) -> None:
        self.path = path
        mode = os.O_RDWR if writable else os.O_RDONLY
        self.is_direct = True  # Not every filesystem allows that.
        try:
            self._descriptor = os.open(kernel_files.path(path), mode | os.O_DIRECT)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self.is_direct = False
            self._descriptor = os.open(kernel_files.path(path), mode)
        self.size = os.lseek(self._descriptor, 0, os.SEEK_END)
        self._is_file = stat.S_ISREG(os.fstat(self._descriptor).st_mode)
        self._buffer = new_buffer()

    def close(self) -> None:
        os.close(self._descriptor)

    def read(self, offset: int, length: int) -> memoryview:
        """Read at most CHUNK bytes, with zeros past the end. The next call overwrites them."""
        try:
            whole_blocks = self._buffer[: round_up(length, BLOCK)]
            count = min(length, os.preadv(self._descriptor, [whole_blocks], offset))
        except OSError as error:
            raise Error(f"cannot read {self.path} at byte {offset}: {error.strerror}") from None
        if count < min(length, self.size - offset):
            raise Error(f"cannot read {self.path} at byte {offset + count}")
        self._buffer[count:length] = ZEROS[: length - count]
        return self._buffer[:length]

    def write(self, offset: int, data: memoryview) -> None:
        """`data` must be part of a buffer from `new_buffer` or `read`."""
        with self._failing_as(f"cannot write {self.path} at byte {offset}"):
            if self._is_file and len(data) % BLOCK:
                # A file can end inside a sector, which only the page cache can write.
                with open(kernel_files.path(self.path), "r+b") as file:
                    file.seek(offset)
                    file.write(data)
                return
            # After a short write, the next one fails with the cause.
            while (count := os.pwrite(self._descriptor, data, offset)) < len(data):
                data, offset = data[count:], offset + count

    def zero(self, offset: int, length: int) -> None:
        if self._is_file:
            zeros = new_buffer()
            for at, size in chunks(offset, length):
                self.write(at, zeros[:size])
            return
        with self._failing_as(f"cannot write {self.path} at byte {offset}"):
            fcntl.ioctl(self._descriptor, BLKZEROOUT, struct.pack("QQ", offset, length))

    def is_hole(self, offset: int, length: int) -> bool:
        """Whether the range is known to read as zeros, without reading it."""
        try:
            next_data = os.lseek(self._descriptor, offset, os.SEEK_DATA) if self._is_file else 0
        except OSError as error:
            return error.errno == errno.ENXIO
        return next_data >= offset + length

    def flush(self) -> None:
        with self._failing_as(f"cannot flush {self.path}"):
            os.fdatasync(self._descriptor)

    def sector(self) -> int:
        return int(struct.unpack("i", fcntl.ioctl(self._descriptor, BLKSSZGET, bytes(4)))[0])

    @contextmanager
    def _failing_as(self, message: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Error(f"{message}: {error.strerror}") from None


def new_buffer() -> memoryview:
    """Return CHUNK bytes of zeros, aligned for O_DIRECT."""
    return memoryview(mmap.mmap(-1, CHUNK))


def is_zero(data: memoryview) -> bool:
    # This is memcmp. Comparing a memoryview with == goes byte by byte.
    return ZEROS.startswith(data)


def opened(path: str, writable: bool = False) -> closing[Device]:
    return closing(Device(path, writable))


def chunks(offset: int, length: int, size: int = CHUNK) -> Iterator[tuple[int, int]]:
    """Yield the offset and length of each piece of a byte range."""
    for at in range(offset, offset + length, size):
        yield at, min(size, offset + length - at)


def digests(path: str, offset: int, length: int) -> list[str]:
    """Return a digest for each chunk. A CRC would miss a stale block that contains its own CRC."""
    with opened(path) as device:
        return [f"{digest(device.read(*chunk)):016x}" for chunk in chunks(offset, length)]


def digest(data: memoryview) -> int:
    return int(_xxh64()(ctypes.byref(ctypes.c_char.from_buffer(data)), len(data), 0))


@functools.cache
def _xxh64() -> Any:
    """Load XXH64. Unlike hashlib's digests it is faster than any disk, and apt needs it anyway."""
    function = ctypes.CDLL("libxxhash.so.0").XXH64
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint64]
    function.restype = ctypes.c_uint64
    return function


def first_data(path: str, offset: int, length: int) -> int | None:
    """Return the offset of the first chunk that is not all zeros, or None."""
    with opened(path) as device:
        for at, size in chunks(offset, length):
            if not is_zero(device.read(at, size)):
                return at
    return None


def sector_size(path: str) -> int:
    with opened(path) as device:
        return device.sector()
