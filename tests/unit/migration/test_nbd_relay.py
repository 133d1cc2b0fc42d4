"""The relay between a real NBD client and a real qemu-nbd."""

import random
import signal
import socket
import subprocess
import time
from contextlib import contextmanager

import pytest

from vm_iopolicy.migration.copier.disks import GRANULE
from vm_iopolicy.migration.nbd_relay import Granules, MirroredDisk, Relay
from vm_iopolicy.util import byte_streams
from vm_iopolicy.util.byte_streams import SocketDuplex
from vm_iopolicy.util.threads import in_background
from vm_iopolicy.util.units import MIB

SIZE = 64 * MIB
URI = "nbd+unix:///drive-a?socket=ours"


@pytest.fixture
def target(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open("target", "wb") as file:
        file.truncate(SIZE)
    return tmp_path / "target"


@contextmanager
def relayed(target, disk):
    """Yield qemu-nbd's process, and a list that gets the relay once a client has connected."""
    path, relays = target.with_name("theirs"), []
    argv = ["qemu-nbd", "--format=raw", "--export-name=drive-a", "--socket", path, target]

    def serve(listener):
        client = SocketDuplex(listener.accept()[0])
        connection = socket.socket(socket.AF_UNIX)
        while connection.connect_ex("theirs"):
            time.sleep(0.01)
        relays.append(Relay(client, SocketDuplex(connection), {"drive-a": disk}.__getitem__))
        relays[0].run()

    with subprocess.Popen(argv) as server, byte_streams.listen("ours") as listener:
        in_background(serve, listener)
        try:
            yield server, relays
        finally:
            server.kill()


def qemu_io(*commands):
    words = [word for command in commands for word in ("-c", command)]
    return ["qemu-io", "-f", "raw", "--discard=unmap", *words, URI]


def test_zeros_that_are_written_out_leave_an_empty_image_sparse(target):
    data = bytearray(SIZE)
    data[5 * MIB : 6 * MIB + 1] = random.Random(1).randbytes(MIB) + b"x"
    target.with_name("original").write_bytes(data)
    with relayed(target, disk := MirroredDisk(SIZE, is_empty=True)):
        convert = ["qemu-img", "convert", "-n", "-W", "-S0", "-f", "raw", "-O", "raw"]
        subprocess.run([*convert, "original", URI], check=True)
    assert target.read_bytes() == data
    assert disk.sent == MIB + GRANULE
    assert target.stat().st_blocks * 512 < 2 * MIB


@pytest.mark.parametrize("is_empty", [True, False])
def test_any_writes_give_what_they_would_give_without_the_relay(target, is_empty):
    chance, expected, commands = random.Random(2), bytearray(2 * MIB), []
    if not is_empty:
        expected[:] = b"\7" * len(expected)
        with target.open("r+b") as file:
            file.write(expected)
    for _ in range(200):
        offset, length = 512 * chance.randrange(3000), 512 * chance.randrange(1, 500)
        value = chance.choice([0, 0, 0, 9])
        expected[offset : offset + length] = bytes([value]) * length
        how = "-z" if not value and chance.random() < 0.5 else f"-P {value}"
        commands.append(f"write -q {how} {offset} {length}")
    with relayed(target, MirroredDisk(SIZE, is_empty)):
        subprocess.run(qemu_io(*commands), check=True)
    assert target.read_bytes()[: len(expected)] == expected


def test_what_is_discarded_is_remembered_until_it_is_written(target):
    with relayed(target, disk := MirroredDisk(SIZE, is_empty=True)):
        subprocess.run(qemu_io("discard -q 1M 1M", "write -q 1M 512"), check=True)
    assert list(disk.discarded.outside(0, 3 * MIB)) == [(0, MIB + GRANULE), (2 * MIB, MIB)]


def test_a_discard_leaves_nothing_of_a_deleted_volume(target):
    """This qemu-nbd ignores discards, as many disks do."""
    target.write_bytes(b"\7" * SIZE)
    with relayed(target, MirroredDisk(SIZE, is_empty=False, has_old_data=True)):
        subprocess.run(qemu_io("write -q -P 9 0 1M", "discard -q 0 2M"), check=True)
    assert target.read_bytes()[: 3 * MIB] == b"\11" * MIB + bytes(MIB) + b"\7" * MIB


def test_a_silent_destination_is_noticed_and_an_interrupt_frees_the_writer(target):
    with relayed(target, disk := MirroredDisk(SIZE, is_empty=True)) as (server, relays):
        with subprocess.Popen(qemu_io(), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:

            def write():
                client.stdin.write(b"write 0 512\n")
                client.stdin.flush()

            write()
            assert b"wrote 512" in client.stdout.readline()
            relays[0].flush()
            assert relays[0].silence == 0
            server.send_signal(signal.SIGSTOP)
            write()
            while not relays[0].silence:
                time.sleep(0.01)
            relays[0].interrupt()
            assert b"write failed" in client.communicate()[0]
    assert disk.sent == 1024


def test_a_granule_is_added_only_whole_and_removed_by_any_part():
    granules = Granules(4 * GRANULE)
    granules.put(1, 10, True)
    granules.put(1, 3 * GRANULE, True)
    granules.put(3 * GRANULE - 1, 1, False)
    assert list(granules.outside(5, 3 * GRANULE)) == [(5, GRANULE - 5), (2 * GRANULE, GRANULE + 5)]
