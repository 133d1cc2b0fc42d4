"""Questions that may never be answered: to a hypervisor, a guest's QEMU or a dead file server."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, TypeVar

from vm_iopolicy.util.errors import Unreachable
from vm_iopolicy.util.threads import in_background

T = TypeVar("T")


class TimedCalls:
    """One that is still out is neither sent again nor waited for, and its late answer is lost."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._out: dict[str, Future[Any]] = {}

    def run(self, errands: Mapping[str, Callable[[], T]]) -> dict[str, T | BaseException]:
        """Side by side, until none has ended for as long as the patience lasts."""
        self._out = {key: each for key, each in self._out.items() if not each.done()}
        sent = {key: in_background(each) for key, each in errands.items() if key not in self._out}
        waiting = set(sent.values())
        while waiting and (done := wait(waiting, self._patience, FIRST_COMPLETED).done):
            waiting -= done
        self._out |= {key: each for key, each in sent.items() if each in waiting}
        silence = Unreachable(f"no answer within {self._patience:g} s")
        return {
            key: silence if key in self._out else sent[key].exception() or sent[key].result()
            for key in errands
        }
