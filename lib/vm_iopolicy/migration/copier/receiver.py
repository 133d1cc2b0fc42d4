"""The destination's end of a stream of the copier. It writes, zeroes and reads its disks.

The source sends a batch of requests that ends with END. The receiver answers only then, with one
line of JSON, so that neither end waits for the other during a batch.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence
from contextlib import closing
from io import BufferedIOBase

from vm_iopolicy.migration.copier.disks import Disk, OpenDisks, Piece
from vm_iopolicy.storage import block_io
from vm_iopolicy.util.errors import Error, cause

# A request is one of the kinds below, and a Piece of at most one chunk. The numbers are part of the
# protocol between the hosts.
REQUEST = struct.Struct("!BHQI")
END = 0
WRITE = 1  # The piece's bytes follow the request.
ZERO = 2  # Make the piece read as zeros.
DIGEST = 3  # Add the piece's digest to the answer.
FLUSH = 4  # Flush the piece's disk.
REOPEN = 5  # Read the metadata of qcow2 images again.


def serve(disks: Sequence[Disk], incoming: BufferedIOBase, outgoing: BufferedIOBase) -> None:
    """Answer batches until the source closes the stream."""
    buffer = block_io.new_buffer()
    with closing(Receiver(disks)) as receiver:
        while len(request := incoming.read(REQUEST.size)) == REQUEST.size:
            kind, *fields = REQUEST.unpack(request)
            piece = Piece(*fields)
            data = buffer[: piece.length if kind == WRITE else 0]
            if incoming.readinto(data) < len(data):
                return
            if kind == END:
                outgoing.write(json.dumps(receiver.end_batch()).encode() + b"\n")
                outgoing.flush()
            else:
                receiver.perform(kind, piece, data)


class Receiver:
    def __init__(self, disks: Sequence[Disk]) -> None:
        self._disks = OpenDisks(disks, writable=True)
        self._digests: list[int] = []
        self._failure: str | None = None

    def close(self) -> None:
        self._disks.close()

    def perform(self, kind: int, piece: Piece, data: memoryview) -> None:
        """After a failure, do nothing more. Linux reports a failed flush only once."""
        if self._failure:
            return
        try:
            if kind == WRITE:
                self._disks.device(piece.disk).write(piece.offset, data)
            elif kind == ZERO:
                self._disks.zero(piece)
            elif kind == DIGEST:
                self._digests.append(self._disks.digest(piece))
            elif kind == FLUSH:
                self._disks.device(piece.disk).flush()
            elif kind == REOPEN:
                self._disks.forget_images()
            else:
                raise Error(f"this release's copier has no request {kind}")
        except (Error, OSError) as error:
            self._failure = cause(error)

    def end_batch(self) -> dict[str, object]:
        digests, self._digests = self._digests, []
        return {"error": self._failure} if self._failure else {"result": digests}
