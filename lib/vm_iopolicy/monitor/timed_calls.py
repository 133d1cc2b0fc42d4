"""Runs calls that may hang: to a hypervisor, a guest's QEMU or an unreachable file server."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, TypeVar

from vm_iopolicy.util.errors import Unreachable
from vm_iopolicy.util.threads import in_background

T = TypeVar("T")


class NoAnswer(Unreachable):
    """A call has not returned in time. The message does not say which call."""


class TimedCalls:
    """Runs calls in threads, and remembers by key which of them have timed out.

    While such a call still runs, `run` neither repeats it nor waits for it. Its result is dropped.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._hung: dict[str, Future[Any]] = {}

    def run(self, calls: Mapping[str, Callable[[], T]]) -> dict[str, T | BaseException]:
        """Run the calls in parallel, with an idle timeout. Return each result or exception."""
        self._hung = {key: each for key, each in self._hung.items() if not each.done()}
        started = {key: in_background(each) for key, each in calls.items() if key not in self._hung}
        waiting = set(started.values())
        while waiting and (done := wait(waiting, self._timeout, FIRST_COMPLETED).done):
            waiting -= done
        self._hung |= {key: each for key, each in started.items() if each in waiting}
        timed_out = NoAnswer(f"no answer within {self._timeout:g} s")
        return {
            key: timed_out
            if key in self._hung
            else started[key].exception() or started[key].result()
            for key in calls
        }
