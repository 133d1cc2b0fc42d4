"""Sends structured log entries to journald."""

from __future__ import annotations

import sys

from vm_iopolicy.host import kernel_files

ERROR, WARNING, INFO = 3, 4, 6
LONGEST_FIELD = 16384

# Whether entries go to standard error if there is no journal. Only the service turns this on,
# because commands and hooks print their own messages.
fallback = False


def emit(event: str, message: str, priority: int = INFO, domain: str | None = None) -> None:
    """Log an event. This never fails, and waits for a second at most."""
    # `socket` builds enums and imports more modules, which would slow every hook that logs.
    import _socket

    fields = {
        "MESSAGE": f"{domain}: {message}" if domain else message,
        "PRIORITY": str(priority),
        "SYSLOG_IDENTIFIER": "vm-iopolicy",
        "VM_IOPOLICY_EVENT": event,
    }
    if domain:
        fields["VM_IOPOLICY_DOMAIN"] = domain
    entry = b""
    for name, text in fields.items():
        # With its length in front, a value may hold newlines without forging a field.
        data = text[:LONGEST_FIELD].encode(errors="backslashreplace")
        entry += name.encode() + b"\n" + len(data).to_bytes(8, "little") + data + b"\n"
    try:
        journal = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        try:
            journal.settimeout(1)
            journal.sendto(entry, kernel_files.path("/run/systemd/journal/socket"))
        finally:
            journal.close()
    except OSError:
        if fallback:
            print(fields["MESSAGE"], file=sys.stderr)
