"""The manual names every JSON field that a release has printed."""

import re
from pathlib import Path

import pytest

HERE = Path(__file__).parent
DOCS = HERE.parents[2] / "docs"
# The keys beneath these fields are policy keys or label names, which have references of their own.
DATA = re.compile(r"(^\.policy|\.labels|\.value|\.limit|\.settings)\..*")


@pytest.mark.parametrize("golden", sorted(HERE.glob("[0-9]*/json/*.txt")), ids=lambda p: p.stem)
def test_every_field_is_named(golden):
    paths = {line.split()[0] for line in golden.read_text().splitlines() if line.startswith(".")}
    fields = {field for path in paths for field in re.findall(r"\w+", DATA.sub(r"\1", path))}
    page = DOCS / "json.md"
    assert fields - {"version"} - set(re.findall(r"`(\w+)`", page.read_text())) == set()
