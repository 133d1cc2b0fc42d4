"""Golden files: what each release did, in a folder that is named after its version.

`tools/record-release` runs these tests on a release's own code, with RECORD_INTO set. They then
write the files that they otherwise read.
"""

import json
import os
from pathlib import Path

from tests.json_facts import facts

RECORD_INTO = os.environ.get("RECORD_INTO")
RELEASES = [Path(RECORD_INTO)] if RECORD_INTO else sorted(Path(__file__).parent.glob("[0-9]*/"))


def released(name, text):
    """The file of that name from each release that has one. `text` is what a recording saves."""
    if RECORD_INTO:
        path = Path(RECORD_INTO, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    paths = [folder / name for folder in RELEASES if (folder / name).exists()]
    assert paths, f"no release has recorded {name}"
    return [path.read_text() for path in paths]


def assert_kept(name, lines):
    """Every line that a release had is still among `lines`. New ones may be there too."""
    lines = set(lines)
    assert lines
    for text in released(f"{name}.txt", "".join(f"{line}\n" for line in sorted(lines))):
        lost = sorted(set(text.splitlines()) - lines)
        assert not lost, f"{name} has lost what a release had:\n" + "\n".join(lost)


def assert_json_kept(name, *results):
    """Each result is a command's exit status, output and errors."""
    lines = []
    for number, (status, output, errors) in enumerate(results, 1):
        assert output, errors
        lines += [f"run {number} exits with {status}", *facts(json.loads(output))]
    assert_kept(f"json/{name}", lines)
