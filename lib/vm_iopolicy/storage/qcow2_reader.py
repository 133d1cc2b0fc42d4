"""Reads what a guest sees in a qcow2 image, through qemu-nbd, while QEMU may have it open.

The reader does not see metadata that QEMU has not flushed, or that changes after it was read. For
an image in use, a range that was written lately may therefore read as old or as unrelated data.
"""

from __future__ import annotations

import importlib
import importlib.util
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vm_iopolicy.storage import block_io
from vm_iopolicy.util.errors import Error, Refused


def check_installed() -> None:
    if not (importlib.util.find_spec("nbd") and shutil.which("qemu-nbd")):
        raise Refused(
            "comparing a qcow2 image needs qemu-nbd and libnbd",
            "apt install qemu-utils python3-libnbd",
        )


class Reader:
    """It has the methods for reading that `block_io.Device` has."""

    def __init__(self, path: str) -> None:
        check_installed()
        self._path = path
        self._nbd: Any = importlib.import_module("nbd")
        self._handle = self._nbd.NBD()
        self._buffer = block_io.new_buffer()
        # In this form, no character of the path has a special meaning.
        image = "json:" + json.dumps({"force-share": True, "file": {"filename": path}})
        with block_io.opened(path) as device:
            cache = "none" if device.is_direct else "writeback"
        argv = ["qemu-nbd", "--read-only", "--format=qcow2", f"--cache={cache}", image]
        with self._reading():
            self._handle.add_meta_context(self._nbd.CONTEXT_BASE_ALLOCATION)
            self._handle.connect_systemd_socket_activation(argv)

    def close(self) -> None:
        """libnbd ends qemu-nbd when the last reference to the handle is dropped."""
        self._handle = None

    def is_hole(self, offset: int, length: int) -> bool:
        extents: list[int] = []  # The length and the flags of each extent, one after the other.
        with self._reading():
            self._handle.block_status(length, offset, lambda _, __, got, ___: extents.extend(got))
        are_zero = all(flags & self._nbd.STATE_ZERO for flags in extents[1::2])
        return are_zero and sum(extents[::2]) >= length

    def read(self, offset: int, length: int) -> memoryview:
        with self._reading():
            self._buffer[:length] = self._handle.pread(length, offset)
        return self._buffer[:length]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except self._nbd.Error as error:
            raise Error(f"cannot read {self._path} with qemu-nbd: {error.string}") from None
