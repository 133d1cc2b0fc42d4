"""The UNIX sockets through which libvirt and QEMU migrate, so that QEMU listens on no port.

Each socket has the same path on both hosts. On the destination QEMU listens on it. On the source
we do, and pass the bytes on.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from urllib.parse import quote

from vm_iopolicy.hypervisors.libvirt.migrate import handshake, manifest
from vm_iopolicy.hypervisors.libvirt.xml import tree
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.hypervisors.libvirt.xml.tree import child, children, text
from vm_iopolicy.hypervisors.migration_driver import Handover, Manifest
from vm_iopolicy.util import byte_streams
from vm_iopolicy.util.byte_streams import Duplex, SocketDuplex
from vm_iopolicy.util.threads import in_background

RUN = "/run/libvirt"
MEMORY, DISKS, CALLS = "m", "d", "c"
LONGEST_NAME = 59  # With it, a path has the 107 bytes that a socket allows.
# libvirt's own command for reaching its daemon through ssh.
HELPER = ("virt-ssh-helper", "qemu:///system")


def path(guest: Manifest, kind: str) -> str:
    """libvirt's AppArmor profile lets a guest's QEMU use a socket whose name ends like this.

    A name that is too long for that is left out, which works only without such a profile.
    """
    ending = f".tunnelmigrate.dest.{guest.name}" if _name_fits(guest) else ""
    return f"{_folder(guest)}/{kind}{ending}"


def uri(guest: Manifest, kind: str) -> str:
    return f"unix://{quote(path(guest, kind))}"


def obstacles(guest: Manifest) -> list[str]:
    labels = children(Definition(guest.details["running"]).root, "seclabel")
    is_confined = any(e.get("model") == "apparmor" and e.get("type") != "none" for e in labels)
    if _name_fits(guest) or not is_confined:
        return []
    return [
        f"has a name of more than {LONGEST_NAME} bytes, for which AppArmor allows QEMU no socket "
        "to migrate through; shut it down, and then migrate it or use virsh domrename"
    ]


def create_folder_for_qemu(guest: Manifest, capabilities: str) -> None:
    """Create the folder on the destination, for the user that libvirt runs QEMU as."""
    _create_folder(guest, 0o700)
    host = child(tree.parse(capabilities, "libvirt's capabilities"), "capabilities", "host")
    for model in children(host, "secmodel"):
        if text(child(model, "model")) == "dac" and (label := text(child(model, "baselabel"))):
            os.chown(_folder(guest), *map(int, label.split(":")))


def remove_folder(guest: Manifest) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(_folder(guest))


def _create_folder(guest: Manifest, mode: int) -> None:
    remove_folder(guest)
    os.mkdir(_folder(guest))
    os.chmod(_folder(guest), mode)


def _folder(guest: Manifest) -> str:
    """No part of a UUID would do, since those that are made from the time share most digits."""
    return f"{RUN}/vmio-{hashlib.sha256(os.fsencode(guest.name)).hexdigest()[:8]}"


def _name_fits(guest: Manifest) -> bool:
    return len(os.fsencode(guest.name)) <= LONGEST_NAME


class Relay:
    """The source's sockets, for the time of one migration. libvirt is to connect to `uri`."""

    def __init__(self, guest: Manifest, handover: Handover) -> None:
        self._guest, self._handover = guest, handover
        self._stack = ExitStack()
        self.uri = f"qemu+unix:///system?socket={quote(path(guest, CALLS))}"

    def __enter__(self) -> None:
        # libvirt gives QEMU's user the socket for the disks. The others stay root's.
        _create_folder(self._guest, 0o711)
        self._stack.callback(remove_folder, self._guest)
        for kind, serve in ((CALLS, self._calls), (DISKS, self._disks), (MEMORY, self._memory)):
            listener = self._stack.enter_context(byte_streams.listen(path(self._guest, kind)))
            os.chmod(path(self._guest, kind), 0o600)
            self._stack.callback(listener.shutdown, socket.SHUT_RDWR)
            in_background(self._accept, listener, serve)

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _accept(self, listener: socket.socket, serve: Callable[[Duplex], None]) -> None:
        """QEMU makes one connection for each disk."""
        while True:
            local = SocketDuplex(listener.accept()[0])
            self._stack.callback(local.interrupt)
            in_background(_serve_and_close, serve, local)

    def _calls(self, client: Duplex) -> None:
        handshake.relay(client, self._handover.run(*HELPER), self._handover)

    def _disks(self, qemu: Duplex) -> None:
        self._handover.carry_disk(qemu, path(self._guest, DISKS), manifest.exports(self._guest))

    def _memory(self, qemu: Duplex) -> None:
        """libvirt connects once the disks are copied, and QEMU waits until we read."""
        self._handover.before_memory()
        self._handover.carry_memory(qemu, path(self._guest, MEMORY))


def _serve_and_close(serve: Callable[[Duplex], None], local: SocketDuplex) -> None:
    """After an error, the closed socket makes libvirt give up. The handover keeps the error.

    To shut the socket down is not enough. If it is full, QEMU goes on waiting until it can write,
    and the guest hangs as soon as libvirt cancels the mirror.
    """
    try:
        serve(local)
    finally:
        local.close()
