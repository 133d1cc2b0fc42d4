"""The knob for the I/O class and priority of all threads of a process."""

from __future__ import annotations

import errno
import os
import sys

from vm_iopolicy.host.process_knobs import ThreadsKnob
from vm_iopolicy.util.knob import Value

CLASSES = ("none", "realtime", "best-effort", "idle")
CLASS_SHIFT = 13
DEFAULT_PRIORITY = 4
WHO_THREAD = 1

# The system call numbers of ioprio_set. The C library wraps neither it nor ioprio_get, which has
# the next number on every architecture.
IOPRIO_SET = {
    "x86_64": 251,
    "i386": 289,
    "aarch64": 30,
    "riscv64": 30,
    "loongarch64": 30,
    "arm": 314,
    "powerpc64": 273,
    "powerpc64le": 273,
    "s390x": 282,
    "mips64el": 5273,
}
ARCHITECTURE = getattr(sys.implementation, "_multiarch", "").partition("-")[0]


def supported() -> bool:
    return ARCHITECTURE in IOPRIO_SET


def encode(io_class: str, priority: int | None) -> int:
    level = DEFAULT_PRIORITY if priority is None else priority
    return CLASSES.index(io_class) << CLASS_SHIFT | (0 if io_class == "idle" else level)


class IoPriority(ThreadsKnob):
    kind = "ioprio"

    def describe(self) -> str:
        return f"the I/O class of process {self.process.pid}"

    def format(self, value: Value) -> str:
        return " and ".join(_format(each) for each in value)

    def _set(self, thread: int, value: Value) -> None:
        _call(0, thread, value)

    def _by_thread(self) -> dict[int, int]:
        found = {thread: _call(1, thread) for thread in self.process.threads()}
        # Without a class the level means nothing, and the kernel refuses to take it back.
        return {t: v if v >> CLASS_SHIFT else 0 for t, v in found.items() if v is not None}


def _format(value: int) -> str:
    name = CLASSES[value >> CLASS_SHIFT & 3]
    return name if name in ("none", "idle") else f"{name} {value & 7}"


def _call(offset: int, thread: int, value: int = 0) -> int | None:
    """Call ioprio_set (offset 0) or ioprio_get (offset 1). Return None if the thread has ended."""
    import ctypes

    if not _libraries:
        _libraries.append(ctypes.CDLL(None, use_errno=True))
    arguments = (IOPRIO_SET[ARCHITECTURE] + offset, WHO_THREAD, thread, value)
    result: int = _libraries[0].syscall(*map(ctypes.c_long, arguments))
    if result >= 0:
        return result
    number = ctypes.get_errno()
    if number == errno.ESRCH:
        return None
    raise OSError(number, os.strerror(number))


_libraries: list[Value] = []
