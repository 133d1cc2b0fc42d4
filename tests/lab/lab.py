"""The owner of a set of hosts."""

from contextlib import ExitStack
from pathlib import Path

from tests.lab import workspace
from tests.lab.errors import LabError
from tests.lab.host import Host
from tests.lab.image import image
from tests.lab.machine import Hardware


class Lab:
    """Hosts end with the lab, or with the thread that booted them if that ends first."""

    def __init__(self, release: int = 13) -> None:
        self.release = release
        self.hosts: list[Host] = []
        self._cleanup = ExitStack()

    def __enter__(self) -> "Lab":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()
        self.hosts.clear()

    def host(self, **hardware: int) -> Host:
        """Boot a host without the package. The arguments are fields of `Hardware`."""
        return self._boot([Hardware(**hardware)])[0]

    def pair(self, **hardware: int) -> list[Host]:
        """Boot host1 and host2, which share /dev/vdb and reach each other by name."""
        return self._boot([Hardware(number=number, **hardware) for number in (1, 2)])

    def kept_host(self) -> Host:
        """The host that `keep_host` left running. It does not end with this lab."""
        directory = workspace.kept(self.release) / "host1"
        if not (directory / "hardware.json").exists() or not Host(directory).alive():
            raise LabError(f"no host is up; run: python3 -m tests.lab up --release {self.release}")
        self.hosts.append(Host(directory))
        return self.hosts[-1]

    def keep_host(self, **hardware: int) -> Host:
        """Boot a host that outlives this process."""
        directory = workspace.kept(self.release) / "host1"
        host = Host.create(directory, image(self.release), Hardware(**hardware), kept=True)
        _bring_up([host])
        return host

    def save_logs(self, directory: Path, prefix: str) -> None:
        for index, host in enumerate(self.hosts, 1):
            host.save_logs(directory / f"{prefix}-{index}")

    def _boot(self, machines: list[Hardware]) -> list[Host]:
        source = image(self.release)
        directory = self._cleanup.enter_context(workspace.temporary())
        hosts = [Host.create(directory / f"host{each.number}", source, each) for each in machines]
        for host in hosts:
            self._cleanup.callback(host.stop)
        self.hosts += hosts
        _bring_up(hosts)
        return hosts


def _bring_up(hosts: list[Host]) -> None:
    for host in hosts:
        host.start()
    for host in hosts:
        host.connect()
        host.wait_for_boot()
    hosts[0].create_volume_group()
