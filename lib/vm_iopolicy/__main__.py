"""The entry point."""

from __future__ import annotations

import gc
import sys

from vm_iopolicy.paths import CONFIG_DIR, STATE_DIR, Paths


def main() -> int:
    # Hooks are on every guest's start path, and argparse alone costs a bare interpreter start.
    folders = {"--config-dir": CONFIG_DIR, "--state-dir": STATE_DIR}
    words = sys.argv[1:]
    while len(words) > 1 and words[0] in folders:
        folders[words[0]], words = words[1], words[2:]
    if words[:2] == ["hook", "qemu"] and len(words) >= 4:
        return _hook(Paths(*folders.values()), words[2], words[3])

    from vm_iopolicy.cli import app

    return app.main(sys.argv[1:])


def _hook(paths: Paths, name: str, phase: str) -> int:
    # Collecting, during the imports and again at exit, would be an eighth of a hook's time.
    gc.disable()
    try:
        from vm_iopolicy.hypervisors.libvirt import hook

        return hook.main(paths, name, phase)
    finally:
        gc.freeze()
        gc.enable()


if __name__ == "__main__":
    sys.exit(main())
