"""The entry point."""

from __future__ import annotations

import sys


def main() -> int:
    from vm_iopolicy.cli import app

    return app.main(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
