"""The knob that reads and rewrites an xl config file as part of a transaction."""

from __future__ import annotations

from vm_iopolicy.hypervisors.xen.xl import config_files
from vm_iopolicy.hypervisors.xen.xl.config import Config, decode
from vm_iopolicy.util.knob import Knob, Value


class ConfigFile(Knob):
    """Address: the path. Value: the text, which has its own undo comment and needs no journal."""

    kind = "xl-config"

    def __init__(self, config: Config) -> None:
        super().__init__(config.origin)
        self._expected = config.text

    def describe(self) -> str:
        return self.address[0]

    def exists(self) -> bool:
        try:
            # If someone else has rewritten the file meanwhile, it must be left alone.
            return self.read() == self._expected
        except FileNotFoundError:
            return False

    def read(self) -> str:
        with open(self.address[0], "rb") as file:
            return decode(file.read())

    def write(self, value: Value) -> None:
        config_files.rewrite(self.address[0], self._expected, value)
        self._expected = value

    def format(self, value: Value) -> str:
        """Describe the text without showing it, because it may hold a password."""
        return f"a text of {len(value)} characters"
