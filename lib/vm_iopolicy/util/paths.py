"""The paths of the program, its configuration and its state."""

from __future__ import annotations

import os

PROGRAM = "/usr/sbin/vm-iopolicy"
CONFIG_DIR = "/etc/vm-iopolicy"
STATE_DIR = "/var/lib/vm-iopolicy"
RUN_DIR = "/run/vm-iopolicy"
LEDGER = "host.json"
LONGEST_NAME = 200


class Paths:
    """A config directory and a state directory, as --config-dir and --state-dir choose them."""

    def __init__(self, config: str = CONFIG_DIR, state: str = STATE_DIR) -> None:
        self.config = os.path.abspath(config)
        self.state = os.path.abspath(state)

    def in_state(self, *parts: str) -> str:
        return os.path.join(self.state, *parts)

    def record(self, folder: str, key: str) -> str:
        """Return the path of the JSON record for `key` in a folder of the state directory."""
        return self.in_state(folder, f"{file_name(key)}.json")

    def records(self, folder: str) -> list[str]:
        """Return the sorted paths of a folder's records, without the temporary files of writes."""
        found = self.in_state(folder)
        names = os.listdir(found) if os.path.isdir(found) else []
        return [os.path.join(found, name) for name in sorted(names) if not name.startswith(".")]


def file_name(key: str) -> str:
    """Turn any text into a safe file name, by escaping all but letters, digits and dashes."""
    name = "".join(c if c.isascii() and (c.isalnum() or c == "-") else f"%{ord(c):x}" for c in key)
    if len(name) <= LONGEST_NAME:
        return name
    import hashlib

    return name[: LONGEST_NAME - 64] + hashlib.sha256(name.encode()).hexdigest()
