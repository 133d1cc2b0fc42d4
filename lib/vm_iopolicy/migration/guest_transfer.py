"""Has the hypervisor send a running guest, and resumes the guest on the destination."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import ExitStack, suppress
from typing import Any

from vm_iopolicy.hypervisors.migration_driver import SendOptions, SendResult, Traffic
from vm_iopolicy.migration import DIRECT
from vm_iopolicy.migration.channel import Route
from vm_iopolicy.migration.disk_copy import DiskCopy
from vm_iopolicy.migration.handover import Cancelled, Handover
from vm_iopolicy.migration.source import Source
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.threads import in_background


def take(source: Source, destination: Any) -> float:
    """Give the guest to the destination, and return the time at which it resumed."""
    if source.journal.uses_copier:
        # This is the commit. Until it, the source may keep the guest without asking.
        source.update_journal(taken=True)
    since: float = destination.take()
    resumed_at = time.monotonic() - since
    source.update_journal(taken=True)
    return resumed_at


class GuestTransfer:
    """Each way of sending returns the hypervisor's result, and the time of the resume.

    `destination` is a proxy on a connection that `disconnect` ends. `report` takes the hypervisor's
    progress, and returns whether the transfer should continue.
    """

    def __init__(
        self,
        source: Source,
        destination: Any,
        disconnect: Callable[[], None],
        report: Callable[[Traffic | None], bool],
    ) -> None:
        self._source, self._destination = source, destination
        self._disconnect, self._report = disconnect, report
        self._gained_at: float | None = None
        self._least_left = math.inf

    def through_channels(self, route: Route, copy: DiskCopy | None) -> tuple[SendResult, float]:
        source = self._source

        def check() -> None:
            if not self._report(None):
                raise Cancelled("the migration was aborted")
            source.check_writes(thoroughly=False)

        def take_on_arrival() -> float:
            self._destination.arrive()
            return take(source, self._destination)

        def watch(traffic: Traffic | None) -> bool:
            if not handover.is_checked:
                with suppress(Error), handover.keeping_errors():
                    check()
                    if not handover.is_comparing:
                        self._check_deadline(handover.memory_since or self._last_gain(traffic))
                    if copy:
                        copy.compare_writes()
            return self._report(traffic) and not handover.error

        # QEMU has one socket for the memory and one for each disk. xl uses ssh by itself.
        is_qemu = source.journal.manifest.hypervisor == "qemu"
        sockets = len(source.journal.terms["copied"]) + 1 if is_qemu else 0
        handover = Handover(route, copy, sockets, check, take_on_arrival)
        try:
            with ExitStack() as stack:
                stack.callback(handover.close)
                if copy:
                    stack.callback(copy.close)
                try:
                    result = self._send(handover, watch)
                except Error as error:
                    raise handover.error or error from None
                if not handover.is_checked:
                    handover.when_stopped()
            source.update_journal(sent=True)
            return result, handover.taking.result() if handover.taking else self._end_and_take()
        except Exception:
            # The recovery must know for certain whether the commit has happened.
            self._disconnect()
            futures.wait(filter(None, [handover.taking]))
            raise

    def directly(self) -> tuple[SendResult, float]:
        """Let the hypervisor connect by itself, as a destination with release 0.4.0 expects."""
        source = self._source
        began = None if source.journal.terms["copied"] else time.monotonic()
        late: list[Error] = []

        def watch(traffic: Traffic | None) -> bool:
            try:
                self._check_deadline(began or self._last_gain(traffic))
            except Error as error:
                late.append(error)
            return self._report(traffic) and not late

        # Only the destination's own export can be closed to this host's writes. In the other cases,
        # the guest must stop here before it runs there.
        is_fenced = source.journal.mode == DIRECT and not source.options.suspend
        arriving = in_background(self._take_behind_fence) if is_fenced else None
        try:
            result = self._send(None, watch)
        except Error as error:
            raise next(iter(late), error) from None
        source.update_journal(sent=True)
        if not arriving:
            return result, self._end_and_take()
        resumed_at = arriving.result()
        source.update_journal(taken=True)
        return result, resumed_at

    def _send(
        self, handover: Handover | None, watch: Callable[[Traffic | None], bool]
    ) -> SendResult:
        journal, options = self._source.journal, self._source.options
        send_options = SendOptions(
            options.host,
            journal.terms["address"],
            options.bandwidth,
            options.suspend,
            journal.terms["copied"],
            handover,
            journal.renames,
            options.max_downtime,
            options.link_timeout,
        )
        return self._source.driver.send(journal.manifest, send_options, watch)

    def _end_and_take(self) -> float:
        self._source.driver.destroy(self._source.name)
        return take(self._source, self._destination)

    def _take_behind_fence(self) -> float:
        """Resume the guest on the destination as soon as it arrives, and return the time.

        This runs in parallel with the hypervisor's last steps, which would otherwise add downtime.
        """
        self._destination.arrive()
        # The export is now closed to this host. If the guest has not resumed here by now, it cannot
        # change the disks any more.
        if self._source.driver.may_have_resumed(self._source.name):
            raise Error(f"{self._source.name} may have resumed on this host during the handover")
        since: float = self._destination.take()
        return time.monotonic() - since

    def _last_gain(self, traffic: Traffic | None) -> float | None:
        """Return when QEMU last gained on the guest's writes, or None during its first pass."""
        if traffic and not traffic.is_first_pass:
            if (left := traffic.total - traffic.done) < self._least_left:
                self._gained_at, self._least_left = time.monotonic(), left
        return self._gained_at

    def _check_deadline(self, since: float | None) -> None:
        timeout = self._source.options.timeout
        if since is not None and time.monotonic() - since > timeout:
            raise Error(
                f"{self._source.name} has not moved within {timeout} s",
                "if it changes its memory faster than the link carries it, raise --max-downtime; "
                "if it writes to its disks that fast, limit that with vm-iopolicy override",
            )
