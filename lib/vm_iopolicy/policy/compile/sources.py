"""Reads the text of the policy files. For a file that cannot be read, it gives the reason."""

from __future__ import annotations

import codecs
import os
import stat

from vm_iopolicy.policy.runtime import config_files
from vm_iopolicy.policy.runtime.problems import Invalid, Problem

MAX_BYTES = 256 * 1024

Sources = dict[str, str | Problem]


def read_all(config: str) -> Sources:
    """Return the text or problem of each file, by path. An unreadable folder has an entry too."""
    return scan(config)[0]


def scan(config: str) -> tuple[Sources, list[str]]:
    """Return the same as `read_all`, and also the directories that do not exist."""
    found: Sources = {}
    missing = []
    host = os.path.join(config, config_files.HOST)
    try:
        paths = [host] if config_files.HOST in os.listdir(config) else []
    except FileNotFoundError:
        return {}, [config]
    except OSError:
        paths = [host] if os.path.lexists(host) else []
    for name, suffixes in config_files.FOLDERS.items():
        folder = os.path.join(config, name)
        try:
            entries = config_files.policy_names(os.listdir(folder), suffixes)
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
    names = config_files.listing(config_files.SHIPPED, config_files.SUFFIXES)
    return {
        path: read(path) for path in (os.path.join(config_files.SHIPPED, name) for name in names)
    }


def read(path: str) -> str:
    try:
        # Opening a device can have side effects, so check the type first. O_NONBLOCK is for a
        # FIFO that replaces the file after that check.
        if not stat.S_ISREG(os.stat(path).st_mode):
            hint = "replace it with a file, or move it away"
            raise Invalid(Problem.of_file(path, "is not a regular file", hint))
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
            return decode(path, file.read(MAX_BYTES + 1) or b"")
    except OSError as error:
        if isinstance(error, FileNotFoundError) and os.path.islink(path):
            cause = f"is a link to {os.readlink(path)}, which does not exist"
            raise Invalid(Problem.of_file(path, cause, "fix the link, or remove it")) from None
        raise Invalid(Problem.of_file(path, f"cannot be read: {error.strerror}")) from None


def decode(path: str, data: bytes) -> str:
    if len(data) > MAX_BYTES:
        cause = f"is larger than {MAX_BYTES // 1024} KiB"
        raise Invalid(Problem.of_file(path, cause, "split it, or move what repeats to a profile"))
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "UTF-16" if is_utf16 else "UTF-8"
    try:
        return _normalize(data.decode(encoding))
    except UnicodeDecodeError as error:
        position = position_after(_normalize(data[: error.start].decode(encoding, "replace")))
        cause = f"the byte 0x{data[error.start]:02x} is not valid {encoding}"
        text = _normalize(data.decode(encoding, "replace"))
        raise Invalid(Problem.at(path, text, position, cause, "save the file as UTF-8")) from None


def _normalize(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def position_after(text: str) -> tuple[int, int]:
    """Return the line and column of the character that would follow `text`."""
    return text.count("\n") + 1, len(text) - text.rfind("\n")
