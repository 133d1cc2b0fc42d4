"""The entry point."""

from __future__ import annotations

import sys

from vm_iopolicy.hooks import HOOKS, run_hook
from vm_iopolicy.util.paths import CONFIG_DIR, STATE_DIR, Paths


def main() -> int:
    # Hooks are on every guest's start path, and argparse alone costs a bare interpreter start.
    folders = {"--config-dir": CONFIG_DIR, "--state-dir": STATE_DIR}
    words = sys.argv[1:]
    while len(words) > 1 and words[0] in folders:
        folders[words[0]], words = words[1], words[2:]
    if len(words) >= 4 and words[0] == "hook" and words[1] in HOOKS:
        return run_hook(Paths(*folders.values()), *words[1:4])

    from vm_iopolicy.cli import app

    return app.main(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
