"""Sends commands to the program inside a guest and reads its counters, under either hypervisor."""

from collections.abc import Mapping
from dataclasses import dataclass

from tests.lab.harness.errors import LabError, NoProgressError
from tests.lab.harness.system import System

# Each workload, with the number of requests that it keeps in flight.
WORKLOADS = {
    "idle": 0,
    "randread": 16,
    "randwrite": 16,
    "randmixed": 16,
    "read": 2,
    "write": 2,
    "journal": 1,
    "send": 1,
    "receive": 1,
}


@dataclass(frozen=True)
class Counters:
    requests: int = 0
    bytes: int = 0
    errors: int = 0
    # Of a journal's writes, each with its flush, since the workload was last started.
    longest_ms: int = 0
    # Of a workload with one request in flight, since it was last started.
    p99_ms: int = 0

    @property
    def flushed(self) -> int:
        """The number of the last journal write that is known to have been flushed."""
        return self.requests - self.requests % 8


@dataclass(frozen=True)
class Progress:
    """A guest's own report. `boot` is a random number that changes when it boots again."""

    boot: int
    uptime: float
    devices: dict[str, Counters]

    @classmethod
    def parse(cls, answer: str) -> "Progress":
        boot, uptime, *words = answer.split()
        fields = (word.split(":") for word in words)
        devices = {name: Counters(*map(int, numbers)) for name, *numbers in fields}
        return cls(int(boot), int(uptime) / 1000, devices)

    @property
    def requests(self) -> int:
        return sum(counters.requests for counters in self.devices.values())

    @property
    def errors(self) -> int:
        return sum(counters.errors for counters in self.devices.values())


class Agent:
    def __init__(
        self,
        host: System,
        name: str,
        workload: str | Mapping[str, str],
        first_disk: str,
        flows: int = 1,
    ) -> None:
        self.host = host
        self.name = name
        self._first_disk = first_disk
        self._flows = flows
        if isinstance(workload, str):
            workload = {self._usual_device(workload): workload}
        self._busy_at_boot = {device: kind for device, kind in workload.items() if kind != "idle"}
        self._busy = dict(self._busy_at_boot)
        self._orders = [
            f"{device}:{kind}:{WORKLOADS[kind]}:{flows}" for device, kind in workload.items()
        ]

    def work(
        self,
        workload: str,
        device: str | None = None,
        depth: int | None = None,
        flows: int | None = None,
    ) -> None:
        """Replace the workload of one device: by default the first disk, or eth0 for traffic.

        Each flow is a process, on the next of the guest's CPUs, with its own queue or connection.
        """
        device = device or self._usual_device(workload)
        depth = depth or WORKLOADS[workload]
        self._ask(f"work {device} {workload} {depth} {flows or self._flows}", 120)
        self._busy[device] = workload
        if workload == "idle":
            del self._busy[device]

    def progress(self, timeout: float = 120) -> Progress:
        """Ask the guest for its counters. A paused or hung guest does not answer."""
        return self._ask("status", timeout)

    def wait_for_progress(self, timeout: float = 240) -> Progress:
        """Wait until the guest answers, and completes new requests on each of its busy devices."""
        first = self.progress(timeout)
        if not self._busy:
            return first

        def advanced() -> Progress | None:
            now = self.progress(timeout)
            moved = {
                device
                for device, counters in now.devices.items()
                if counters.requests > first.devices.get(device, Counters()).requests
            }
            return now if moved >= self._busy.keys() else None

        return self.host.wait_until(advanced, f"{self.name} to work on {self._busy}", timeout)

    def _usual_device(self, workload: str) -> str:
        if workload not in WORKLOADS:
            raise LabError(f"no workload {workload!r}; there are: {', '.join(WORKLOADS)}")
        if workload in ("send", "receive"):
            return "eth0"
        return self._first_disk

    def _console(self) -> str:
        """Return the name by which `lab-probe` finds the guest's console."""
        raise NotImplementedError

    def _ask(self, request: str, timeout: float) -> Progress:
        command = ["lab-probe", "ask", self._console(), str(timeout), request]
        result = self.host.run(command, check=False, timeout=timeout + 60)
        if result.returncode:
            raise NoProgressError(f"guest {self.name} does not answer: {result.stderr}")
        return Progress.parse(result.stdout)
