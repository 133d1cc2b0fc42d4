"""Telling a bad copy from one that the guest is writing to."""

import itertools
import random

import pytest

from vm_iopolicy.storage import mirror_verify
from vm_iopolicy.storage.lvm_metadata import SECTOR, CopiedRange
from vm_iopolicy.util.units import MIB


def compare(original, copy):
    """Each leg is a function of the time, which every read advances, to a value for each sector."""
    clock = itertools.count()

    def reader(leg):
        return lambda: b"".join(value.to_bytes(SECTOR) for value in leg(next(clock)))

    return mirror_verify.differing_sector(
        reader(original), reader(copy), sleep=lambda seconds: None
    )


def test_equal_legs_are_not_waited_for():
    assert mirror_verify.differing_sector(*[lambda: bytes(4096)] * 2, sleep=pytest.fail) is None


@pytest.mark.parametrize("lag", [2, 5, 15])
def test_a_write_that_has_reached_only_one_leg_so_far(lag):
    early, late = (lambda now: [0, 7, 0]), (lambda now: [0, 7 * (now >= lag), 0])
    assert compare(early, late) is None
    assert compare(late, early) is None


def test_a_sector_that_changes_between_any_two_reads():
    assert compare(lambda now: [0, now], lambda now: [0, now]) is None


def test_writes_that_wander_so_that_the_chunk_is_never_seen_equal():
    def leg(now):
        return [now >= n for n in range(64)]

    assert compare(leg, leg) is None


def test_lasting_corruption():
    assert compare(lambda now: [1, 2, 3], lambda now: [1, 2, 9]) == 2


def test_a_dropped_write_beside_a_hot_sector():
    assert compare(lambda now: [now, 7], lambda now: [now, 0]) == 1


def test_a_hot_sector_whose_writes_never_reach_the_copy():
    assert compare(lambda now: [0, now + 1], lambda now: [0, 0]) == 1


def test_a_copy_that_reads_differently_each_time():
    assert compare(lambda now: [0, 0], lambda now: [0, now]) == 1


def test_a_sector_that_is_rewritten_once_and_wrong_again():
    assert compare(lambda now: [1 if now < 4 else 2], lambda now: [8 if now < 4 else 9]) == 0


@pytest.mark.parametrize("wrong", [0, MIB - 1, MIB, 2 * MIB + 4095])
def test_one_wrong_bit_is_found_and_placed(root, monkeypatch, wrong):
    monkeypatch.setattr(mirror_verify, "PAUSES", [0] * len(mirror_verify.PAUSES))
    data = bytearray(random.Random(1).randbytes(2 * MIB + 4096))
    pair = CopiedRange(4096, 8192, len(data))
    (root / "old").write_bytes(b"o" * pair.old + data + b"o" * 4096)
    (root / "new").write_bytes(b"n" * pair.new + data + b"n" * 4096)
    mirror_verify.compare("/old", "/new", pair)
    data[wrong] ^= 1
    (root / "new").write_bytes(b"n" * pair.new + data)
    with pytest.raises(mirror_verify.Differs, match=f"byte {pair.new + wrong // SECTOR * SECTOR} "):
        mirror_verify.compare("/old", "/new", pair)
