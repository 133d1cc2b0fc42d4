"""Commands on the lab machine. None of them outlives the process that started it."""

import shlex
import subprocess
import sys
from collections.abc import Sequence
from os import PathLike

from tests.lab.harness.errors import CommandError

Arguments = Sequence[str | int | PathLike[str]]


def tethered(arguments: Arguments) -> list[str]:
    """Wrap a command so that the kernel kills it when the thread that started it ends."""
    return ["setpriv", "--pdeathsig", "KILL", *map(str, arguments)]


def run(arguments: Arguments) -> str:
    return output(arguments).decode()


def output(arguments: Arguments, input: bytes = b"") -> bytes:
    result = subprocess.run(tethered(arguments), input=input, capture_output=True, check=False)
    if result.returncode:
        said = (result.stdout + result.stderr).decode(errors="replace")[-4000:]
        command = shlex.join(map(str, arguments))
        raise CommandError(f"exit status {result.returncode}: {command}\n{said}")
    return result.stdout


def progress(message: str) -> None:
    print(f"lab: {message}", file=sys.stderr, flush=True)
