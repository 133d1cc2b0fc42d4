"""Copes with standard streams that are closed, full, or unable to encode a character."""

from __future__ import annotations

import io
import os
import sys
from typing import TextIO


def prepare() -> None:
    """Open /dev/null for each closed stream, and escape what the locale cannot encode."""
    # In this order, each stream gets its usual file descriptor. If that stayed free, a journal or a
    # disk might be opened with it, and would then receive our messages.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            stream = open(os.devnull, mode, errors="backslashreplace")
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def flush() -> None:
    """Raise OSError if output was lost, and keep Python from reporting that again at its exit."""
    try:
        sys.stderr.flush()
    except OSError:
        discard(sys.stderr)
    try:
        sys.stdout.flush()
    except OSError as error:
        discard(sys.stdout)
        raise OSError(error.errno, error.strerror, "standard output") from None


def discard(stream: TextIO) -> None:
    """Send everything that is written to the stream from now on to /dev/null."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
