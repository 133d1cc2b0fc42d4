"""The copier's rounds, against a model of a guest whose writes reach the two hosts at any time."""

import random

import pytest

from tests.fakes.cluster import at_once
from vm_iopolicy.migration.copier import copier, stream
from vm_iopolicy.migration.copier.copier import Copier, Differs
from vm_iopolicy.migration.copier.disks import Disk, Piece, runs
from vm_iopolicy.storage import block_io
from vm_iopolicy.storage.block_io import BLOCK

BLOCKS = 8


class Hosts:
    """Each host has one number for each block. It replaces the streams, and runs the guest."""

    def __init__(self, seed, has_barrier=True, stuck=None):
        self.random, self.has_barrier, self.stuck = random.Random(seed), has_barrier, stuck
        self.source, self.destination = list(range(1, BLOCKS + 1)), [0] * BLOCKS
        self.in_flight = {}  # The value of each block's write, and the disks that it has to reach.
        self.writes_left = self.random.randrange(12)
        self.written = []

    def run_guest(self):
        while self.random.random() < 0.6:
            block = self.random.randrange(2)
            if block in self.in_flight and self.random.random() < 0.3:
                self._land(block)
            elif block not in self.in_flight and self.writes_left:
                self.writes_left -= 1
                disks = self.random.sample([self.source, self.destination], 2)
                self.in_flight[block] = 100 + self.writes_left, disks
                self.written.append(Piece(0, block * BLOCK, BLOCK))

    def take_writes(self):
        taken, self.written = self.written, []
        return taken

    def drain(self):
        while self.in_flight:
            self._land(min(self.in_flight))

    def barrier(self):
        if self.has_barrier:
            self.drain()

    def _land(self, block):
        value, disks = self.in_flight[block]
        disks.pop()[block] = value
        if not disks:
            del self.in_flight[block]

    def _read(self, disk, piece):
        self.run_guest()
        return disk[piece.offset // BLOCK :][: piece.length // BLOCK]

    def copy(self, batch):
        for piece in batch:
            values = self._read(self.source, piece)
            self.run_guest()
            for block, value in enumerate(values, piece.offset // BLOCK):
                self.destination[block] = -1 if block == self.stuck else value

    def differing(self, batch):
        return [p for p in batch if self._read(self.source, p) != self._read(self.destination, p)]

    def flush(self, disks):
        pass

    def reopen_images(self):
        pass


@pytest.fixture(autouse=True)
def in_one_thread(monkeypatch):
    monkeypatch.setattr(copier, "CHUNK", 4 * BLOCK)
    monkeypatch.setattr(copier, "Stream", Hosts)
    for module in (copier, stream):
        monkeypatch.setattr(module, "in_background", at_once)


def migrate(hosts, meanwhile=lambda: None):
    pool = stream.Pool([hosts])
    disks = [Disk("/disk", BLOCKS * BLOCK)]
    running = Copier(disks, pool, pool, hosts.barrier, lambda *_: None, hosts.take_writes)
    running.copy([0], is_resumed=False)
    meanwhile()
    running.compare_writes()
    hosts.writes_left = 0
    hosts.drain()
    running.finish()
    return hosts.source == hosts.destination


def test_the_copies_are_the_same_however_the_writes_interleave():
    assert [seed for seed in range(3000) if not migrate(Hosts(seed))] == []


def test_without_the_barrier_the_same_model_finds_wrong_copies():
    assert not all(migrate(Hosts(seed, has_barrier=False)) for seed in range(3000))


def test_a_block_that_the_destination_keeps_altering_is_named():
    with pytest.raises(Differs, match=f"/disk differs from the original at byte {5 * BLOCK}$"):
        migrate(Hosts(0, stuck=5))


@pytest.mark.parametrize("is_lasting", [False, True])
def test_a_write_that_is_altered_after_the_comparison_is_repaired_or_named(is_lasting):
    hosts = Hosts(0)

    def write_and_alter():
        hosts.source[5], hosts.destination[5], hosts.stuck = 99, -1, 5 if is_lasting else None
        hosts.written.append(Piece(0, 5 * BLOCK + 512, 512))

    if is_lasting:
        with pytest.raises(Differs, match=f"at byte {5 * BLOCK}$"):
            migrate(hosts, write_and_alter)
    else:
        assert migrate(hosts, write_and_alter)


def test_a_copy_of_which_much_keeps_differing_ends_before_the_guest_is_stopped(monkeypatch):
    monkeypatch.setattr(copier, "MOST_DIFFERING", 0)
    with pytest.raises(Differs, match="keeps differing"):
        migrate(Hosts(0, stuck=5))


def test_runs_of_zeros_are_found_by_granule():
    data = block_io.new_buffer()[:200_000]
    data[70_000] = 1
    assert list(runs(data)) == [(0, 65536, True), (65536, 65536, False), (131072, 68928, True)]
