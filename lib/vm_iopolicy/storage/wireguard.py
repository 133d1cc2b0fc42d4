"""Makes a WireGuard link between two hosts, for one migration. Nothing of it survives a reboot."""

from __future__ import annotations

import base64
import importlib
import ipaddress
import os
import secrets
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from vm_iopolicy.host import kernel_files
from vm_iopolicy.util.errors import Error, Refused

# A part of the link-local range that the clouds' metadata services and BMCs do not use.
ADDRESSES = ipaddress.IPv4Network("169.254.192.0/19")
# A packet with WireGuard's header then fits a network that is itself inside a VXLAN.
MTU = 1360
SCOPE_LINK = 253


class End(NamedTuple):
    """What the other host must know about this end of the link."""

    key: str
    port: int


def check_available() -> None:
    """Opening the socket makes the kernel load its module."""
    try:
        with _netlink("WireGuard"):
            pass
    except Error:
        raise Refused(
            "the kernel has no WireGuard, which encrypts the guest's writes",
            "on a private link, you can use --no-encryption",
        ) from None


def name_of(migration_id: str) -> str:
    return f"vmio{migration_id[:11]}"


def exists(name: str) -> bool:
    return kernel_files.exists(f"/sys/class/net/{name}")


def addresses_in_use() -> list[str]:
    with _netlink("IPRoute") as links:
        entries = links.get_addr(family=socket.AF_INET)
        return [entry.get_attr(key) for entry in entries for key in ("IFA_LOCAL", "IFA_ADDRESS")]


def choose_addresses(taken: list[str]) -> tuple[str, str]:
    while True:
        first = ADDRESSES[2 * secrets.randbelow(ADDRESSES.num_addresses // 2)]
        if {str(first), str(first + 1)}.isdisjoint(taken):
            return str(first), str(first + 1)


def create(name: str, ports: Sequence[int] = ()) -> End:
    """Create the device with a new key, and listen on the first of the ports that is free."""
    remove(name)
    with _netlink("IPRoute") as links:
        links.link("add", ifname=name, kind="wireguard", mtu=MTU, state="up")
    with _netlink("WireGuard") as wireguard:
        wireguard.set(name, private_key=base64.b64encode(os.urandom(32)).decode())
        key = wireguard.info(name)[0].get_attr("WGDEVICE_A_PUBLIC_KEY").decode()
    return End(key, _listen(name, ports) if ports else 0)


def connect(name: str, own: str, other: str, key: str, endpoint: tuple[str, int] | None) -> None:
    """Give the device its address, and admit the other host, which has this public key."""
    peer: dict[str, Any] = {"public_key": key, "allowed_ips": [f"{other}/32"]}
    if endpoint:
        peer["endpoint_addr"], peer["endpoint_port"] = endpoint
    with _netlink("WireGuard") as wireguard:
        wireguard.set(name, peer=peer)
    with _netlink("IPRoute") as links:
        index = socket.if_nametoindex(name)
        links.addr("add", index=index, local=own, address=other, prefixlen=32, scope=SCOPE_LINK)


def remove(name: str) -> None:
    if exists(name):
        with _netlink("IPRoute") as links:
            links.link("del", index=socket.if_nametoindex(name))


def _listen(name: str, ports: Sequence[int]) -> int:
    for port in ports:
        with suppress(Error), _netlink("WireGuard") as wireguard:
            wireguard.set(name, listen_port=port)
            return port
    raise Error(f"the UDP ports {min(ports)} to {max(ports)} are all in use")


@contextmanager
def _netlink(kind: str) -> Iterator[Any]:
    """Open one of pyroute2's sockets. The import is slow, and most migrations do not need it."""
    pyroute2 = importlib.import_module("pyroute2")
    try:
        with getattr(pyroute2, kind)() as opened:
            yield opened
    except pyroute2.NetlinkError as error:
        raise Error(f"cannot configure WireGuard: {os.strerror(error.code)}") from None
