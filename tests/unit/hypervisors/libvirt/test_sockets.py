"""The source's sockets, to which QEMU and libvirt connect during a migration."""

import select
import socket
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest

from vm_iopolicy.hypervisors.libvirt.migrate import manifest, sockets
from vm_iopolicy.util.errors import Error


class SilentDestination:
    """Reads nothing until the link times out. Like the real handover, it keeps the connection."""

    def __init__(self):
        self.timed_out = threading.Event()

    def before_memory(self):
        pass

    def carry_memory(self, qemu, *_):
        self.qemu = qemu
        self.timed_out.wait(30)
        raise Error("the destination has not answered")

    carry_disk = carry_memory


@pytest.mark.parametrize("kind", [sockets.DISKS, sockets.MEMORY])
def test_qemu_stops_waiting_to_write_when_the_destination_is_given_up(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sockets, "RUN", ".")
    monkeypatch.setattr(manifest, "exports", lambda _: {})
    guest, handover = SimpleNamespace(name="db1"), SilentDestination()
    with sockets.Relay(guest, handover), socket.socket(socket.AF_UNIX) as qemu:
        qemu.connect(sockets.path(guest, kind))
        with suppress(BlockingIOError):
            while qemu.send(bytes(65536), socket.MSG_DONTWAIT):
                pass
        handover.timed_out.set()
        # Like QEMU, this call does not take a hang-up as a reason to write.
        assert select.select([], [qemu], [], 10)[1] == [qemu]
        with pytest.raises(ConnectionError):
            qemu.send(b"more")
