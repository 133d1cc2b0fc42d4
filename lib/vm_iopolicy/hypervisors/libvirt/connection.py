"""Calls libvirtd. A hook must never import this: a call from a hook deadlocks the daemon."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, suppress
from typing import Any

from vm_iopolicy.hypervisors.libvirt import CAPS_NAMESPACE, TAGS_NAMESPACE, daemon
from vm_iopolicy.hypervisors.libvirt.xml import tags as tag_xml
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.policy.runtime.domain_id import DomainId
from vm_iopolicy.util.errors import Busy, Error, Gone, Refused, Unreachable
from vm_iopolicy.util.threads import in_background

try:
    import libvirt as _binding
except ImportError:
    raise Refused(
        "libvirt's Python binding is not installed", "apt install python3-libvirt"
    ) from None

api: Any = _binding
URI = "qemu:///system"
SOCKET = "/run/libvirt/libvirt-sock"
# When a QEMU has not answered for this long, its domain is not even read.
STALLED_MS = 10_000
# A call to a stuck QEMU blocks one of libvirtd's 20 workers, even after we have exited. It also
# takes one of the five calls that a connection may have open.
MOST_OPEN = 4
# When a QEMU has not answered for this long, other domains go first.
STUCK_MS = 2000
SILENT = "its QEMU does not answer"
HAS_JOB = "has a job running, such as a migration, save or backup"

# The binding prints every error, besides raising it.
api.registerErrorHandler(lambda *_: None, None)


@contextmanager
def translated() -> Iterator[None]:
    """Turn libvirt's errors into ours."""
    try:
        yield
    except api.libvirtError as error:
        kind = Gone if error.get_error_code() == api.VIR_ERR_NO_DOMAIN else Error
        raise kind(f"libvirt: {error}") from error


@functools.cache
def pump_events() -> None:
    """Start libvirt's event loop. Call this before opening a connection that needs events."""

    def pump() -> None:
        while True:
            api.virEventRunDefaultImpl()

    api.virEventRegisterDefaultImpl()
    in_background(pump)


class Connection:
    def __init__(self, uri: str = URI) -> None:
        # Connecting starts libvirtd through its socket.
        if not (daemon.may_be_started() or daemon.is_running()):
            raise Unreachable("libvirtd is not running, and starting it could stop Xen's guests")
        try:
            self.handle = api.open(uri)
        except api.libvirtError as error:
            hint = "systemctl start libvirtd" if os.geteuid() == 0 else "run it as root"
            if not os.path.exists(SOCKET):
                hint = "is libvirt-daemon-system installed, and its socket started?"
            raise Unreachable(f"cannot connect to libvirt: {error}", hint) from None

    def domains(self) -> list[DomainHandle]:
        with translated():
            found = [DomainHandle(self, handle) for handle in self.handle.listAllDomains()]
        return sorted(found, key=lambda domain: domain.name)


class DomainHandle:
    def __init__(self, connection: Connection, handle: Any) -> None:
        self.connection = connection
        self.handle = handle
        self.name: str = handle.name()
        self.uuid: str = handle.UUIDString()
        # Whether each definition had a record of the service's caps when it was last read.
        self.stored_has_caps = self.live_has_caps = False

    @property
    def id(self) -> DomainId:
        return DomainId(self.name, self.uuid, self.tags)

    def tags(self) -> list[str]:
        """Return the stored definition's tags, or those of a transient domain."""
        with translated():
            try:
                where = self._definitions()[0]
                kind = api.VIR_DOMAIN_METADATA_ELEMENT
                return tag_xml.in_fragment(self.handle.metadata(kind, TAGS_NAMESPACE, where))
            except api.libvirtError as error:
                if error.get_error_code() in (
                    api.VIR_ERR_NO_DOMAIN_METADATA,
                    api.VIR_ERR_NO_DOMAIN,
                ):
                    return []
                raise

    def set_tags(self, tags: Sequence[str]) -> None:
        """The running guest gets them too, because a migration sends its XML."""
        element = tag_xml.fragment(tags), tag_xml.PREFIX, TAGS_NAMESPACE
        with translated():
            where = sum(self._definitions())
            self.handle.setMetadata(api.VIR_DOMAIN_METADATA_ELEMENT, *element, where)

    def _definitions(self) -> list[int]:
        """Return libvirt's flag for each definition that the domain has, the stored one first."""
        stored = [api.VIR_DOMAIN_AFFECT_CONFIG] if self.handle.isPersistent() else []
        return stored + (
            [api.VIR_DOMAIN_AFFECT_LIVE] if not stored or self.handle.isActive() else []
        )

    def stored_xml(self) -> str | None:
        """Return None for a transient domain. Secrets are included, so `define` keeps them."""
        if not self.handle.isPersistent():
            return None
        xml = str(self.handle.XMLDesc(api.VIR_DOMAIN_XML_INACTIVE | api.VIR_DOMAIN_XML_SECURE))
        self.stored_has_caps = CAPS_NAMESPACE in xml
        return xml

    def live_xml(self) -> str | None:
        xml = str(self.handle.XMLDesc(0)) if self.handle.isActive() else None
        self.live_has_caps = CAPS_NAMESPACE in (xml or "")
        return xml

    def disk_size(self, target: str) -> int:
        """Return the size in bytes that the running guest sees, or 0 if libvirt cannot tell."""
        try:
            return int(self.handle.blockInfo(target)[0])
        except api.libvirtError:
            return 0

    def define(self, definition: Definition) -> None:
        self.connection.handle.defineXML(definition.xml())

    def is_stuck(self, longer_than: int = STUCK_MS) -> bool:
        try:
            control, _, milliseconds = self.handle.controlInfo()
        except api.libvirtError:
            return False
        return bool(control == api.VIR_DOMAIN_CONTROL_OCCUPIED and milliseconds > longer_than)

    def answers(self) -> bool:
        """libvirt knows that a QEMU is stuck only once it has been asked something."""
        if self.is_stuck():
            return False
        asked = in_background(self.handle.ioThreadInfo, api.VIR_DOMAIN_AFFECT_LIVE)
        return bool(futures.wait([asked], STUCK_MS / 1000).done)

    def refuse_if_stalled(self) -> None:
        """libvirt 11 would wait 30 s for the monitor even to print the domain's XML."""
        if self.is_stuck(STALLED_MS):
            raise Busy(SILENT)

    def why_unchangeable(self) -> str | None:
        """Return why the running domain cannot be changed now, or None.

        A backup can last for hours, and libvirt allows changes meanwhile.
        """
        if (why := self.why_busy()) == HAS_JOB:
            with suppress(api.libvirtError):
                if self.handle.jobStats().get("operation") == api.VIR_DOMAIN_JOB_OPERATION_BACKUP:
                    return None
        return why

    def why_busy(self) -> str | None:
        """Return what keeps the running domain from beginning another job, or None."""
        state, reason = self.handle.state()
        if state == api.VIR_DOMAIN_SHUTOFF:
            return None
        if (state, reason) == (api.VIR_DOMAIN_PAUSED, api.VIR_DOMAIN_PAUSED_STARTING_UP):
            return "is starting"
        if self.is_stuck(STALLED_MS):
            return "has a QEMU that does not answer"
        try:
            idle = self.handle.jobInfo()[0] == api.VIR_DOMAIN_JOB_NONE
        except api.libvirtError as error:
            # On the destination of a migration libvirt refuses the question itself.
            idle = error.get_error_code() == api.VIR_ERR_NO_SUPPORT
        return None if idle else HAS_JOB
