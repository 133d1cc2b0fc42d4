"""Rewrites the JSON Schemas and both key references of a checkout from the model.

PYTHONPATH=lib python3 -m vm_iopolicy.policy.generate
"""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from vm_iopolicy.policy import model, schema
from vm_iopolicy.policy.compat import Section

CHAPTERS: dict[str, type[Section]] = {
    "Domains and profiles": model.Domain,
    "Groups": model.Group,
    "The host": model.Host,
}


def expected(checkout: Path) -> dict[Path, str]:
    """What each generated file should hold."""
    texts = {
        checkout / f"policy/schema/{root.__name__.lower()}.schema.json": (
            json.dumps(schema.of_file(root), indent=2) + "\n"
        )
        for root in model.MODELS.values()
    }
    for name, marker, lines in (
        ("docs/policy.md", "<!-- {} of generated keys -->", _markdown()),
        ("docs/man/vm-iopolicy.5.scd", "; {} of generated keys", _scdoc()),
    ):
        start, end = marker.format("Start"), marker.format("End")
        before, rest = (checkout / name).read_text(encoding="utf-8").split(start)
        texts[checkout / name] = "\n".join([before + start, "", *lines, end + rest.split(end)[1]])
    return texts


def _values(key: model.Key) -> str:
    return "" if issubclass(key.holds, Section) else key.holds.expected()


def _rows(root: type[Section]) -> Iterator[tuple[str, model.Key, str]]:
    """Each key with its text. A kind of section is spelled out only where it first comes."""
    first: dict[type, str] = {}
    skipped = "\0"
    for route, key in model.routes(root):
        if route.startswith(skipped):
            continue
        text = key.doc.text
        if issubclass(key.holds, Section) and first.setdefault(key.holds, route) != route:
            skipped, text = f"{route}.", f"{text} It has the keys of {first[key.holds]}."
        yield route, key, text


def _markdown() -> Iterator[str]:
    for title, root in CHAPTERS.items():
        yield from (
            f"### {title}",
            "",
            "| Key | Value | Takes effect | Meaning |",
            "|---" * 4 + "|",
        )
        for route, key, text in _rows(root):
            yield f"| `{route}` | {_values(key)} | {key.doc.lands} | {text} |"
        yield ""


def _scdoc() -> Iterator[str]:
    def escape(text: str) -> str:
        return re.sub(r"([*_\\])", r"\\\1", text)

    for title, root in CHAPTERS.items():
        yield from (f"## {title}", "")
        for route, key, meaning in _rows(root):
            yield f"*{escape(route)}*" + (f" ({key.doc.lands})" if key.doc.lands else "")
            text = meaning + (f" Value: {_values(key)}." if _values(key) else "")
            lines = textwrap.wrap(escape(text), 90, break_on_hyphens=False)
            yield from (f"\t{line}" for line in lines)
            yield ""


if __name__ == "__main__":
    for path, text in expected(Path.cwd()).items():
        path.write_text(text, encoding="utf-8")
