"""Reduces the URI of network storage to the id of its datastore.

An id is itself a URI. It names only the server or the pool, so it never holds a user or a password.
"""

from __future__ import annotations

# The protocols of QEMU's network disks, and the network filesystems.
SCHEMES = (
    *("nfs", "rbd", "nbd", "iscsi", "nvme", "gluster", "cephfs", "cifs"),
    *("http", "https", "ftp", "ftps", "tftp", "ssh", "sheepdog", "vxhs"),
)
SYNONYMS = {"nbds": "nbd", "iser": "iscsi", "smb": "cifs", "glusterfs": "gluster", "nfs4": "nfs"}


def is_uri(source: str) -> bool:
    """As in QEMU, a name is a URI if it has a colon before its first slash."""
    return ":" in source.partition("/")[0]


def scheme_of(uri: str) -> str:
    """Return the protocol, without a transport such as +tcp."""
    scheme = uri.partition(":")[0].partition("+")[0].lower()
    return SYNONYMS.get(scheme, scheme)


def id_of(uri: str) -> str | None:
    """Return None if the protocol is unknown, or if the URI names no server or pool."""
    scheme, rest = scheme_of(uri), uri.partition(":")[2]
    if scheme not in SCHEMES:
        return None
    if scheme == "nbd" and (socket := _socket(rest)):
        return f"nbd:unix:{socket}"
    if scheme in ("rbd", "gluster", "cephfs"):
        # Any server of the cluster gives access to the same pool, volume or filesystem.
        path = rest[2:].partition("/")[2] if rest.startswith("//") else rest
        name = _before(path, "/:?@")
        return f"{scheme}:{name}" if name else None
    # A password may contain any character, so everything before the last @ is dropped.
    host = host_of(rest.removeprefix("//").partition("?")[0].rpartition("@")[2])
    return of_server(scheme, host) if host else None


def of_server(scheme: str, host: str) -> str:
    """Ports are left out, because the exports of one machine compete for its disks and its link."""
    host = host.strip("[]").lower()
    return f"{scheme}://[{host}]" if ":" in host else f"{scheme}://{host}"


def host_of(address: str) -> str:
    """Return the host in text such as host:2049/path or [2001:db8::1]:/path."""
    return address[1:].partition("]")[0] if address.startswith("[") else _before(address, ":/")


def _socket(rest: str) -> str:
    if rest.startswith("unix:"):
        return rest.removeprefix("unix:").partition(":exportname=")[0]
    return rest.partition("socket=")[2].partition("&")[0]


def _before(text: str, separators: str) -> str:
    for separator in separators:
        text = text.partition(separator)[0]
    return text
