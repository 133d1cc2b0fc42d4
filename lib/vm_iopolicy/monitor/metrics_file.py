"""Writes the file of `metrics --output`, which node_exporter's textfile collector reads."""

from __future__ import annotations

import os
import stat
import tempfile

from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Refused


def check_destination(path: str) -> None:
    if not os.path.isdir(folder := os.path.dirname(os.path.abspath(path))):
        raise Refused(f"{folder} is not a directory")
    if not os.path.basename(path) or (
        os.path.lexists(path) and not stat.S_ISREG(os.lstat(path).st_mode)
    ):
        raise Refused(f"{path!r} is not a regular file, so --output will not replace it")


def publish(path: str, text: bytes) -> None:
    """Replace the file atomically.

    node_exporter's user may own the folder, so the temporary file's name must be unpredictable.
    """
    folder, name = os.path.split(os.path.abspath(path))
    try:
        descriptor, temporary = tempfile.mkstemp(prefix=f".{name}.", dir=folder)
    except OSError as error:
        raise OSError(error.errno, error.strerror, folder) from None
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, 0o644)
            file.write(text)
        os.replace(temporary, path)
    except BaseException:
        files.remove(temporary)
        raise
