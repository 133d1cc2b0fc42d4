"""Sends structured log entries to journald."""

from __future__ import annotations

import sys

from vm_iopolicy.host import kernel_files

ERROR, WARNING, INFO = 3, 4, 6
LONGEST_FIELD = 16384
# These events explain what a guest got, so the history has them too.
FOR_HISTORY = ("overridden", "lifted", "tagged", "lost", "paused", "resumed", "refused")

# Whether entries go to standard error if there is no journal. Only the service turns this on,
# because commands and hooks print their own messages.
fallback = False


def emit(
    event: str,
    message: str,
    priority: int = INFO,
    domain: str | None = None,
    group: str | None = None,
) -> None:
    """Log an event. This never fails, and waits for a second at most."""
    # `socket` builds enums and imports more modules, which would slow every hook that logs.
    import _socket

    if event in FOR_HISTORY:
        from vm_iopolicy.host import event_spool

        event_spool.add(event, message[:LONGEST_FIELD], domain, group)
    subject = f"group {group}" if group else domain
    fields = {
        "MESSAGE": f"{subject}: {message}" if subject else message,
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
