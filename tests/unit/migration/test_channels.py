"""Both ends of a channel, as real processes, with real files."""

import os
import random
import socket
import subprocess
from contextlib import contextmanager

import pytest

from tests.fakes.ssh import route_to_here
from vm_iopolicy.migration import locks
from vm_iopolicy.migration.channel import Channel
from vm_iopolicy.migration.copier import session
from vm_iopolicy.migration.copier.copier import Copier, Differs
from vm_iopolicy.migration.copier.disks import GRANULE, Disk
from vm_iopolicy.migration.copier.stream import Bandwidth
from vm_iopolicy.migration.transport import PeerUnreachable
from vm_iopolicy.util import byte_streams
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.threads import in_background
from vm_iopolicy.util.units import MIB

SIZE = 70 * MIB + 123
NOISE = random.Random(1).randbytes(2 * MIB)


@pytest.fixture(autouse=True)
def one_writer(monkeypatch):
    monkeypatch.setattr(session, "MOST_WRITERS", 1)


@pytest.fixture
def route(tmp_path, monkeypatch):
    return route_to_here(tmp_path, monkeypatch)


def sparse(path, *pieces):
    with path.open("wb") as file:
        file.truncate(SIZE)
        for offset, data in pieces:
            file.seek(offset)
            file.write(data)
    return path


@pytest.fixture
def original(tmp_path):
    """It has data, written zeros, holes, and an end that is inside a sector."""
    pieces = (0, NOISE), (2 * MIB, bytes(3 * MIB)), (40 * MIB + 5, b"x"), (SIZE - 3, b"end")
    return sparse(tmp_path / "original", *pieces)


@contextmanager
def copier_of(route, original, copy, size=SIZE, image_format="raw"):
    bandwidth = Bandwidth(None)
    sources, targets = ([Disk(str(path), size, image_format)] for path in (original, copy))
    with session.open_pools(session.log_in(route), sources, targets, bandwidth) as pools:
        yield Copier(sources, *pools, lambda: None, lambda *_: None), bandwidth


@pytest.mark.parametrize("address", [None, "127.0.0.1"], ids=["ssh", "tcp"])
def test_only_data_is_sent_and_the_copy_is_sparse(route, original, tmp_path, address):
    copy = sparse(tmp_path / "copy")
    with copier_of(route._replace(address=address), original, copy) as (copier, bandwidth):
        copier.copy([0], is_resumed=False)
        copier.finish()
    assert copy.read_bytes() == original.read_bytes()
    assert bandwidth.sent == len(NOISE) + GRANULE + 123
    assert copy.stat().st_blocks * 512 < 3 * MIB


def test_what_another_tenant_has_left_in_the_new_volume_is_zeroed(route, original, tmp_path):
    copy = sparse(tmp_path / "copy", (3 * MIB, NOISE), (39 * MIB, NOISE), (SIZE - 99, b"secret"))
    with copier_of(route, original, copy) as (copier, _):
        copier.copy([0], is_resumed=False)
    assert copy.read_bytes() == original.read_bytes()


def test_a_resumed_copy_sends_only_what_is_missing(route, original, tmp_path):
    copy = sparse(tmp_path / "copy", (0, NOISE))
    with copier_of(route, original, copy) as (copier, bandwidth):
        copier.copy([0], is_resumed=True)
    assert copy.read_bytes() == original.read_bytes()
    assert bandwidth.sent == GRANULE + 123


def test_the_destinations_error_names_the_host_and_the_cause(route, original, tmp_path):
    with copier_of(route, original, tmp_path / "missing") as (copier, _):
        with pytest.raises(Error, match=r"host2\.invalid: .*missing: No such file"):
            copier.copy([0], is_resumed=False)


def test_a_new_claim_ends_the_old_channels(route, original, tmp_path):
    copy = sparse(tmp_path / "copy")
    with copier_of(route, original, copy) as (copier, _):
        locks.claim("db")
        locks.wait_for_channels("db")
        with pytest.raises(PeerUnreachable):
            copier.copy([0], is_resumed=False)
    assert copy.read_bytes() == bytes(SIZE)
    with pytest.raises(Error, match="a newer connection"), copier_of(route, original, copy):
        pass


def test_the_port_serves_only_a_connection_with_the_secret(route, tmp_path):
    ssh = Channel(route)._ssh
    request = {"domain": "db", "token": route.token, "address": "127.0.0.1", "disks": []}
    answer = ssh.ask(request)
    end_of_batch = bytes(15)
    for secret, reply in (("0" * 64, b""), (answer["secret"], b'{"result": []}\n')):
        with socket.create_connection(("127.0.0.1", answer["port"])) as connection:
            connection.sendall(secret.encode() + end_of_batch)
            assert connection.recv(99) == reply
    ssh.interrupt()


@pytest.mark.parametrize("address", [None, "127.0.0.1"], ids=["ssh", "tcp"])
def test_a_socket_gets_every_byte_and_then_the_end(route, tmp_path, monkeypatch, address):
    monkeypatch.chdir(tmp_path)

    def qemu(listener):
        connection = byte_streams.SocketDuplex(listener.accept()[0])
        connection.writer.write(b"greeting")
        connection.writer.flush()
        received = connection.reader.read()
        connection.interrupt()
        return received

    with byte_streams.listen("socket") as listener:
        receiving, channel = in_background(qemu, listener), Channel(route._replace(address=address))
        channel.open(socket="socket")
        channel.write(NOISE * 4)
        channel.flush()
        channel.end_writing()
        assert (channel.reader.read(), receiving.result()) == (b"greeting", NOISE * 4)
        channel.interrupt()


def test_qcow2_images_are_compared_by_what_the_guest_sees(route, tmp_path):
    def image(name, *writes):
        path = tmp_path / f"{name}, a: b"
        subprocess.run(["qemu-img", "create", "-q", "-f", "qcow2", path, "8M"], check=True)
        orders = [word for write in writes for word in ("-c", f"write -q {write}")]
        subprocess.run(["qemu-io", "-f", "qcow2", *orders, path], check=True)
        return path

    original = image("original", "-P 1 0 1M", "-c -P 2 5M 64k")
    same = image("same", "-P 2 5M 64k", "-P 0 2M 1M", "-P 1 0 1M")
    other = image("other", "-P 1 0 1M", "-P 2 5M 64k", f"-P 3 {5 * MIB + 8192} 512")
    with copier_of(route, original, same, 8 * MIB, "qcow2") as (copier, _):
        copier.compare([0], lambda _: False)
        copier.finish()
    size = os.path.getsize(other)
    with copier_of(route, original, other, 8 * MIB, "qcow2") as (copier, bandwidth):
        copier.compare([0], lambda _: False)
        with pytest.raises(Differs, match=f"at byte {5 * MIB + 8192}$"):
            copier.finish()
    assert (bandwidth.sent, os.path.getsize(other)) == (0, size)
