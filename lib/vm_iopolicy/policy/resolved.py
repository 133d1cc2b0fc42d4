"""One domain's policy, with the file and line of each value."""

from __future__ import annotations

from vm_iopolicy.policy import contradictions, layering, patterns
from vm_iopolicy.policy.layering import DOMAIN, Entry, present

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from vm_iopolicy.policy.settings import (
        DiskSettings,
        DomainSettings,
        GroupIo,
        Limit,
        NicSettings,
    )
    from vm_iopolicy.policy.shapes import File


class Policy:
    def __init__(self, layers: list[File], group_file: Callable[[str], File]) -> None:
        """`layers` come lowest first. Raises Refused if they contradict one another."""
        self._layers = layers
        self.scopes = {
            scope: present(layering.settle_scope(layers, scope))
            for scope in layering.scopes(layers)
        }
        for entries in self.scopes.values():
            contradictions.refuse(entries)
        own = self.scopes[DOMAIN]
        group = [group_file(own["group"].value)] if "group" in own else []
        self._of_group = present(layering.settle_scope(group, DOMAIN))
        if "io.minimum" in own and "io.limit" in self._of_group:
            contradictions.refuse_minimum_above(own["io.minimum"], self._of_group["io.limit"])
        shared = _plain(self._of_group).get("io", {})
        self.group_weight: int | None = shared.get("weight")
        self.group_limit: Limit = shared.get("limit", {})
        self.disk_weights: list[int] = [
            entries["weight"].value for entries in self.scopes.values() if "weight" in entries
        ]
        self.texts = {file["path"]: file["text"] for file in layers + group}
        self.files = list(self.texts)
        self.settings: DomainSettings = _plain(
            {"io.io_class" if key == "io.class" else key: entry for key, entry in own.items()}
        )

    def disk(self, name: str, removable: bool) -> DiskSettings:
        """Raises Refused if two globs that overlap on this disk contradict each other."""
        entries = present(
            layering.settle(
                self._layers,
                "disks",
                lambda selector: (
                    selector == name if removable else patterns.matches(selector, name)
                ),
            )
        )
        contradictions.refuse(entries)
        settings: DiskSettings = _plain(entries)
        return settings

    def nic(self, names: list[str]) -> NicSettings:
        known = _nic_names(names)
        entries = layering.settle(self._layers, "network", lambda it: layering.selects(it, known))
        settings: NicSettings = _plain(present(entries))
        return settings

    def unmatched_devices(self, disks: list[str], nics: list[list[str]]) -> list[str]:
        known = {"disks": disks, "network": _nic_names([name for nic in nics for name in nic])}
        return [
            f"{section}.{selector}"
            for (section, selector), entries in self.scopes.items()
            if section and entries and selector != "*"
            if not layering.selects(selector, known[section])
        ]

    def origin(self, key: str) -> str | None:
        """The file:line behind a key such as io.weight, disks.vda.limit or group.weight."""
        section, _, rest = key.partition(".")
        if section == "group" and rest:
            entry = self._of_group.get(f"io.{rest}")
        elif section in ("disks", "network"):
            # A bridge's name may hold a dot, and a disk's may be followed by limit.iops.
            name, _, leaf = rest.partition(".") if section == "disks" else rest.rpartition(".")
            entries = present(layering.settle_scope(self._layers, (section, name)))
            entry = entries.get(leaf.partition(".")[0])
        else:
            entry = self.scopes[DOMAIN].get(key)
        return entry.origin if entry else None

    def document(self) -> dict[str, Any]:
        """In the shape of a file and in base units: what rules are checked against."""
        document: dict[str, Any] = _plain(self.scopes[DOMAIN])
        for (section, selector), entries in self.scopes.items():
            if section:
                document.setdefault(section, {})[selector] = _plain(entries)
        return document

    def entry_at(self, keys: tuple[str, ...]) -> Entry | None:
        """The highest entry at, above or beneath these keys of the document."""
        found = []
        for scope, entries in self.scopes.items():
            for key, entry in entries.items():
                route = key.split(".") if scope == DOMAIN else [*scope, key]
                if all(ours == theirs for ours, theirs in zip(route, keys, strict=False)):
                    found.append(entry)
        return max(found, key=lambda entry: entry.depth, default=None)


def of_group(file: File) -> GroupIo:
    found: GroupIo = _plain(present(layering.settle_scope([file], DOMAIN))).get("io", {})
    return found


def _nic_names(names: list[str]) -> list[str]:
    return [name.lower() if patterns.is_mac(name) else name for name in names]


def _plain(entries: dict[str, Entry]) -> Any:
    """Copies, since domains share their profiles' values."""
    plain: dict[str, Any] = {}
    for key, entry in sorted(entries.items()):
        outer, _, inner = key.rpartition(".")
        value = entry.value.copy() if isinstance(entry.value, dict | list) else entry.value
        (plain.setdefault(outer, {}) if outer else plain)[inner] = value
    return plain
