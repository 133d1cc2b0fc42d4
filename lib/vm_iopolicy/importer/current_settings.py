"""What a domain has, in a policy's words, whatever its hypervisor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from vm_iopolicy.policy import spelling

DISKS, NETWORK = "disks", "network"
RUNNING = "the running guest"


class Setting(NamedTuple):
    """Keys of one mapping that hold only together, such as a limit and its burst."""

    route: tuple[str, ...]  # To that mapping, as in ("disks", "vda").
    values: dict[str, Any]  # In base units. Text where no value of the key could say it.
    obstacle: str = ""  # Why it stays out of the file.
    implied: bool = False  # It is so by default, and nobody has asked for it.

    @property
    def key(self) -> str:
        return ".".join((*self.route, next(iter(self.values))))

    @property
    def spelled(self) -> dict[str, str]:
        return {
            name: value if isinstance(value, str) else spelling.setting(name, value)
            for name, value in self.values.items()
        }

    @property
    def shown(self) -> str:
        (_, first), *others = self.spelled.items()
        return ", ".join([first, *(f"{name}: {value}" for name, value in others)])

    def but(self, obstacle: str) -> Setting:
        return self._replace(obstacle=obstacle)


class View(NamedTuple):
    """One account of a domain: a definition, a config, a saved image or the running guest."""

    title: str
    disks: dict[str, bool]  # Whether each is removable.
    nics: dict[str, list[str]]  # By the name that a file gives it: all that it answers to.
    settings: list[Setting]

    def has(self, route: tuple[str, ...]) -> bool:
        section, *device = route or ("",)
        return not device or device[0] in (self.disks if section == DISKS else self.nics)


class Reading:
    def __init__(self, views: list[View], unplanned: Callable[[Any], list[str]]) -> None:
        """`unplanned` takes a survey, and lists what its policy does that a plan does not show."""
        self.unplanned = unplanned
        self.disks = {name: each for view in views for name, each in view.disks.items()}
        self.nics = {name: each for view in views for name, each in view.nics.items()}
        stated: dict[str, Setting] = {}
        for setting in (each for view in views for each in view.settings if not each.implied):
            stated.setdefault(setting.key, setting)
        self.settings = [_agreed(setting, views) for setting in stated.values()]


def _agreed(setting: Setting, views: list[View]) -> Setting:
    """A policy has one value for them all, so where they differ it would change one of them."""
    found = [
        (view.title, next((each for each in view.settings if each.key == setting.key), None))
        for view in views
        if view.has(setting.route)
    ]
    if all(each and each.values == setting.values for _, each in found):
        return next((each for _, each in found if each and each.obstacle), setting)
    accounts = (f"{title} has {each.shown if each else 'no such setting'}" for title, each in found)
    return setting.but(", but ".join(accounts))
