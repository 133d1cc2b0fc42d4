"""Passes libvirt's calls on to the destination, and lets the disks be checked in between.

libvirt migrates in one call of its API, which ends the guest on the source. Inside that call, it
asks the destination to *finish* once the guest has stopped and all of its memory is sent. Until
the destination has agreed, libvirt resumes the guest on the source after any failure.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedIOBase

from vm_iopolicy.hypervisors.migration_driver import Handover
from vm_iopolicy.util.byte_streams import Duplex
from vm_iopolicy.util.threads import in_background

# A message begins with its length, program, version, procedure, type, serial number and status.
# libvirt never changes these numbers, since its releases must work with each other.
HEADER = struct.Struct("!7I")
FINISH = 0x20008086, 306  # REMOTE_PROGRAM and REMOTE_PROC_DOMAIN_MIGRATE_FINISH3_PARAMS.
OK = 0
# The last argument of that call.
NOT_CANCELLED, CANCELLED = struct.pack("!i", 0), struct.pack("!i", 1)


def relay(client: Duplex, daemon: Duplex, handover: Handover) -> None:
    """Return when the client has disconnected."""
    in_background(_pass_replies, daemon, client, handover)
    with suppress(OSError):
        for message in _messages(client.reader):
            must_check = _is_finish(message) and message.endswith(NOT_CANCELLED)
            daemon.writer.write(_checked(message, handover) if must_check else message)
            daemon.writer.flush()
    daemon.interrupt()


def _checked(call: bytes, handover: Handover) -> bytes:
    """Return the call to finish, or after a failed check the call to cancel."""
    try:
        handover.when_stopped()
    except Exception:
        # The destination then ends its QEMU first, which releases any locks on shared disks.
        return call.removesuffix(NOT_CANCELLED) + CANCELLED
    return call


def _pass_replies(daemon: Duplex, client: Duplex, handover: Handover) -> None:
    with suppress(OSError):
        for message in _messages(daemon.reader):
            client.writer.write(message)
            client.writer.flush()
            if _is_finish(message) and HEADER.unpack_from(message)[6] == OK:
                # The client has this reply whatever happens to the link. It needs no other.
                handover.when_released()
    client.end_writing()


def _is_finish(message: bytes) -> bool:
    _, program, _, procedure, *_ = HEADER.unpack_from(message)
    return (program, procedure) == FINISH


def _messages(reader: BufferedIOBase) -> Iterator[bytes]:
    while len(header := reader.read(HEADER.size)) == HEADER.size:
        length = HEADER.unpack(header)[0] - HEADER.size
        if length < 0 or len(body := reader.read(length)) < length:
            return
        yield header + body
