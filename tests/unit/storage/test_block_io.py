"""Reading and writing past the page cache, on plain files."""

import errno
import os
import random

import pytest

from vm_iopolicy.storage import block_io, lvm_label
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.units import MIB

DATA = random.Random(2).randbytes(2 * MIB + 8192)


def test_chunks_cover_the_range_and_no_more():
    assert list(block_io.chunks(5, 25, 10)) == [(5, 10), (15, 10), (25, 5)]
    assert list(block_io.chunks(5, 0)) == []


def test_past_the_end_of_a_file_are_zeros_and_not_the_last_chunk(root):
    (root / "image").write_bytes(DATA[: MIB + 700])
    with block_io.opened("/image") as image:
        assert (image.size, bytes(image.read(0, MIB))) == (MIB + 700, DATA[:MIB])
        assert bytes(image.read(MIB, 4096)) == DATA[MIB : MIB + 700].ljust(4096, b"\0")
        assert bytes(image.read(2 * MIB, 4096)) == bytes(4096)


def test_a_device_that_has_shrunk_is_not_taken_for_zeros(root):
    (root / "disk").write_bytes(DATA)
    with block_io.opened("/disk") as disk:
        os.truncate(root / "disk", 4096)
        with pytest.raises(Error, match="cannot read /disk at byte 4096"):
            disk.read(0, MIB)


def test_a_failed_read_says_where(root, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    (root / "disk").write_bytes(DATA)
    monkeypatch.setattr(os, "preadv", fail)
    with pytest.raises(Error, match="/disk at byte 8192: Input/output error"):
        block_io.digests("/disk", 8192, MIB)


def test_what_is_read_can_be_written_elsewhere(root):
    (root / "old").write_bytes(DATA)
    (root / "new").write_bytes(bytes(3 * 4096))
    with block_io.opened("/old") as old, block_io.opened("/new", writable=True) as new:
        new.write(4096, old.read(0, 4096))
        with pytest.raises(Error, match="cannot write /old at byte 0: Bad file descriptor"):
            old.write(0, new.read(0, 4096))
    assert (root / "new").read_bytes() == bytes(4096) + DATA[:4096] + bytes(4096)


@pytest.mark.parametrize("wrong", [0, MIB - 1, MIB, len(DATA) - 1])
def test_only_the_digest_of_the_changed_chunk_differs(root, wrong):
    changed = bytearray(DATA)
    changed[wrong] ^= 1
    (root / "old").write_bytes(DATA)
    (root / "new").write_bytes(bytes(4096) + changed + b"beyond")
    old, new = block_io.digests("/old", 0, len(DATA)), block_io.digests("/new", 4096, len(DATA))
    differs = [one != other for one, other in zip(old, new, strict=True)]
    assert differs == [n == wrong // MIB for n in range(3)]


@pytest.mark.parametrize(("at", "found"), [(0, None), (MIB, MIB), (3 * MIB - 1, 2 * MIB)])
def test_the_first_data(root, at, found):
    (root / "lun").write_bytes((bytes(at) + b"x").ljust(3 * MIB, b"\0") + b"beyond")
    assert block_io.first_data("/lun", MIB, 2 * MIB) == found


def test_the_label_of_a_physical_volume(root):
    (root / "pv").write_bytes(bytes(512) + b"LABELONE".ljust(32, b"\0") + b"u" * 32 + b"size")
    (root / "other").write_bytes(DATA)
    assert (lvm_label.physical_uuid("/pv"), lvm_label.physical_uuid("/other")) == ("u" * 32, None)
