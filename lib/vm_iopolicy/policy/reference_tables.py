"""Builds the policy reference from the model, the table of settings and the profiles."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from vm_iopolicy.policy import spelling
from vm_iopolicy.policy.compile import file_assignments, sources
from vm_iopolicy.policy.runtime import config_files, setting_table
from vm_iopolicy.policy.schema import model, value_forms, values
from vm_iopolicy.policy.schema.pydantic_compat import Section

HYPERVISORS: tuple[setting_table.Hypervisor, ...] = ("libvirt", "xen")
CHAPTERS: dict[str, type[Section]] = {
    "Domains and profiles": model.Domain,
    "Rates": model.Rates,
    "Groups": model.Group,
    "The host": model.Host,
}


class ValueKind(NamedTuple):
    """A kind of value, such as a size, with examples of how to write it."""

    name: str
    form: type[value_forms.Form]
    spellings: tuple[str, ...]  # Different ways to write the same value.
    note: str


KINDS = [
    ValueKind(
        "Count",
        values.Iops,
        ("5000", '"5000"', "5k", "5_000"),
        "k is a thousand and M a million. Commas and points, as in 5,000, are refused.",
    ),
    ValueKind(
        "Bandwidth",
        value_forms.Bandwidth,
        ("200MB/s", "200 MB/s", "200mb", "0.2GB/s", "1600Mbit/s"),
        "kB, MB and GB are powers of 1000; KiB, MiB and GiB of 1024. A bare number is bytes per "
        "second. 200M, 200Mb/s and 200mbps are refused as unclear.",
    ),
    ValueKind(
        "Network rate",
        value_forms.Rate,
        ("100Mbit/s", "100mbit", "100Mbps", "12.5MB/s"),
        "A bare number is bits per second. 100M and 100mbps are refused: they may mean bytes.",
    ),
    ValueKind(
        "Size",
        value_forms.ReadAhead,
        ("2M", "2MiB", "2mb", "2048K"),
        "Always powers of 1024, and with a unit. Read-ahead is a multiple of 4K.",
    ),
    ValueKind(
        "Duration",
        value_forms.Duration,
        ("120", "120s", "2m", "2 min"),
        "Whole seconds; h is hours.",
    ),
    ValueKind("Latency", value_forms.Latency, ("20ms", "0.02s", "20000us"), "Always with a unit."),
    ValueKind(
        "CPUs",
        value_forms.Cpus,
        ("2-3", "2,3", "[2, 3]", "1-3,^1"),
        "Within braces a comma ends the value, so use a list there.",
    ),
    ValueKind(
        "Off",
        values.Flag,
        ("false", "off", "no"),
        "These work for every key that can be off, and for read_ahead and discard. Their opposites "
        "are true, on and yes.",
    ),
]


class KeyEntry(NamedTuple):
    """One key's entry in the reference."""

    route: str
    value: str
    libvirt: str  # When a change takes effect. Empty if the key sets nothing on a guest.
    xen: str
    meaning: str


def note(kind: ValueKind) -> str:
    """Return the kind's note, with its range if it is a quantity."""
    form = kind.form
    if not issubclass(form, value_forms.Quantity):
        return kind.note
    lowest, highest = (spelling.setting(form.key, end) for end in (form.lowest, form.highest))
    return f"{kind.note} From {lowest} to {highest}."


def rows(root: type[Section]) -> Iterator[KeyEntry]:
    """Yield the entries of one chapter.

    Rates have a chapter of their own. The keys of any other section are listed where the section
    first appears, and later uses refer to that place.
    """
    first: dict[type, str] = {}
    listed_earlier = None  # The route of the latest section whose keys are not listed again.
    for route, key in sorted(model.routes(root), key=lambda item: item[0] != "match"):
        is_rate = root is not model.Rates and key in model.keys(model.Rates).values()
        if is_rate or (listed_earlier and route.startswith(f"{listed_earlier}.")):
            continue
        if not issubclass(key.holds, Section):
            value = key.holds.expected()
        elif key.holds is not model.Rates and first.setdefault(key.holds, route) != route:
            listed_earlier, value = route, f"as {first[key.holds]}"
        else:
            value = "rates" if issubclass(key.holds, model.Rates) else ""
        libvirt, xen = (_takes_effect(root, route, item) for item in HYPERVISORS)
        yield KeyEntry(route, value, libvirt, xen, key.doc.text)


def _takes_effect(root: type[Section], route: str, hypervisor: setting_table.Hypervisor) -> str:
    """A key inside a mapping, such as io.limit.per_gib, takes effect when the mapping does."""
    if root is model.Group:
        route = route.replace("io.", "group.", 1)
    elif root is not model.Domain:
        return ""
    while route and route not in setting_table.ROWS:
        route = route.rpartition(".")[0]
    if not route:
        return ""
    support = setting_table.ROWS[route].on(hypervisor)
    return support.takes_effect if support else "unenforceable"


def profiles() -> Iterator[tuple[str, list[str]]]:
    """Yield the name and the settings of each shipped profile."""
    for path, text in sources.read_shipped().items():
        assignments = file_assignments.translate(path, text)["assignments"]
        settings = [f"{key}: {spelling.setting(key, value)}" for _, _, key, value, _ in assignments]
        yield config_files.stem(path), settings
