"""Reads a disk's counters and sets its throttle, directly in libvirt's C library.

Before it sets a throttle, the Python binding asks for the present one. That makes QEMU examine
every image, and so do libvirt's statistics for many domains at once. The guest stands still
meanwhile, for as long as a busy or dead NFS server takes to answer. The calls here touch no image.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping
from typing import Any

from vm_iopolicy.host.block.io_counters import Reading
from vm_iopolicy.hypervisors.libvirt.connection import api

MOST_STATISTICS = 16  # libvirtd refuses to send more.


class _Parameter(ctypes.Structure):
    """A virTypedParameter that holds a 64-bit number."""

    _fields_ = (("field", ctypes.c_char * 80), ("type", ctypes.c_int), ("value", ctypes.c_longlong))


def read_counters(handle: Any, disk: str) -> Reading:
    """Return QEMU's counters of one disk. The binding's `blockStatsFlags` would ask QEMU twice."""
    found, counts = _get("virDomainBlockStatsFlags", handle, disk), {}
    for direction, prefix in (("read", "rd"), ("write", "wr")):
        counts[f"{direction}s"] = counts[f"timed_{direction}s"] = found[f"{prefix}_operations"]
        counts[f"{direction}_bytes"] = found[f"{prefix}_bytes"]
        counts[f"{direction}_time"] = found[f"{prefix}_total_times"] / 1e9
    return Reading.now(counts | {"flushes": found.get("flush_operations", 0)})


def set_throttle(handle: Any, disk: str, parameters: Mapping[str, int | str]) -> None:
    """Do what the binding's `setBlockIoTune` does for a running guest, and raise the same error."""
    library = _library()
    listed, count, room = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
    target = ctypes.byref(listed), ctypes.byref(count), ctypes.byref(room)
    try:
        for name, value in parameters.items():
            if isinstance(value, str):
                _check(library.virTypedParamsAddString(*target, name.encode(), value.encode()))
            else:
                number = ctypes.c_ulonglong(value)
                _check(library.virTypedParamsAddULLong(*target, name.encode(), number))
        domain, live = ctypes.c_void_p(handle.c_pointer()), api.VIR_DOMAIN_AFFECT_LIVE
        _check(library.virDomainSetBlockIoTune(domain, disk.encode(), listed, count, live))
    finally:
        library.virTypedParamsFree(listed, count)


def _get(function: str, handle: Any, disk: str) -> dict[str, float]:
    """Call a function that fills a list with a disk's numbers."""
    listed, count = (_Parameter * MOST_STATISTICS)(), ctypes.c_int(MOST_STATISTICS)
    domain = ctypes.c_void_p(handle.c_pointer())
    _check(getattr(_library(), function)(domain, disk.encode(), listed, ctypes.byref(count), 0))
    return {each.field.decode(): each.value for each in listed[: count.value]}


@functools.cache
def _library() -> ctypes.CDLL:
    """The binding has already loaded it."""
    return ctypes.CDLL("libvirt.so.0")


def _check(status: int) -> None:
    if status < 0:
        raise api.libvirtError("the call failed")
