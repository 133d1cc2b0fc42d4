"""One domain's policy, with the file and line of each value."""

from __future__ import annotations

from vm_iopolicy.policy.runtime import contradictions, layering, patterns
from vm_iopolicy.policy.runtime.entry import Entry
from vm_iopolicy.policy.runtime.layering import DOMAIN, present
from vm_iopolicy.policy.runtime.problems import Fault

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    from vm_iopolicy.policy.runtime.compiled import File
    from vm_iopolicy.policy.runtime.settings import (
        DiskSettings,
        DomainSettings,
        GroupIo,
        Limit,
        NicSettings,
    )

    # By section and device: settings in the policy's words.
    ByHand = dict[tuple[str, str], dict[str, Any]]


class Policy:
    def __init__(
        self,
        layers: list[File],
        group_file: Callable[[str], File],
        overrides: Sequence[File] = (),
        yielding: bool = False,
    ) -> None:
        """`layers` come lowest first. Raises Refused if they contradict one another.

        With `yielding`, a value that contradicts an override is left out instead.
        """
        self.layers = layers
        self.group_file = group_file
        self.has_overrides = bool(overrides)
        self._layers = [*layers, *overrides]
        self._yielding = yielding
        self._by_hand: ByHand = {}
        self.scopes = {
            scope: self._consistent(layering.settle_scope(self._layers, scope))
            for scope in layering.scopes(self._layers)
        }
        own = self.scopes[DOMAIN]
        group = [group_file(own["group"].value)] if "group" in own else []
        self._of_group = present(layering.settle_scope(group, DOMAIN))
        if "io.minimum" in own and "io.limit" in self._of_group:
            try:
                contradictions.refuse_minimum_above(own["io.minimum"], self._of_group["io.limit"])
            except Fault:
                if not yielding:
                    raise
                del own["io.minimum"]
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
        settings: DiskSettings = _plain(self._consistent(self._of_disk(name, removable)))
        return settings

    def nic(self, names: list[str]) -> NicSettings:
        settings: NicSettings = _plain(present(self._of_nic(names)))
        return settings

    def over(self, by_hand: ByHand) -> Policy:
        """The same policy, for a definition whose devices have these limits of their own."""
        import copy

        policy = copy.copy(self)
        policy._by_hand = by_hand
        return policy

    def overridden(self, disks: list[str], nics: list[list[str]]) -> set[str]:
        """The keys of these devices and of the domain, as reports name them."""
        places = {DOMAIN: self.scopes[DOMAIN]}
        places |= {("disks", name): self._of_disk(name, False) for name in disks}
        places |= {("network", names[0]): self._of_nic(names) for names in nics}
        return {
            layering.dotted(scope, key)
            for scope, entries in places.items()
            for key, entry in entries.items()
            if entry.is_override
        }

    def unmatched_devices(self, disks: list[str], nics: list[list[str]]) -> list[str]:
        known = {"disks": disks, "network": _nic_names([name for nic in nics for name in nic])}
        return [
            f"{section}.{selector}"
            for (section, selector), entries in self.scopes.items()
            if section and entries and selector != "*"
            if not layering.selects(selector, known[section])
        ]

    def device_warnings(self, disks: list[str], nics: list[list[str]]) -> list[str]:
        has = {"disks": disks, "network": [" or ".join(names) for names in nics]}
        return [
            f"{key} matches nothing; the domain has "
            + (", ".join(has[key.partition(".")[0]]) or "no such device")
            for key in self.unmatched_devices(disks, nics)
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

    def is_overridden(self, key: str) -> bool:
        """For a key as reports name it, whichever glob gave the value."""
        section, _, rest = key.partition(".")
        if section != "disks":
            return key in self.overridden([], [[rest.rpartition(".")[0]]] if rest else [])
        return key in self.overridden([rest.partition(".")[0]], [])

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

    def _of_disk(self, name: str, removable: bool) -> dict[str, Entry]:
        def applies(selector: str) -> bool:
            return selector == name if removable else patterns.matches(selector, name)

        return layering.settle(self._layers, "disks", applies, self._by_hand.get(("disks", name)))

    def _of_nic(self, names: list[str]) -> dict[str, Entry]:
        known = _nic_names(names)
        own = self._by_hand.get(("network", names[0])) if names else None
        return layering.settle(self._layers, "network", lambda it: layering.selects(it, known), own)

    def _consistent(self, settled: dict[str, Entry]) -> dict[str, Entry]:
        entries = present(settled)
        if self._yielding and any(entry.is_override for entry in entries.values()):
            from vm_iopolicy.policy.runtime import overlay

            return overlay.make_way(entries)
        contradictions.refuse(entries)
        return entries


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
