"""The entry point."""

from __future__ import annotations

import gc
import os
import sys

from vm_iopolicy.hooks import HOOKS, run_hook
from vm_iopolicy.util.paths import CONFIG_DIR, STATE_DIR, Paths


def main() -> int:
    """Run the command line, and return its exit status."""
    call = _hook_call()
    return run_hook(*call) if call else _run_command()


def run() -> None:
    """Run the command line and exit. This is what the installed program does."""
    if call := _hook_call():
        status = run_hook(*call)
        # The guest's start would otherwise wait while the interpreter frees every module.
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(status)
    status = _run_command()
    # The interpreter would otherwise search all objects for cycles as it exits.
    gc.freeze()
    sys.exit(status)


def _run_command() -> int:
    # Hooks are on every guest's start path, and argparse alone costs a bare interpreter start.
    from vm_iopolicy.cli import app

    return app.main(sys.argv[1:])


def _hook_call() -> tuple[Paths, str, str, str] | None:
    """Return the arguments of `run_hook` if the command line is that of a hook."""
    folders = {"--config-dir": CONFIG_DIR, "--state-dir": STATE_DIR}
    words = sys.argv[1:]
    while len(words) > 1 and words[0] in folders:
        folders[words[0]], words = words[1], words[2:]
    if len(words) >= 4 and words[0] == "hook" and words[1] in HOOKS:
        return Paths(*folders.values()), words[1], words[2], words[3]
    return None


if __name__ == "__main__":
    run()
