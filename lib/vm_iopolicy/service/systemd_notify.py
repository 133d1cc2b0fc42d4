"""Tells systemd about the state of the service, as sd_notify(3) describes."""

from __future__ import annotations

import os
import socket

READY = "READY=1"

# It is taken out of the environment so that the commands that we run do not write to it.
_address = os.environ.pop("NOTIFY_SOCKET", None)


def notify(message: str) -> None:
    """Send the message. This does nothing unless systemd started this process."""
    if _address:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            target = "\0" + _address[1:] if _address.startswith("@") else _address
            manager.sendto(message.encode(), target)
