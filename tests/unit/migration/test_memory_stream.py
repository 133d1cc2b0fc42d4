"""The memory's window on a modelled link, and both ends of its channel as real processes."""

import random
import socket
from collections import deque

import pytest

from tests.fakes.ssh import route_to_here
from vm_iopolicy.migration import memory_stream
from vm_iopolicy.migration.channel import Channel
from vm_iopolicy.migration.memory_stream import SMALLEST_WINDOW, STEP, Window
from vm_iopolicy.util import byte_streams
from vm_iopolicy.util.byte_streams import SocketDuplex
from vm_iopolicy.util.threads import in_background
from vm_iopolicy.util.units import MIB

MEMORY = random.Random(1).randbytes(8 * MIB + 5)
PATIENCE = 30


def over_a_link(rate, round_trip, pieces=20_000):
    """Return the part of the link that was used at the end, and the last piece's wait."""
    window, replies, arrivals = Window(), deque(), []
    now = free_at = 0.0
    for number in range(1, pieces + 1):
        while window.room <= 0:
            now, total = replies.popleft()
            window.record_acknowledgement(now, total)
        window.record_send(now, STEP)
        free_at = max(now, free_at) + STEP / rate
        replies.append((free_at + round_trip, number * STEP))
        arrivals.append(free_at)
    half = pieces // 2
    return half * STEP / (arrivals[-1] - arrivals[-1 - half]) / rate, free_at - now


@pytest.mark.parametrize("megabits", [50, 1000, 10_000])
@pytest.mark.parametrize("round_trip", [0.0002, 0.02, 0.2])
def test_the_link_is_full_and_its_queue_is_short(megabits, round_trip):
    rate = megabits * 125_000
    used, waited = over_a_link(rate, round_trip)
    assert used > 0.99
    assert waited < 0.05 + round_trip + 4 * STEP / rate


def test_the_window_shrinks_after_a_pause():
    window = Window()
    for number in range(1, 41):
        window.record_send(number / 1000, MIB)
        window.record_acknowledgement((number + 1) / 1000, number * MIB)
    assert window.room == 40 * MIB
    window.record_send(0.2, STEP)
    window.record_acknowledgement(5, 40 * MIB + STEP)
    assert window.room == SMALLEST_WINDOW


@pytest.fixture(params=[None, "127.0.0.1"], ids=["ssh", "tcp"])
def ends(request, tmp_path, monkeypatch):
    """Return the connections of both QEMUs, the channel, and the call that sends through it."""
    monkeypatch.chdir(tmp_path)
    channel = Channel(route_to_here(tmp_path, monkeypatch)._replace(address=request.param))
    with byte_streams.listen("socket") as listener:
        channel.open(socket="socket", is_memory=True)
        destination = SocketDuplex(listener.accept()[0])
    source, ours = map(SocketDuplex, socket.socketpair())
    yield source, destination, channel, in_background(memory_stream.send, ours, channel)
    for each in (source, ours, destination, channel):
        each.interrupt()


def write(connection, data):
    connection.writer.write(data)
    connection.writer.flush()
    connection.end_writing()


@pytest.mark.parametrize("replies_first", [True, False])
def test_each_qemu_gets_every_byte_and_then_the_end(ends, replies_first):
    source, destination, _, sending = ends
    if replies_first:
        write(destination, b"reply")
    in_background(write, source, MEMORY)
    assert in_background(destination.reader.read).result(PATIENCE) == MEMORY
    if not replies_first:
        write(destination, b"reply")
    assert in_background(source.reader.read).result(PATIENCE) == b"reply"
    sending.result(PATIENCE)


@pytest.mark.parametrize("failing", ["qemu", "link"])
def test_a_failure_ends_a_source_that_waits_for_room(ends, failing):
    source, destination, channel, sending = ends
    writing = in_background(write, source, MEMORY)
    assert destination.reader.read(STEP) == MEMORY[:STEP]
    (destination if failing == "qemu" else channel).interrupt()
    sending.result(PATIENCE)
    assert isinstance(writing.exception(PATIENCE), OSError)
