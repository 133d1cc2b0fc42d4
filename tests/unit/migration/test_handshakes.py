"""The relays that hold a hypervisor's handshake back until the disks have been checked."""

import socket
import struct
import subprocess
from pathlib import Path

import pytest

from vm_iopolicy.hypervisors.libvirt.migrate import handshake as libvirt_handshake
from vm_iopolicy.hypervisors.xen.migrate import handshake as xl_handshake
from vm_iopolicy.util.byte_streams import SocketDuplex
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.threads import in_background

CALL, REPLY = 0, 1
PREPARE, FINISH = 303, 306


class Handover:
    def __init__(self, passes):
        self.passes, self.calls = passes, []

    def when_stopped(self):
        self.calls.append("stopped")
        if not self.passes:
            raise Error("a flush has failed")

    def when_released(self):
        self.calls.append("released")


def message(procedure, kind, status=0, last=0):
    return struct.pack("!7I8si", 40, 0x20008086, 1, procedure, kind, 7, status, b"argument", last)


@pytest.mark.parametrize(
    ("sent", "passes", "received", "status", "calls"),
    [
        (message(PREPARE, CALL), False, message(PREPARE, CALL), 0, []),
        (message(FINISH, CALL), True, message(FINISH, CALL), 0, ["stopped", "released"]),
        (message(FINISH, CALL), True, message(FINISH, CALL), 1, ["stopped"]),
        (message(FINISH, CALL), False, message(FINISH, CALL, last=1), 1, ["stopped"]),
        (message(FINISH, CALL, last=1), True, message(FINISH, CALL, last=1), 1, []),
    ],
    ids=["another call", "success", "refused there", "failed check", "cancelled by libvirt"],
)
def test_libvirt_finishes_only_after_the_check(sent, passes, received, status, calls):
    (client, ours), (theirs, daemon) = socket.socketpair(), socket.socketpair()
    handover = Handover(passes)
    in_background(libvirt_handshake.relay, SocketDuplex(ours), SocketDuplex(theirs), handover)
    with client, daemon:
        client.sendall(sent)
        assert daemon.recv(99) == received
        daemon.sendall(reply := message(struct.unpack_from("!4I", sent)[3], REPLY, status))
        daemon.shutdown(socket.SHUT_WR)
        assert client.makefile("rb").read() == reply
    assert handover.calls == calls


@pytest.mark.parametrize(
    ("passes", "heard", "calls"),
    [(True, b"banner\nready", ["stopped", "released"]), (False, b"banner\n", ["stopped"])],
)
def test_xl_hears_of_the_arrival_only_after_the_check(tmp_path, monkeypatch, passes, heard, calls):
    wrapper = tmp_path / "xl-ssh"
    wrapper.symlink_to(Path(__file__).parents[3] / "libexec/xl-ssh")
    (tmp_path / "ssh").write_text('#!/bin/sh\necho banner; read -r memory; printf "$memory"\n')
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setattr(xl_handshake, "WRAPPER", str(wrapper))
    monkeypatch.setattr(xl_handshake, "RUN_DIR", str(tmp_path))
    handover = Handover(passes)
    with xl_handshake.relayed(handover) as ssh:
        argv = ["sh", "-c", f"exec {ssh} host2 xl migrate-receive"]
        done = subprocess.run(argv, input=b"ready\n", capture_output=True, timeout=60, check=True)
    assert (done.stdout, handover.calls) == (heard, calls)
