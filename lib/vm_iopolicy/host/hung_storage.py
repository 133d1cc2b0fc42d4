"""Accesses block devices that may have hung. A device is named by its number, such as 8:0.

A change of scheduler or controller freezes the device's queue, and waits for every request in it.
Meanwhile even reading the queue's files blocks. No signal ends such a wait, and a process with a
waiting thread cannot exit. So these calls run in a child process, which is left behind if the
device stops answering. For as long as that child lives, all access to the device fails at once.
"""

from __future__ import annotations

import gc
import marshal
import os
import time
from collections.abc import Callable
from contextlib import suppress

from vm_iopolicy.host import kernel_files, processes
from vm_iopolicy.host.processes import Process
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Busy, Refused
from vm_iopolicy.util.paths import RUN_DIR

FOLDER = f"{RUN_DIR}/hung"
VERSION = 1
# A device counts as hung when it has completed no request for this many seconds.
IDLE_TIMEOUT = 10.0
# A device that has answered is not checked again for this many seconds.
TRUSTED = 2.0
# The columns of a device's `stat` that count completed reads, writes, discards and flushes.
COMPLETED = (0, 4, 11, 15)
BLOCK_SIZE = 4096
# A network filesystem is named by its mount point, which must be usable as a file's name.
ESCAPED_SLASH = "%2F"

_answered: dict[tuple[str, bool], float] = {}
_left_behind: dict[str, Process] = {}


class Hung(Busy):
    """The device does not answer."""


def check(number: str, with_request: bool = False) -> None:
    """Raise Hung unless the device's files can be read.

    Use `with_request` before a change, so that the queue of a hung disk is never frozen.
    """
    _refuse_if_hung(number)
    folder = f"/sys/dev/block/{number}"
    is_trusted = time.monotonic() < _answered.get((number, with_request), 0)
    if is_trusted or not kernel_files.exists(f"{folder}/mq"):
        return

    def probe() -> None:
        # virtio asks the device for its serial number at every read.
        for name in ("queue/scheduler", "serial"):
            kernel_files.read_optional(f"{folder}/{name}")
        if with_request and not kernel_files.exists(f"{folder}/loop"):
            _read_block(number)

    call(number, probe)
    for kind in {False, with_request}:
        _answered[number, kind] = time.monotonic() + TRUSTED


def answers(number: str) -> bool:
    try:
        check(number)
    except Hung:
        return False
    return True


def check_mount(point: str) -> None:
    """Raise Hung unless the server of the network filesystem at this mount point answers."""
    key = point.replace("/", ESCAPED_SLASH)
    _refuse_if_hung(key)
    if time.monotonic() < _answered.get((key, True), 0):
        return

    def probe() -> None:
        # Unlike stat, this is never answered from the client's cache.
        os.statvfs(point)

    # An error, such as a stale handle, is an answer too.
    with suppress(OSError):
        call(key, probe)
    _answered[key, True] = time.monotonic() + TRUSTED


def write(number: str, file: str, text: str) -> None:
    """Write a kernel file whose handler waits for the device's queue."""
    call(number, lambda: kernel_files.write(file, text))


def call(number: str, action: Callable[[], None]) -> None:
    """Run `action`, or raise Hung. After Hung the action may still take effect at any time."""
    _refuse_if_hung(number)
    _run_in_child(number, action)


def hung() -> list[str]:
    """Return the names of the devices, and the mount points, that are known not to answer."""
    numbers = {*_left_behind, *(name for name in kernel_files.entries(FOLDER) if name[0] != ".")}
    return sorted(_name(number) for number in numbers if is_hung(number))


def is_hung(number: str) -> bool:
    """Return whether the device is known not to answer. This never waits."""
    if child := _left_behind.get(number):
        if child.alive():
            return True
        _left_behind.pop(number, None)
        with suppress(ChildProcessError):
            os.waitpid(child.pid, os.WNOHANG)
    with suppress(OSError, Refused):
        if record := files.read_record(kernel_files.path(f"{FOLDER}/{number}"), VERSION):
            return Process(*record["child"]).alive()
    return False


def _refuse_if_hung(number: str) -> None:
    if is_hung(number):
        raise _error(number)


def _give_up(number: str, pid: int) -> Hung:
    if child := processes.find(pid):
        _left_behind[number] = child
        with suppress(OSError):
            files.write_record(kernel_files.path(f"{FOLDER}/{number}"), VERSION, {"child": child})
    return _error(number)


def _error(number: str) -> Hung:
    return Hung(f"{_name(number)} does not answer")


def _name(number: str) -> str:
    if number.startswith(ESCAPED_SLASH):
        return number.replace(ESCAPED_SLASH, "/")
    return os.path.basename(os.path.realpath(kernel_files.path(f"/sys/dev/block/{number}")))


def _run_in_child(number: str, action: Callable[[], None]) -> None:
    # An import in the child could wait for a lock that another thread held at the fork.
    import mmap  # noqa: F401

    reader, writer = os.pipe()
    with open(reader, "rb") as pipe:
        try:
            if not (pid := os.fork()):
                _serve(writer, action)
        finally:
            os.close(writer)
        try:
            has_ended = _wait(number, reader)
        except BaseException:
            # A rollback follows this interruption, and must not overtake the action.
            if not _wait(number, reader):
                _give_up(number, pid)
            raise
        if not has_ended:
            raise _give_up(number, pid)
        answer = pipe.read()
    os.waitpid(pid, 0)
    if not answer:
        raise OSError(f"the process that accessed {_name(number)} was killed")
    if error := marshal.loads(answer):
        raise OSError(*error)


def _serve(writer: int, action: Callable[[], None]) -> None:
    """Run the action in the child, without the parent's locks or the pipes libvirt waits on."""
    try:
        # Collecting a file object would close a descriptor whose number has been reused.
        gc.disable()
        os.closerange(0, writer)
        os.closerange(writer + 1, os.sysconf("SC_OPEN_MAX"))
        failure = None
        try:
            action()
        except OSError as error:
            failure = error.errno, error.strerror, error.filename
        os.write(writer, marshal.dumps(failure))
    finally:
        os._exit(0)


def _wait(number: str, reader: int) -> bool:
    """Wait for the child's answer for as long as the device goes on completing requests."""
    import select

    poller = select.poll()
    poller.register(reader)
    completed, since = _completed(number), time.monotonic()
    while not poller.poll(IDLE_TIMEOUT * 1000 / 20):
        if (now := _completed(number)) != completed:
            completed, since = now, time.monotonic()
        elif time.monotonic() - since >= IDLE_TIMEOUT:
            return False
    return True


def _completed(number: str) -> list[str]:
    columns = (kernel_files.read_optional(f"/sys/dev/block/{number}/stat") or "").split()
    return [count for column, count in enumerate(columns) if column in COMPLETED]


def _read_block(number: str) -> None:
    """Read the device's first block. An I/O error also shows that the device answers."""
    import mmap

    with suppress(OSError), mmap.mmap(-1, BLOCK_SIZE) as block:
        node = kernel_files.path(f"/dev/{_name(number)}")
        descriptor = os.open(node, os.O_RDONLY | os.O_DIRECT | os.O_NONBLOCK)
        try:
            os.readv(descriptor, [block])
        finally:
            os.close(descriptor)
