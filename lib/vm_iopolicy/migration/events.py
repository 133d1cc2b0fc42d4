"""A worker writes its progress to a file of JSON lines, which any number of commands can follow."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from typing import Any

from vm_iopolicy.host import kernel_files, log, processes
from vm_iopolicy.host.processes import Process
from vm_iopolicy.util.paths import RUN_DIR, file_name

VERSION = 1
POLL = 0.2
Event = dict[str, Any]


def path_of(name: str) -> str:
    return kernel_files.path(f"{RUN_DIR}/events/{file_name(name)}")


class Reporter:
    """Writes a worker's events, and times its steps."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._step = ""
        self._due = 0.0
        self.warnings: list[str] = []
        self.seconds: dict[str, float] = {}
        self._since = self.began = time.monotonic()
        path = path_of(name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        self._file = open(f"{path}.new", "w", encoding="utf-8")
        self._emit("worker", version=VERSION, process=processes.find(os.getpid()))
        os.rename(f"{path}.new", path)

    def step(self, step: str) -> None:
        """Report that a step begins. An empty name only ends the timing of the last step."""
        now = time.monotonic()
        if self._step:
            self.seconds[self._step] = self.seconds.get(self._step, 0) + now - self._since
        if step and step != self._step:
            log.emit("migration", f"step: {step}", domain=self._name)
            self._emit("step", step=step)
        self._step, self._since, self._due = step, now, 0

    def progress(self, done: int, total: int) -> None:
        if (now := time.monotonic()) >= self._due:
            self._emit("progress", done=done, total=total, at=now)
            self._due = now + 1

    def warning(self, message: str) -> None:
        log.emit("migration", message, log.WARNING, self._name)
        self.warnings.append(message)
        self._emit("warning", message=message)

    def result(self, result: Event) -> None:
        priority = log.ERROR if result["status"] else log.INFO
        log.emit("migration", result["message"], priority, self._name)
        self._emit("result", result=result)

    def _emit(self, kind: str, **fields: Any) -> None:
        print(json.dumps({"kind": kind, **fields}), file=self._file, flush=True)


def worker_of(name: str) -> Process | None:
    """Return the guest's most recent worker, which may have ended."""
    try:
        with open(path_of(name), encoding="utf-8") as file:
            return Process(*json.loads(file.readline())["process"])
    except FileNotFoundError:
        return None


def follow(name: str) -> Iterator[Event]:
    """Yield the worker's events from the beginning, until the worker has ended."""
    with open(path_of(name), encoding="utf-8") as file:
        worker, line = Process(*json.loads(file.readline())["process"]), ""
        while True:
            is_alive = worker.alive()
            while part := file.readline():
                line += part
                if line.endswith("\n"):
                    yield json.loads(line)
                    line = ""
            if not is_alive:
                return
            time.sleep(POLL)
