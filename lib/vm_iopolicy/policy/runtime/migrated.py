"""Policies that came with migrated guests. Each is a config directory in the state directory.

One counts only while none of this host's own files matches its domain.
"""

from __future__ import annotations

import os

from vm_iopolicy.policy.runtime import layout
from vm_iopolicy.util.paths import Paths, file_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy

FOLDER = "travelled"


def find(paths: Paths, name: str) -> Paths | None:
    """On every hook's path."""
    if not os.path.isdir(paths.in_state(FOLDER)):
        return None
    own = _paths(paths, name)
    return own if os.path.isdir(own.config) else None


def pack(policy: Policy) -> dict[str, str]:
    """Each file's text, by its path in a config directory. Every host has the shipped profiles."""
    return {
        "/".join(path.split("/")[-2:]): text
        for path, text in policy.texts.items()
        if not path.startswith(f"{layout.SHIPPED}/")
    }


def receive(paths: Paths, name: str, texts: dict[str, str]) -> None:
    discard(paths, name)
    unpack(paths.config, _paths(paths, name).config, texts)


def unpack(config: str, folder: str, texts: dict[str, str]) -> None:
    """This host's rules hold for it too."""
    from vm_iopolicy.util import files
    from vm_iopolicy.util.errors import Refused

    for path, text in texts.items():
        kind, _, file = path.partition("/")
        is_plain = "/" not in file and file.endswith(layout.SUFFIXES)
        if kind not in (layout.DOMAINS, layout.PROFILES, layout.GROUPS) or not is_plain:
            raise Refused(f"{path!r} is not the name of a policy file")
        files.write_atomically(os.path.join(folder, path), text.encode())
    if os.path.isdir(rules := os.path.join(config, layout.RULES)):
        os.symlink(rules, os.path.join(folder, layout.RULES))


def discard(paths: Paths, name: str) -> None:
    import contextlib
    import shutil

    from vm_iopolicy.policy.runtime import cache

    own = _paths(paths, name)
    for folder in (own.config, os.path.dirname(cache.path(own))):
        shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.rmdir(paths.in_state(FOLDER))


def _paths(paths: Paths, name: str) -> Paths:
    return Paths(paths.in_state(FOLDER, file_name(name)), paths.state)
