"""The options of `vm-iopolicy migrate`, and the checks of their values."""

from __future__ import annotations

import os
import re
from typing import Any, NamedTuple

from vm_iopolicy.hypervisors.migration_driver import known_fields
from vm_iopolicy.storage import iscsi_initiator
from vm_iopolicy.storage.iscsi_initiator import Link
from vm_iopolicy.util.errors import Refused

LINK_TIMEOUT = 20
TIMEOUT = 3600
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
_LUN = re.compile(
    rf"iscsi://(?:({_NAME})|\[([0-9A-Fa-f:.]+)\])(?::([0-9]{{1,5}}))?"
    r"/((?:iqn|eui|naa)\.[A-Za-z0-9.:_-]{1,219})/([0-9]{1,4})"
)


class Options(NamedTuple):
    host: str
    group: str | None = None
    via: list[Any] | None = None  # An iscsi_initiator.Link.
    bandwidth: int | None = None
    suspend: bool = False
    keep_source: bool = False
    link_timeout: int = LINK_TIMEOUT
    mappings: dict[str, str] | None = None
    max_downtime: float | None = None
    timeout: int = TIMEOUT  # The seconds that the transfer of the memory may take.
    trim: bool = False
    wipe_source: bool = False
    encrypt: bool = True

    @classmethod
    def of(cls, record: dict[str, Any]) -> Options:
        return cls(**known_fields(cls, record))


def host_of(text: str) -> str:
    """Check a host name strictly: xl puts it into a shell command, and libvirt into a URI."""
    if not re.fullmatch(rf"(?:root@)?(?:{_NAME}|[0-9A-Fa-f]*:[0-9A-Fa-f:.]+)", text):
        raise Refused(
            f"{text!r} is not a host's name or address",
            "a port, a key or a jump host goes into root's ~/.ssh/config",
        )
    return text


def mappings_of(texts: list[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in texts:
        old, new = (os.path.normpath(p) if p else "" for p in text.partition("=")[::2])
        if not (old and new):
            raise Refused(f"--map takes FROM=TO, and not {text!r}")
        if os.path.isabs(old) != os.path.isabs(new):
            raise Refused(f"--map {text}: either both or neither must be a path from /")
        if found.setdefault(old, new) != new:
            raise Refused(f"--map gives {old} two names: {found[old]} and {new}")
    return found


def lun_of(text: str, secrets_file: str | None) -> Link:
    found = _LUN.fullmatch(text)
    if not found or not 0 < int(found[3] or 1) < 2**16:
        # The message does not repeat the text, which may hold a password.
        raise Refused(
            "--via takes iscsi://HOST[:PORT]/TARGET/LUN",
            "a user name and a password go into a file: --via-secrets FILE",
        )
    secrets = _secrets(secrets_file) if secrets_file else {}
    return Link(found[1] or found[2], int(found[3] or 3260), found[4], int(found[5]), secrets)


def _secrets(path: str) -> dict[str, str]:
    """Read CHAP settings in the format of iscsid.conf. Other settings are ignored."""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        pairs = [[part.strip() for part in line.partition("=")] for line in file]
    found = {
        name: value.removeprefix('"').removesuffix('"') if value[0] == value[-1] else value
        for key, _, value in pairs
        if value and (name := key.removeprefix(iscsi_initiator.AUTH)) in iscsi_initiator.SECRETS
    }
    if set(found) not in ({*iscsi_initiator.SECRETS[:2]}, {*iscsi_initiator.SECRETS}):
        raise Refused(
            f"{path} must set {iscsi_initiator.AUTH}username and {iscsi_initiator.AUTH}password",
            "for mutual CHAP, also username_in and password_in",
        )
    return found
