"""No command gives a traceback, wherever its output goes and whoever runs it."""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from vm_iopolicy.cli.app import VERBS

CHECKOUT = Path(__file__).parents[3]
COLOUR = re.compile(rb"\x1b\[(?:\d+;)*(?:[349]|10)[0-8](?:;\d+)*m")
ASCII = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}


def run_all(stdout, mishap="", **environment):
    """By its command line, each command's exit status and errors."""
    usual = {"PYTHONPATH": f"{CHECKOUT}/lib:{CHECKOUT}", "LC_ALL": "C.UTF-8", "TERM": "xterm"}
    # Not beneath tmp_path, which only its owner can enter.
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [sys.executable, "-B", "-m", "tests.unit.cli.every_command", folder, mishap],
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            env=usual | environment,
            check=True,
        )
        results = json.loads(Path(folder, "results.json").read_text())
    assert {line.split()[0] for line, _, _ in results} >= VERBS.keys()
    crashes = [
        f"{line!a} exited with {status}\n{errors}"
        for line, status, errors in results
        if status not in (0, 1, 2, 3, 4, 5, 141) or re.search("Traceback|Exception ignored", errors)
    ]
    assert not crashes, "\n".join(crashes)
    return {line: (status, errors) for line, status, errors in results}


def collected(pair, *arguments, **environment):
    """The results, and all that was written to a pipe or a terminal."""
    reading, writing = pair
    chunks = []

    def drain():
        # A terminal ends with EIO.
        with suppress(OSError):
            chunks.extend(iter(lambda: os.read(reading, 65536), b""))

    reader = threading.Thread(target=drain)
    reader.start()
    try:
        results = run_all(writing, *arguments, **environment)
    finally:
        os.close(writing)
        reader.join()
        os.close(reading)
    return results, b"".join(chunks)


@pytest.mark.parametrize("mishap", ["", "errors too"])
def test_a_closed_pipe(mishap):
    reading, writing = os.pipe()
    os.close(reading)
    results = run_all(writing, mishap)
    os.close(writing)
    assert results["status"] == results["plan --json"] == results["--help"] == (141, "")


def test_closed_streams():
    results = run_all(subprocess.DEVNULL, "closed")
    assert results["check"][0] == results["render guest.xml"][0] == 0


def test_a_full_disk():
    with open("/dev/full", "wb") as full:
        results = run_all(full)
    assert results["status"] == (1, "standard output: No space left on device\n")


def test_a_locale_that_lacks_a_guests_name():
    assert b"caf\\xe9-\\U0001f418" in collected(os.pipe(), **ASCII)[1]


def test_a_name_that_is_not_utf8_and_no_escapes_in_a_pipe():
    results, output = collected(os.pipe(), "odd name")
    assert "has no domain 'caf\\udce9'" in results["status caf\udce9"][1]
    assert "café" in output.decode() and b"\x1b" not in output
    assert not any("\x1b" in errors for _, errors in results.values())


def test_no_color_on_a_terminal():
    output = collected(os.openpty(), NO_COLOR="1")[1]
    assert "café".encode() in output and not COLOUR.search(output)


@pytest.mark.parametrize("mishap", ["read-only", "no access"])
def test_an_unprivileged_user(mishap):
    status, errors = run_all(subprocess.DEVNULL, mishap)["apply"]
    assert status == 1 and "Permission denied" in errors
