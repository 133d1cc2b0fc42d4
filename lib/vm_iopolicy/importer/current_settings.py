"""Holds the settings that a domain has now, in a policy's words, for either hypervisor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from vm_iopolicy.policy import spelling

DISKS, NETWORK = "disks", "network"
RUNNING = "the running guest"


class ImportedSetting(NamedTuple):
    """One key of a policy file, or keys that belong together, such as a limit and its burst."""

    route: tuple[str, ...]  # The path to the mapping that has the keys, such as ("disks", "vda").
    values: dict[str, Any]  # In base units, or as text if a policy cannot express the value.
    obstacle: str = ""  # Why the setting is left out of the file.
    implied: bool = False  # Whether the value is only the hypervisor's default.

    @property
    def key(self) -> str:
        return ".".join((*self.route, next(iter(self.values))))

    @property
    def formatted(self) -> dict[str, str]:
        """The values as a policy file has them."""
        return {
            name: value if isinstance(value, str) else spelling.setting(name, value)
            for name, value in self.values.items()
        }

    @property
    def shown(self) -> str:
        """The values on one line, for a message that has already named the first key."""
        (_, first), *others = self.formatted.items()
        return ", ".join([first, *(f"{name}: {value}" for name, value in others)])

    def with_obstacle(self, obstacle: str) -> ImportedSetting:
        """Return a copy that is left out of the file for this reason, unless it is empty."""
        return self._replace(obstacle=obstacle)


class SourceSettings(NamedTuple):
    """The settings in one source: a definition, a config, a saved image or the running guest."""

    title: str
    disks: dict[str, bool]  # Whether each disk is removable, by its name.
    nics: dict[str, list[str]]  # All names of each interface, by the name that the file uses.
    settings: list[ImportedSetting]

    def has(self, route: tuple[str, ...]) -> bool:
        """Return whether this source has the device that `route` leads to, if it leads to one."""
        section, *device = route or ("",)
        return not device or device[0] in (self.disks if section == DISKS else self.nics)


class CurrentSettings:
    """The settings of all of a domain's sources, merged."""

    def __init__(self, views: list[SourceSettings], unplanned: Callable[[Any], list[str]]) -> None:
        """`unplanned` takes an inspection, and lists the effects that a plan does not show."""
        self.unplanned = unplanned
        self.disks = {name: each for view in views for name, each in view.disks.items()}
        self.nics = {name: each for view in views for name, each in view.nics.items()}
        stated: dict[str, ImportedSetting] = {}
        for setting in (each for view in views for each in view.settings if not each.implied):
            stated.setdefault(setting.key, setting)
        self.settings = [_agreed(setting, views) for setting in stated.values()]


def _agreed(setting: ImportedSetting, views: list[SourceSettings]) -> ImportedSetting:
    """Leave the setting out if the sources differ, because one value would change one of them."""
    found = [
        (view.title, next((other for other in view.settings if other.key == setting.key), None))
        for view in views
        if view.has(setting.route)
    ]
    if all(other and other.values == setting.values for _, other in found):
        return next((other for _, other in found if other and other.obstacle), setting)
    descriptions = (
        f"{title} has {other.shown if other else 'no such setting'}" for title, other in found
    )
    return setting.with_obstacle(", but ".join(descriptions))
