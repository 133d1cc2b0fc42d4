"""Finds the tags of a Xen guest.

They are in its xl config. A running guest may have none that has its name: after `xl rename`,
during a migration, or if libvirt has started it. So a file in /run remembers them by its UUID.
"""

from __future__ import annotations

import os
import time
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from vm_iopolicy.host import kernel_files
from vm_iopolicy.hypervisors.xen.xl import config_files, tags_comment
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import RUN_DIR, file_name

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.xen.xl.config import Config
    from vm_iopolicy.policy.runtime.setting_types import HostSettings

VERSION = 1
FOLDER = f"{RUN_DIR}/xen-tags"
# The tags of a guest that does not run are kept for this long, since it may be on its way here.
KEEP_SECONDS = 7 * 24 * 3600


def of_guest(configs: Iterable[Config], uuid: str | None) -> list[str]:
    """`configs` are those that have the guest's name."""
    if found := [tags_comment.read(config) for config in configs]:
        return list(dict.fromkeys(tag for tags in found for tag in tags))
    return _remembered(uuid) if uuid else []


def by_name(name: str, uuid: str | None, host: HostSettings) -> list[str]:
    configs = config_files.scan(config_files.folders_of(host)).configs
    return of_guest((config for config in configs if config.name == name), uuid)


def remember(uuid: str | None, tags: Sequence[str]) -> None:
    if uuid and list(tags) != _remembered(uuid):
        files.write_record(_path(uuid), VERSION, {"tags": list(tags)})


def forget_all_but(running: Container[str | None]) -> None:
    for uuid in kernel_files.entries(FOLDER):
        with suppress(FileNotFoundError):
            if uuid not in running and time.time() - os.path.getmtime(_path(uuid)) > KEEP_SECONDS:
                files.remove(_path(uuid))


def _remembered(uuid: str) -> list[str]:
    with suppress(Refused):
        return list((files.read_record(_path(uuid), VERSION) or {}).get("tags", []))
    return []


def _path(uuid: str) -> str:
    return kernel_files.path(f"{FOLDER}/{file_name(uuid)}")
