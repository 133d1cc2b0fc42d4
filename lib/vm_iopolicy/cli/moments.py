"""Parses a moment on the command line, with the parser that journalctl uses."""

from __future__ import annotations

import argparse
import re
import time
from contextlib import suppress

from vm_iopolicy.cli import durations

EXAMPLES = "12h, -12h, '2 days ago', yesterday, 03:15 or '2027-01-02 03:15'"


def parse(text: str) -> float:
    """Return the seconds since the epoch. A duration alone means that long ago."""
    with suppress(argparse.ArgumentTypeError):
        return time.time() - durations.period(text.removeprefix("-").removesuffix(" ago"))
    from vm_iopolicy.host import commands

    with suppress(commands.CommandFailed, ValueError):
        shown = commands.run("systemd-analyze", "timestamp", "--", text, package="systemd")
        if found := re.search(r"^ *UNIX seconds: @?([0-9.]+)", shown, re.MULTILINE):
            return float(found[1])
    raise argparse.ArgumentTypeError(f"{text!r} is not a time such as {EXAMPLES}")
