"""Reads and writes block devices with O_DIRECT. The page cache misses another host's writes."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import functools
import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from vm_iopolicy.host import kernel_files
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.units import MIB

CHUNK = MIB
BLKZEROOUT, BLKSSZGET = 0x127F, 0x1268
ZEROS = bytes(CHUNK)


class Device:
    def __init__(self, path: str, writable: bool = False) -> None:
        self.path = path
        mode = os.O_RDWR if writable else os.O_RDONLY
        try:
            self._descriptor = os.open(kernel_files.path(path), mode | os.O_DIRECT)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self._descriptor = os.open(kernel_files.path(path), mode)
        self.size = os.lseek(self._descriptor, 0, os.SEEK_END)
        self._buffer = memoryview(mmap.mmap(-1, CHUNK))

    def close(self) -> None:
        os.close(self._descriptor)

    def read(self, offset: int, length: int) -> memoryview:
        """Read at most CHUNK bytes, with zeros past the end. The next call overwrites them."""
        try:
            count = os.preadv(self._descriptor, [self._buffer[:length]], offset)
        except OSError as error:
            raise Error(f"cannot read {self.path} at byte {offset}: {error.strerror}") from None
        if count < min(length, self.size - offset):
            raise Error(f"cannot read {self.path} at byte {offset + count}")
        self._buffer[count:length] = ZEROS[: length - count]
        return self._buffer[:length]

    def write(self, offset: int, data: memoryview) -> None:
        if os.pwrite(self._descriptor, data, offset) != len(data):
            raise Error(f"cannot write {self.path} at byte {offset}")

    def zero(self, offset: int, length: int) -> None:
        fcntl.ioctl(self._descriptor, BLKZEROOUT, struct.pack("QQ", offset, length))

    def flush(self) -> None:
        os.fdatasync(self._descriptor)

    def sector(self) -> int:
        return int(struct.unpack("i", fcntl.ioctl(self._descriptor, BLKSSZGET, bytes(4)))[0])


def opened(path: str, writable: bool = False) -> closing[Device]:
    return closing(Device(path, writable))


def chunks(offset: int, length: int, size: int = CHUNK) -> Iterator[tuple[int, int]]:
    """Yield the offset and length of each piece of a byte range."""
    for at in range(offset, offset + length, size):
        yield at, min(size, offset + length - at)


def digests(path: str, offset: int, length: int) -> list[str]:
    """Return a digest for each chunk. A CRC would miss a stale block that contains its own CRC."""
    with opened(path) as device:
        return [_digest(device.read(*chunk)) for chunk in chunks(offset, length)]


def _digest(data: memoryview) -> str:
    return f"{_xxh64()(ctypes.byref(ctypes.c_char.from_buffer(data)), len(data), 0):016x}"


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
            if bytes(device.read(at, size)) != ZEROS[:size]:
                return at
    return None


def sector_size(path: str) -> int:
    with opened(path) as device:
        return device.sector()
