"""Calls virDomainSetBlockIoTune in libvirt's C library.

The Python binding first asks for the disk's present values. To answer that, QEMU examines every
image, which stops the guest for as long as an NFS server does not answer.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping
from typing import Any

from vm_iopolicy.hypervisors.libvirt.connection import api


def set_live(handle: Any, disk: str, parameters: Mapping[str, int | str]) -> None:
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


@functools.cache
def _library() -> ctypes.CDLL:
    """The binding has already loaded it."""
    return ctypes.CDLL("libvirt.so.0")


def _check(status: int) -> None:
    if status < 0:
        raise api.libvirtError("virDomainSetBlockIoTune() failed")
