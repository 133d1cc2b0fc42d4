"""Turns a read that fails, hangs or needs root into an `Unknown` fact.

Reads have a timeout, because doctor is often run when libvirtd or a mount is stuck.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TypeVar

from vm_iopolicy.doctor.facts import Unknown
from vm_iopolicy.monitor.timed_calls import TimedCalls
from vm_iopolicy.util.errors import Error

T = TypeVar("T")

TIMEOUT = 60.0
AS_ROOT = "run it as root"


def attempt(read: Callable[[], T]) -> T | Unknown:
    return attempt_each({"": read})[""]


def attempt_each(reads: dict[str, Callable[[], T]]) -> dict[str, T | Unknown]:
    return {
        key: _unknown(key, each) if isinstance(each, BaseException) else each
        for key, each in TimedCalls(TIMEOUT).run(reads).items()
    }


def require_root(what: str) -> None:
    if os.geteuid():
        raise Unknown(f"only root can read {what}", AS_ROOT)


def _unknown(key: str, error: BaseException) -> Unknown:
    if isinstance(error, Unknown):
        return error
    if isinstance(error, Error):
        return Unknown(f"{key}: {error.message}" if key else error.message, error.hint)
    if isinstance(error, OSError):
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        is_privilege = isinstance(error, PermissionError) and os.geteuid()
        return Unknown(cause, AS_ROOT if is_privilege else None)
    return Unknown(f"an answer could not be understood: {error!r}")
