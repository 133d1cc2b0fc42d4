"""One actor at a time on a domain's volumes, on each host. No hook takes these."""

from __future__ import annotations

import os

from vm_iopolicy.host import kernel
from vm_iopolicy.util import files
from vm_iopolicy.util.paths import RUN_DIR, Paths, file_name


def of_domain(paths: Paths, name: str, deadline: float = files.LOCK_DEADLINE) -> files.Lock:
    return files.Lock(paths.in_state("locks", "volumes", file_name(name)), deadline)


def claim(name: str) -> str:
    """From now on, requests that an earlier connection still delivers are refused."""
    token = os.urandom(8).hex()
    files.write_atomically(kernel.path(_path(name)), token.encode())
    return token


def is_current(name: str, token: str | None) -> bool:
    return token is not None and kernel.read_optional(_path(name)) == token


def _path(name: str) -> str:
    return f"{RUN_DIR}/claims/{file_name(name)}"
