"""Raises the host's limit for native AIO, and detects when QEMU has fallen back to threads."""

from __future__ import annotations

from vm_iopolicy.engine.findings import ENFORCED, UNENFORCEABLE, Finding
from vm_iopolicy.engine.transaction import Change, log_changes
from vm_iopolicy.host import kernel_files, log
from vm_iopolicy.host.block import aio
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.util.errors import Error, cause

LOG_FOLDER = "/var/log/libvirt/qemu"
# libvirt writes this to a domain's log at each start.
START_MARK = b": starting up libvirt version"
FALLBACK_MARK = b", falling back to thread pool: "
# virtlogd starts a new file at this size, unless it is configured otherwise.
LONGEST_LOG = 2 << 20


def room_needed(definition: Definition) -> list[Change]:
    """Return the change to fs.aio-max-nr that this domain's start needs, if any."""
    limit = aio.RequestLimit()
    uses_native = any(definition.get(f"disk/{name}/io") == "native" for name in definition.disks)
    if not (uses_native and limit.exists()):
        return []
    found, needed = limit.read(), limit.needed()
    return [] if limit.matches(found, needed) else [Change(limit, found, needed)]


def make_room(definition: Definition) -> None:
    """Raise fs.aio-max-nr if needed. A failure is only logged, because the guest may still fit."""
    try:
        for change in room_needed(definition):
            change.make()
            log_changes(definition.name, [change])
    except (Error, OSError) as error:
        message = f"{cause(error)}; if QEMU cannot start, raise fs.aio-max-nr or set aio: threads"
        log.emit("failed", message, log.WARNING, definition.name)


def check_in_use(name: str, findings: list[Finding]) -> list[Finding]:
    """Correct the findings of a running guest whose QEMU has fallen back to its thread pool.

    QEMU reports that only in its log, and does not name the disk.
    """

    def is_at_risk(finding: Finding) -> bool:
        is_in_force = finding.key.endswith(".aio") and finding.state == ENFORCED
        return is_in_force and finding.wanted != "threads"

    reasons = _fallbacks(name) if any(map(is_at_risk, findings)) else {}
    return [
        each._replace(state=UNENFORCEABLE, reason=reasons[each.wanted], found="threads")
        if is_at_risk(each) and each.wanted in reasons
        else each
        for each in findings
    ]


def _fallbacks(name: str) -> dict[str, str]:
    """Return why QEMU gave up each kind of AIO during its present run."""
    text = b""
    for suffix in (".log", ".log.0"):
        if START_MARK not in text:
            text = _end_of(f"{LOG_FOLDER}/{name}{suffix}") + text
    reasons = {}
    for line in text.rpartition(START_MARK)[2].splitlines():
        subject, mark, error = line.partition(FALLBACK_MARK)
        if mark:
            kind = "io_uring" if b"io_uring" in subject else "native"
            remedy = "restart the guest" if kind == "native" else "set aio: native or threads"
            reasons[kind] = (
                "QEMU fell back to threads for at least one of the guest's disks "
                f"({error.decode(errors='replace').strip()}); {remedy}"
            )
    return reasons


def _end_of(path: str) -> bytes:
    try:
        with open(kernel_files.path(path), "rb") as file:
            file.seek(max(0, file.seek(0, 2) - LONGEST_LOG))
            return file.read()
    except OSError:
        return b""
