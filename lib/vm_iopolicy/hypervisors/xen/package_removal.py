"""Removes our edits from xl's configs when the package is removed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from vm_iopolicy.hypervisors.xen.xl import config_files, editing, undo_comment
from vm_iopolicy.hypervisors.xen.xl.config import decode
from vm_iopolicy.policy import store
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Error, cause
from vm_iopolicy.util.paths import Paths

# This state file lists the config folders. A purge looks in them for configs that name our scripts.
FOLDERS = "xen-config-folders"


def revert_all(paths: Paths) -> Iterator[str]:
    """Yield each edit that remains. This needs no hypervisor: the host may run without Xen."""
    host = store.load(paths).host
    named = config_files.folders_of(host)
    found = config_files.scan(named)
    for path, problem in found.broken:
        with suppress(OSError), open(path, "rb") as file:
            if undo_comment.is_present(decode(file.read(config_files.LARGEST))):
                yield f"the edits in {path} ({problem})"
    for config in found.configs:
        if editing.is_edited(config):
            try:
                config_files.rewrite(config.origin, config.text, editing.apply_edits(config, {}))
            except (Error, OSError) as error:
                yield f"the edits in {config.origin} ({cause(error)})"
    if "xen" in host:
        listing = "".join(f"{folder}\n" for folder in ["# version 1", *named])
        files.write_atomically(paths.in_state(FOLDERS), listing.encode(errors="surrogateescape"))
