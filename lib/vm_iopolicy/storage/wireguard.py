"""Makes a WireGuard link between two hosts, for one migration. Nothing of it survives a reboot."""

from __future__ import annotations

import base64
import ipaddress
import json
import os
import secrets
import shutil
from typing import NamedTuple

from vm_iopolicy.host import commands, kernel_files
from vm_iopolicy.util.errors import Error, Refused

PORTS = range(49215, 49151, -1)
# A part of the link-local range that the clouds' metadata services and BMCs do not use.
ADDRESSES = ipaddress.IPv4Network("169.254.192.0/19")
# A packet with WireGuard's header then fits a network that is itself inside a VXLAN.
MTU = 1360


class End(NamedTuple):
    """What the other host must know about this end of the link."""

    key: str
    port: int


def check_installed() -> None:
    if not shutil.which("wg"):
        raise Refused(
            "wireguard-tools is not installed, and the guest's writes need it to be encrypted",
            "apt install wireguard-tools; on a private link, you can use --no-encryption",
        )


def name_of(migration_id: str) -> str:
    return f"vmio{migration_id[:11]}"


def exists(name: str) -> bool:
    return kernel_files.exists(f"/sys/class/net/{name}")


def addresses_in_use() -> list[str]:
    devices = json.loads(_ip("-json", "-4", "address"))
    entries = (entry for device in devices for entry in device["addr_info"])
    return [entry[key] for entry in entries for key in ("local", "address") if key in entry]


def choose_addresses(taken: list[str]) -> tuple[str, str]:
    while True:
        first = ADDRESSES[2 * secrets.randbelow(ADDRESSES.num_addresses // 2)]
        if {str(first), str(first + 1)}.isdisjoint(taken):
            return str(first), str(first + 1)


def create(name: str, listens: bool) -> End:
    """Create the device with a new key, which never leaves the kernel again."""
    remove(name)
    _ip("link", "add", name, "mtu", str(MTU), "type", "wireguard")
    _wg("set", name, "private-key", "/dev/stdin", feed=base64.b64encode(os.urandom(32)).decode())
    _ip("link", "set", name, "up")
    port = _listen(name) if listens else 0
    return End(_wg("show", name, "public-key").strip(), port)


def connect(name: str, own: str, other: str, key: str, endpoint: tuple[str, int] | None) -> None:
    """Give the device its address, and admit the other host, which has this public key."""
    options = []
    if endpoint:
        address, port = endpoint
        options = ["endpoint", f"[{address}]:{port}" if ":" in address else f"{address}:{port}"]
    _wg("set", name, "peer", key, "allowed-ips", f"{other}/32", *options)
    _ip("address", "add", own, "peer", other, "scope", "link", "dev", name)


def remove(name: str) -> None:
    if exists(name):
        _ip("link", "delete", name)


def _listen(name: str) -> int:
    for port in PORTS:
        try:
            _wg("set", name, "listen-port", str(port))
        except commands.CommandFailed:
            continue
        return port
    raise Error(f"the UDP ports {PORTS[-1]} to {PORTS[0]} are all in use")


def _ip(*arguments: str) -> str:
    return commands.run("ip", *arguments, package="iproute2")


def _wg(*arguments: str, feed: str = "") -> str:
    return commands.run("wg", *arguments, package="wireguard-tools", feed=feed)
