"""Regenerates the JSON Schemas, and the tables in docs/policy.md and the man page.

Run it at the top of a checkout: PYTHONPATH=lib python3 -m vm_iopolicy.policy.generate
"""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

from vm_iopolicy.policy import reference_tables
from vm_iopolicy.policy.schema import json_schema, model


def expected(checkout: Path) -> dict[Path, str]:
    """Return the text that each generated file should have."""
    texts = {
        checkout / f"policy/schema/{root.__name__.lower()}.schema.json": (
            json.dumps(json_schema.of_file(root), indent=2) + "\n"
        )
        for root in model.MODELS.values()
    }
    for name, marker, parts in (
        ("docs/policy.md", "<!-- {} of generated {} -->", _markdown()),
        ("docs/man/vm-iopolicy.5.scd", "; {} of generated {}", _scdoc()),
    ):
        text = (checkout / name).read_text(encoding="utf-8")
        for part, lines in parts.items():
            start, end = marker.format("Start", part), marker.format("End", part)
            before, rest = text.split(start)
            text = "\n".join([before + start, "", *lines, end + rest.split(end)[1]])
        texts[checkout / name] = text
    return texts


def _markdown() -> dict[str, list[str]]:
    def code(words: Iterable[str]) -> str:
        return ", ".join(f"`{word}`" for word in words)

    def table(titles: list[str], rows: Iterable[Iterable[str]]) -> list[str]:
        head, *body = (f"| {' | '.join(row)} |" for row in [titles, *rows])
        return [head, "|---" * len(titles) + "|", *body, ""]

    keys = []
    for title, root in reference_tables.CHAPTERS.items():
        titles = ["Key", "Value", "libvirt", "Xen", "Meaning"]
        rows = [[f"`{row.route}`", *row[1:]] for row in reference_tables.rows(root)]
        if not any(row.libvirt for row in reference_tables.rows(root)):
            titles, *rows = ([*row[:2], row[-1]] for row in [titles, *rows])
        keys += [f"### {title}", "", *table(titles, rows)]
    kinds = [
        (kind.name, code(kind.spellings), reference_tables.note(kind))
        for kind in reference_tables.KINDS
    ]
    profiles = [(f"`{name}`", code(settings)) for name, settings in reference_tables.profiles()]
    return {
        "keys": keys,
        "values": table(["Kind", "These are the same", "Notes"], kinds),
        "profiles": table(["Profile", "Sets, for the domain and on every disk"], profiles),
    }


def _scdoc() -> dict[str, list[str]]:
    def escape(text: str) -> str:
        return re.sub(r"([*_\\])", r"\\\1", text)

    def entry(term: str, text: str, aside: str = "") -> Iterator[str]:
        yield f"*{escape(term)}*" + (f" ({aside})" if aside else "")
        yield from (f"\t{line}" for line in textwrap.wrap(escape(text), 90, break_on_hyphens=False))
        yield ""

    parts: dict[str, list[str]] = {"keys": [], "values": [], "profiles": []}
    for title, root in reference_tables.CHAPTERS.items():
        parts["keys"] += [f"## {title}", ""]
        for route, value, libvirt, xen, meaning in reference_tables.rows(root):
            when = libvirt if libvirt == xen else f"libvirt: {libvirt}; Xen: {xen}"
            parts["keys"] += entry(route, meaning + (f" Value: {value}." if value else ""), when)
    for kind in reference_tables.KINDS:
        parts["values"] += entry(
            kind.name, f"{' = '.join(kind.spellings)}. {reference_tables.note(kind)}"
        )
    for name, settings in reference_tables.profiles():
        parts["profiles"] += entry(name, ", ".join(settings))
    return parts


if __name__ == "__main__":
    for path, text in expected(Path.cwd()).items():
        path.write_text(text, encoding="utf-8")
