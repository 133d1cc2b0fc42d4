"""The resolved policy of one domain, with the file and line that set each value."""

from __future__ import annotations

from vm_iopolicy.policy.runtime import contradictions, layering, patterns
from vm_iopolicy.policy.runtime.entry import Entry
from vm_iopolicy.policy.runtime.layering import DOMAIN, present
from vm_iopolicy.policy.runtime.problems import InvalidCombination

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    from vm_iopolicy.policy.runtime.compiled_types import File
    from vm_iopolicy.policy.runtime.problems import Problem
    from vm_iopolicy.policy.runtime.setting_types import (
        DiskSettings,
        DomainSettings,
        GroupIo,
        Limit,
        NicSettings,
    )

    # The limits that were set by hand, by section and device, under the keys that policy files use.
    ManualLimits = dict[tuple[str, str], dict[str, Any]]


class Policy:
    def __init__(
        self,
        layers: list[File],
        group_layers: Callable[[str], list[File]],
        overrides: Sequence[File] = (),
        overrides_win: bool = False,
    ) -> None:
        """`layers` start at the lowest precedence. Raises Refused if they contradict one another.

        With `overrides_win`, a value that contradicts an override is left out instead.
        """
        self.layers = layers
        self.group_layers = group_layers
        self.has_overrides = bool(overrides)
        self._layers = [*layers, *overrides]
        self._overrides_win = overrides_win
        self._manual_limits: ManualLimits = {}
        self.scopes = {
            scope: self._consistent(layering.scope_entries(self._layers, scope))
            for scope in layering.scopes(self._layers)
        }
        own = self.scopes[DOMAIN]
        group = group_layers(own["group"].value) if "group" in own else []
        self._group_entries = present(layering.scope_entries(group, DOMAIN))
        if "io.minimum" in own and "io.limit" in self._group_entries:
            try:
                contradictions.check_minimum(own["io.minimum"], self._group_entries["io.limit"])
            except InvalidCombination:
                if not (overrides_win or self._group_entries["io.limit"].is_override):
                    raise
                del own["io.minimum"]
        shared = _values(self._group_entries).get("io", {})
        self.group_weight: int | None = shared.get("weight")
        self.group_limit: Limit = shared.get("limit", {})
        self.disk_weights: list[int] = [
            entries["weight"].value for entries in self.scopes.values() if "weight" in entries
        ]
        self.texts = {file["path"]: file["text"] for file in layers + group[:1]}
        self.files = list(self.texts)
        self.settings: DomainSettings = _values(
            {"io.io_class" if key == "io.class" else key: entry for key, entry in own.items()}
        )

    def disk(self, name: str, removable: bool) -> DiskSettings:
        """Return a disk's settings. Raises Refused if globs that match it contradict each other."""
        settings: DiskSettings = _values(self._consistent(self._disk_entries(name, removable)))
        return settings

    def nic(self, names: list[str]) -> NicSettings:
        settings: NicSettings = _values(present(self._nic_entries(names)))
        return settings

    @property
    def is_weighted(self) -> bool:
        """Whether the policy has a setting that needs weights to work."""
        io = self.settings.get("io", {})
        return bool(
            "weight" in io or io.get("minimum") or self.disk_weights or "group" in self.settings
        )

    def has_weight_for(self, disk: str) -> bool:
        """Return whether a stated weight or minimum applies to the disk. A group is not enough."""
        io = self.settings.get("io", {})
        if "weight" in io or io.get("minimum") or self.group_weight:
            return True
        return bool(self.disk_weights) and "weight" in self.disk(disk, removable=False)

    def with_manual_limits(self, manual_limits: ManualLimits) -> Policy:
        """Return a copy of the policy for a domain whose devices have these limits set by hand."""
        import copy

        policy = copy.copy(self)
        policy._manual_limits = manual_limits
        return policy

    def overridden(self, disks: list[str], nics: list[list[str]]) -> set[str]:
        """Return the overridden keys of the domain and of these devices, as reports name them."""
        places = {DOMAIN: self.scopes[DOMAIN]}
        places |= {("disks", name): self._disk_entries(name, False) for name in disks}
        places |= {("network", names[0]): self._nic_entries(names) for names in nics}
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

    def dropped_rates(self) -> list[Problem]:
        """Warn of each limit that replaces another file's, and lacks one of its kinds of rate."""
        from vm_iopolicy.policy.runtime import replaced_limits

        return list(replaced_limits.warnings(self.scopes))

    def origin(self, key: str) -> str | None:
        """Return the file:line that set a key such as disks.vda.limit or group.weight."""
        section, _, rest = key.partition(".")
        if section == "group" and rest:
            entry = self._group_entries.get(f"io.{rest}")
        elif section in ("disks", "network"):
            # A bridge's name may contain a dot, and a disk's may be followed by limit.iops.
            name, _, leaf = rest.partition(".") if section == "disks" else rest.rpartition(".")
            entries = present(layering.scope_entries(self._layers, (section, name)))
            entry = entries.get(leaf.partition(".")[0])
        else:
            entry = self.scopes[DOMAIN].get(key)
        return entry.origin if entry else None

    def is_overridden(self, key: str) -> bool:
        """Return whether an override sets a key such as disks.vda.limit, also through a glob."""
        section, _, rest = key.partition(".")
        if section != "disks":
            return key in self.overridden([], [[rest.rpartition(".")[0]]] if rest else [])
        return key in self.overridden([rest.partition(".")[0]], [])

    def document(self) -> dict[str, Any]:
        """Return the policy in the layout of a file, in base units. Rules are checked on this."""
        document: dict[str, Any] = _values(self.scopes[DOMAIN])
        for (section, selector), entries in self.scopes.items():
            if section:
                document.setdefault(section, {})[selector] = _values(entries)
        return document

    def entry_at(self, keys: tuple[str, ...]) -> Entry | None:
        """Return the entry of highest precedence at, above or below this path in `document`."""
        found = []
        for scope, entries in self.scopes.items():
            for key, entry in entries.items():
                route = key.split(".") if scope == DOMAIN else [*scope, key]
                if all(ours == theirs for ours, theirs in zip(route, keys, strict=False)):
                    found.append(entry)
        return max(found, key=lambda entry: entry.depth, default=None)

    def _disk_entries(self, name: str, removable: bool) -> dict[str, Entry]:
        def applies(selector: str) -> bool:
            return selector == name if removable else patterns.matches(selector, name)

        return layering.final_entries(
            self._layers, "disks", applies, self._manual_limits.get(("disks", name))
        )

    def _nic_entries(self, names: list[str]) -> dict[str, Entry]:
        known = _nic_names(names)
        manual = self._manual_limits.get(("network", names[0])) if names else None
        return layering.final_entries(
            self._layers, "network", lambda selector: layering.selects(selector, known), manual
        )

    def _consistent(self, all_entries: dict[str, Entry]) -> dict[str, Entry]:
        entries = present(all_entries)
        if self._overrides_win and any(entry.is_override for entry in entries.values()):
            from vm_iopolicy.policy.runtime import override_merge

            return override_merge.drop_contradictions(entries)
        contradictions.check(entries)
        return entries


def group_settings(layers: list[File]) -> GroupIo:
    found: GroupIo = _values(present(layering.scope_entries(layers, DOMAIN))).get("io", {})
    return found


def _nic_names(names: list[str]) -> list[str]:
    return [name.lower() if patterns.is_mac(name) else name for name in names]


def _values(entries: dict[str, Entry]) -> Any:
    """Return the values as nested dicts. They are copied, because domains share profiles."""
    plain: dict[str, Any] = {}
    for key, entry in sorted(entries.items()):
        outer, _, inner = key.rpartition(".")
        value = entry.value.copy() if isinstance(entry.value, dict | list) else entry.value
        (plain.setdefault(outer, {}) if outer else plain)[inner] = value
    return plain
