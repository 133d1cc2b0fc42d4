"""Runs xl commands. It also calls libxl to cancel a suspend, for which xl has no command."""

from __future__ import annotations

import ctypes
import glob
import json
import os
from typing import Any

from vm_iopolicy.host import commands, kernel_files
from vm_iopolicy.util.errors import Error

LIBRARIES = "/usr/lib/*-linux-gnu*/"
SILENT = 8  # Above xentoollog's most severe level.


def xl(*arguments: str) -> str:
    return commands.run("xl", *arguments, timeout=300, package="xen-utils-common")


def info() -> dict[str, str]:
    lines = (line.partition(":") for line in xl("info").splitlines())
    return {key.strip(): value.strip() for key, _, value in lines}


def flags(domid: int) -> str:
    """Return the State column of `xl list`, or "" if the domain is gone.

    In that column, p means paused and ss means suspended.
    """
    return _flags_by_domid().get(domid, "")


def shut_down_domids() -> set[int]:
    """Return the domains that still exist, but have powered off, crashed or been suspended."""
    return {domid for domid, state in _flags_by_domid().items() if "s" in state}


def configuration(domid: int) -> dict[str, Any]:
    found: dict[str, Any] = json.loads(xl("list", "--long", str(domid)))[0]["config"]
    return found


def cancel_suspend(domid: int) -> None:
    """Resume a suspended domain, as xl does after a failed migration unless it was killed."""
    version = ".".join(
        kernel_files.read(f"/sys/hypervisor/version/{n}") for n in ("major", "minor")
    )
    names = glob.glob(f"{LIBRARIES}libxenlight.so.{version}*")
    if not names:
        raise Error(f"libxenlight {version} is not installed")
    library, pointer = ctypes.CDLL(names[0]), ctypes.c_void_p
    library.xtl_createlogger_stdiostream.restype = library.fdopen.restype = pointer
    stream = library.fdopen(os.dup(2), b"w")
    logger = library.xtl_createlogger_stdiostream(pointer(stream), SILENT, 0)
    context = pointer()
    if library.libxl_ctx_alloc(ctypes.byref(context), 0, 0, pointer(logger)):
        raise Error("libxl cannot be initialised")
    try:
        if status := library.libxl_domain_resume(context, domid, 1, None):
            raise Error(f"libxl cannot resume the domain {domid}: error {status}")
    finally:
        library.libxl_ctx_free(context)


def _flags_by_domid() -> dict[int, str]:
    # A name may contain spaces, so the columns are counted from the end.
    rows = (line.split()[-5:] for line in xl("list").splitlines()[1:])
    return {int(row[0]): row[3] for row in rows if row and row[0].isdecimal()}
