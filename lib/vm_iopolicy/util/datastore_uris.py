"""Reduces the URI of network storage to the id of its datastore.

An id is itself a URI. It names only the server or the pool, so it never holds a user or a password.
"""

from __future__ import annotations

# The protocols of QEMU's network disks, and the network filesystems.
SCHEMES = (
    *("nfs", "rbd", "nbd", "iscsi", "nvme", "gluster", "cephfs", "cifs"),
    *("http", "https", "ftp", "ftps", "tftp", "ssh", "sheepdog", "vxhs"),
)
# Any server of these gives access to the same pool, volume or filesystem, so the id names that.
CLUSTERS = ("rbd", "gluster", "cephfs")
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
    if scheme in CLUSTERS:
        path = rest[2:].partition("/")[2] if rest.startswith("//") else rest
        name = _before(path, "/:?@")
        return f"{scheme}:{name}" if name else None
    address = rest.removeprefix("//")
    host = host_of(address)
    port = _before(address, "/?").removeprefix(f"[{host}]").removeprefix(host)
    # A password may contain any character, so everything before the last @ is dropped.
    if not _is_host(host) or port.strip(":0123456789"):
        host = host_of(address.rpartition("@")[2])
    return of_server(scheme, host) if _is_host(host) else None


def of_parts(protocol: str, host: str | None, name: str | None, socket: str | None) -> str | None:
    """Like `id_of`, for a source that is given in parts. `name` starts with the pool or volume."""
    if scheme_of(protocol) in CLUSTERS:
        return id_of(f"{protocol}:{(name or '').lstrip('/')}")
    if host:
        return id_of(of_server(protocol, host))
    return f"nbd:unix:{socket}" if socket and protocol == "nbd" else None


def from_qemu(name: str) -> str:
    """Turn QEMU's file: and json: names into a path or URI. The result is empty if that fails."""
    if not name.startswith("json:"):
        return name.removeprefix("file:")
    import json

    # The options may be nested or have dotted keys, so only the last word of each key is used.
    options: dict[str, str] = {}

    def note(pairs: list[tuple[str, object]]) -> None:
        for key, value in pairs:
            word = key.rpartition(".")[2]
            if isinstance(value, str) and (word != "driver" or scheme_of(value) in SCHEMES):
                options.setdefault(word, value)

    try:
        json.loads(name.removeprefix("json:"), object_pairs_hook=note)
    except (ValueError, RecursionError):
        return ""
    get = options.get
    host = get("host") or host_of(get("portal", ""))
    by_parts = of_parts(get("driver", ""), host, get("pool") or get("volume"), get("path"))
    return by_parts or get("filename") or get("url") or ""


def of_server(scheme: str, host: str) -> str:
    """Ports are left out, because the exports of one machine compete for its disks and its link."""
    host = host.strip("[]").lower()
    return f"{scheme}://[{host}]" if ":" in host else f"{scheme}://{host}"


def host_of(address: str) -> str:
    """Return the host in text such as host:2049/path or [2001:db8::1]:/path."""
    return address[1:].partition("]")[0] if address.startswith("[") else _before(address, ":/?")


def _is_host(text: str) -> bool:
    return bool(text) and all(each.isalnum() or each in ".-_:" for each in text)


def _socket(rest: str) -> str:
    if rest.startswith("unix:"):
        return rest.removeprefix("unix:").partition(":exportname=")[0]
    return rest.partition("socket=")[2].partition("&")[0]


def _before(text: str, separators: str) -> str:
    for separator in separators:
        text = text.partition(separator)[0]
    return text
