"""Parses a guest's xl config into its name, UUID, type, disks and NICs, as xl would."""

from __future__ import annotations

from itertools import takewhile
from typing import cast

from vm_iopolicy.hypervisors.xen.xl import disk_spec, syntax
from vm_iopolicy.hypervisors.xen.xl.disk_spec import DiskSpec
from vm_iopolicy.hypervisors.xen.xl.syntax import String
from vm_iopolicy.policy.runtime.patterns import is_uuid
from vm_iopolicy.util.errors import Refused

# xl accepts an abbreviation: it takes the first of these words that starts with the value.
_TYPES = {
    "type": {"hvm": "hvm", "pv": "pv", "pvh": "pvh"},
    "builder": {"hvm": "hvm", "generic": "pv"},
}


def decode(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


class Config:
    """A parsed config. The constructor raises Refused for a text that xl rejects.

    `config_files` caches instances, so never change one. `origin` is the path for messages.
    """

    def __init__(self, text: str, origin: str) -> None:
        self.text = text
        self.origin = origin
        self.settings, self.starts = syntax.parse(text, origin)
        self.name = self.string("name")
        self.uuid = self._uuid()
        self.is_hvm = self._type() == "hvm"
        self.disk_strings = self._members("disk")
        self.disks = [self._disk(string) for string in self.disk_strings]
        self.nics = [_nic(string.value) for string in self._members("vif")]

    def string(self, key: str) -> str | None:
        """Return a key's value as text, or None if the key is absent or holds a list."""
        value = self.settings.get(key)
        return value.value if isinstance(value, String) else None

    def place(self, offset: int) -> str:
        return syntax.place(self.text, self.origin, offset)

    def _members(self, key: str) -> list[String]:
        """Return a list's strings. Like xl, ignore a plain string and stop at a nested list."""
        value = self.settings.get(key)
        members = value if isinstance(value, list) else []
        return cast("list[String]", list(takewhile(lambda m: isinstance(m, String), members)))

    def _disk(self, string: String) -> DiskSpec:
        try:
            return disk_spec.parse(string.value)
        except Refused as error:
            raise Refused(f"{self.place(string.start)}: {error.message}", error.hint) from None

    def _uuid(self) -> str | None:
        uuid = self.string("uuid")
        if uuid is not None and not is_uuid(uuid):
            raise self._refusal("uuid", f"{uuid!r} is not a UUID", "uuidgen prints one")
        return uuid and uuid.lower()

    def _type(self) -> str | None:
        found = None
        for key, words in _TYPES.items():
            if (value := self.string(key)) is None:
                continue
            meant = next((words[word] for word in words if word.startswith(value)), None)
            if meant is None:
                raise self._refusal(
                    key, f"unknown {key} {value!r}", f"choose from {', '.join(words)}"
                )
            if found not in (None, meant):
                raise self._refusal(key, "builder contradicts type", "remove builder")
            found = meant
        return found

    def _refusal(self, key: str, cause: str, hint: str) -> Refused:
        return Refused(f"{self.place(self.starts[key])}: {cause}", hint)


def _nic(spec: str) -> dict[str, str]:
    """Parse a vif spec. A word with no value, such as `untrusted`, gets an empty string."""
    pairs = (word.lstrip(" ").partition("=") for word in spec.split(","))
    return {key: value for key, _, value in pairs if key}
