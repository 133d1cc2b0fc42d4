"""vm-iopolicy service"""

from __future__ import annotations

import argparse

from vm_iopolicy.paths import Paths


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no arguments."""


def run(args: argparse.Namespace, paths: Paths) -> int:
    from vm_iopolicy.service.loop import Service

    Service(paths).run()
    return 0
