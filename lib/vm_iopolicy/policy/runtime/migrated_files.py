"""Stores the policy files that came with a guest that was migrated to this host.

Each such guest has a config directory of its own inside the state directory. It is used only while
none of this host's own files matches the domain.
"""

from __future__ import annotations

import os

from vm_iopolicy.policy.runtime import config_files
from vm_iopolicy.util.paths import Paths, file_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy

FOLDER = "travelled"


def find(paths: Paths, name: str) -> Paths | None:
    """Return the paths of the domain's migrated policy, if it has one. Every hook calls this."""
    if not os.path.isdir(paths.in_state(FOLDER)):
        return None
    own = _paths(paths, name)
    return own if os.path.isdir(own.config) else None


def pack(policy: Policy) -> dict[str, str]:
    """Return each file's text by its relative path. Shipped profiles are on every host already."""
    return {
        "/".join(path.split("/")[-2:]): text
        for path, text in policy.texts.items()
        if not path.startswith(f"{config_files.SHIPPED}/")
    }


def receive(paths: Paths, name: str, texts: dict[str, str]) -> None:
    discard(paths, name)
    unpack(paths.config, _paths(paths, name).config, texts)


def unpack(config: str, folder: str, texts: dict[str, str]) -> None:
    """Write the files into `folder`, and link the rules of `config` so that they apply too."""
    from vm_iopolicy.util import files
    from vm_iopolicy.util.errors import Refused

    for path, text in texts.items():
        kind, _, file = path.partition("/")
        is_plain = "/" not in file and file.endswith(config_files.SUFFIXES)
        if (
            kind not in (config_files.DOMAINS, config_files.PROFILES, config_files.GROUPS)
            or not is_plain
        ):
            raise Refused(f"{path!r} is not the name of a policy file")
        files.write_atomically(os.path.join(folder, path), text.encode())
    if os.path.isdir(rules := os.path.join(config, config_files.RULES)):
        os.symlink(rules, os.path.join(folder, config_files.RULES))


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
