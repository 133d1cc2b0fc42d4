"""The text of the policy files, or the reason that one has none."""

from __future__ import annotations

import codecs
import os
import stat

from vm_iopolicy.policy import layout
from vm_iopolicy.policy.problems import Invalid, Problem

MAX_BYTES = 256 * 1024

Sources = dict[str, str | Problem]


def read_all(config: str) -> Sources:
    """By path. A folder that cannot be listed has an entry of its own."""
    found: Sources = {}
    host = os.path.join(config, layout.HOST)
    paths = [host] if os.path.lexists(host) else []
    for name, suffixes in layout.FOLDERS.items():
        folder = os.path.join(config, name)
        try:
            if os.path.islink(folder):
                os.stat(folder)
            paths += [os.path.join(folder, entry) for entry in layout.listing(folder, suffixes)]
        except OSError as error:
            found[folder] = Problem.of_file(folder, f"cannot be listed: {error.strerror}")
    for path in paths:
        try:
            found[path] = read(path)
        except Invalid as error:
            found[path] = error.problems[0]
    return found


def read_shipped() -> dict[str, str]:
    names = layout.listing(layout.SHIPPED, layout.SUFFIXES)
    return {path: read(path) for path in (os.path.join(layout.SHIPPED, name) for name in names)}


def read(path: str) -> str:
    try:
        # Opening a device can act on it, and a FIFO can take the file's place after the stat.
        if not stat.S_ISREG(os.stat(path).st_mode):
            hint = "replace it with a file, or move it away"
            raise Invalid(Problem.of_file(path, "is not a regular file", hint))
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
            return decode(path, file.read(MAX_BYTES + 1) or b"")
    except OSError as error:
        if isinstance(error, FileNotFoundError) and os.path.islink(path):
            cause = f"is a link to {os.readlink(path)}, which does not exist"
            raise Invalid(Problem.of_file(path, cause, "mend the link, or remove it")) from None
        raise Invalid(Problem.of_file(path, f"cannot be read: {error.strerror}")) from None


def decode(path: str, data: bytes) -> str:
    if len(data) > MAX_BYTES:
        cause = f"is larger than {MAX_BYTES // 1024} KiB"
        raise Invalid(Problem.of_file(path, cause, "split it, or move what repeats to a profile"))
    hint = "save the file as UTF-8"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise Invalid(Problem(path, 1, 1, "the text is UTF-16, not UTF-8", "", hint))
    data = data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        before = data[: error.start].decode()
        cause = f"the byte 0x{data[error.start]:02x} is not valid UTF-8"
        text = data.decode(errors="replace")
        raise Invalid(Problem.at(path, text, position_after(before), cause, hint)) from None


def position_after(text: str) -> tuple[int, int]:
    return text.count("\n") + 1, len(text) - text.rfind("\n")
