"""The text of the policy files, or the reason that one has none."""

from __future__ import annotations

import codecs
import os
import stat

from vm_iopolicy.policy.runtime import layout
from vm_iopolicy.policy.runtime.problems import Invalid, Problem

MAX_BYTES = 256 * 1024

Sources = dict[str, str | Problem]


def read_all(config: str) -> Sources:
    """By path. A folder that cannot be listed has an entry of its own."""
    return scan(config)[0]


def scan(config: str) -> tuple[Sources, list[str]]:
    """What `read_all` returns, and the directories that did not exist when they were read."""
    found: Sources = {}
    missing = []
    host = os.path.join(config, layout.HOST)
    try:
        paths = [host] if layout.HOST in os.listdir(config) else []
    except FileNotFoundError:
        return {}, [config]
    except OSError:
        paths = [host] if os.path.lexists(host) else []
    for name, suffixes in layout.FOLDERS.items():
        folder = os.path.join(config, name)
        try:
            entries = layout.policy_names(os.listdir(folder), suffixes)
            paths += [os.path.join(folder, entry) for entry in entries]
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not os.path.islink(folder):
                missing.append(folder)
                continue
            found[folder] = Problem.of_file(folder, f"cannot be listed: {error.strerror}")
    for path in paths:
        try:
            found[path] = read(path)
        except Invalid as error:
            found[path] = error.problems[0]
    return found, missing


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
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "UTF-16" if is_wide else "UTF-8"
    try:
        return _plain(data.decode(encoding))
    except UnicodeDecodeError as error:
        position = position_after(_plain(data[: error.start].decode(encoding, "replace")))
        cause = f"the byte 0x{data[error.start]:02x} is not valid {encoding}"
        text = _plain(data.decode(encoding, "replace"))
        raise Invalid(Problem.at(path, text, position, cause, "save the file as UTF-8")) from None


def _plain(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def position_after(text: str) -> tuple[int, int]:
    return text.count("\n") + 1, len(text) - text.rfind("\n")
