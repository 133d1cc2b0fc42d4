"""Where configuration and state live."""

from __future__ import annotations

import os

CONFIG_DIR = "/etc/vm-iopolicy"
STATE_DIR = "/var/lib/vm-iopolicy"
RUN_DIR = "/run/vm-iopolicy"
LEDGER = "host.json"


class Paths:
    def __init__(self, config: str = CONFIG_DIR, state: str = STATE_DIR) -> None:
        self.config = os.path.abspath(config)
        self.state = os.path.abspath(state)

    def in_state(self, *parts: str) -> str:
        return os.path.join(self.state, *parts)
