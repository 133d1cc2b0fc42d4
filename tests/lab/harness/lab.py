"""Boots hosts and clusters, and ends them again."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from tests.lab.harness import cluster, workspace
from tests.lab.harness.errors import LabError
from tests.lab.harness.hardware import Hardware
from tests.lab.harness.host import Host
from tests.lab.harness.image import image
from tests.lab.harness.storage import Storage
from tests.lab.harness.xen_host import XenHost

H = TypeVar("H", bound=Storage)


class Lab:
    """Hosts end with the lab, or with the thread that booted them if that ends first."""

    def __init__(self, release: int = 13) -> None:
        self.release = release
        self.hosts: list[Storage] = []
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
        return self._boot(Host, [Hardware(**hardware)])[0]

    def xen_host(self, **hardware: int) -> XenHost:
        """Boot a dom0, which gets half of the memory, without the package."""
        return self._boot(XenHost, [Hardware(**hardware)])[0]

    def pair(self, **hardware: int) -> list[Host]:
        """Boot host1 and host2, which share /dev/vdb and reach each other by name."""
        return self._boot(Host, [Hardware(number=number, **hardware) for number in (1, 2)])

    def cluster(self, size: int = 2, xen: bool = False, **hardware: int) -> list[Host | XenHost]:
        """Boot host1 and host2, each with its own disk, and at size 3 their storage server.

        Size 1 is host1 and the storage server.
        """
        _check_size(size)
        directory = self._cleanup.enter_context(workspace.temporary())
        hosts = cluster.create(directory, self.release, xen, kept=False, size=size, **hardware)
        self._own(hosts)
        return cluster.boot(hosts, size)

    def storage_server(self, hosts: Sequence[Storage]) -> Host:
        """Return a cluster's host3, and boot it if it is off."""
        directory = hosts[0].directory.with_name("host3")
        server = next(host for host in self.hosts if host.directory == directory)
        server.power_on()
        return server

    def kept_cluster(self, xen: bool = False) -> list[Host | XenHost]:
        """Return the hosts that `keep_cluster` left. host3 is included once it has booted."""
        hosts = cluster.existing(workspace.kept_cluster(self.release, xen), xen)
        if not (booted := [host for host in hosts if host.has_booted()]):
            options = f"--release {self.release}{' --xen' if xen else ''}"
            raise LabError(f"no cluster is up; run: python3 -m tests.lab up --cluster 2 {options}")
        self.hosts += hosts
        return booted

    def keep_cluster(
        self, size: int = 2, xen: bool = False, **hardware: int
    ) -> list[Host | XenHost]:
        """Boot a cluster that outlives this process."""
        _check_size(size)
        directory = workspace.kept_cluster(self.release, xen)
        hosts = cluster.create(directory, self.release, xen, kept=True, size=size, **hardware)
        self.hosts += hosts
        return cluster.boot(hosts, size)

    def kept_host(self, xen: bool = False) -> Host | XenHost:
        """Return the host that `keep_host` left running. It does not end with this lab."""
        directory = workspace.kept(self.release, xen) / "host1"
        if not (directory / "hardware.json").exists() or not Host(directory).alive():
            options = f"--release {self.release}{' --xen' if xen else ''}"
            raise LabError(f"no host is up; run: python3 -m tests.lab up {options}")
        host = XenHost(directory) if xen else Host(directory)
        self.hosts.append(host)
        return host

    def keep_host(self, xen: bool = False, **hardware: int) -> Host | XenHost:
        """Boot a host that outlives this process."""
        directory = workspace.kept(self.release, xen) / "host1"
        kind = XenHost if xen else Host
        host = kind.create(directory, image(self.release, xen), Hardware(**hardware), kept=True)
        host.power_on()
        return host

    def save_logs(self, directory: Path, prefix: str) -> None:
        for index, host in enumerate(self.hosts, 1):
            host.save_logs(directory / f"{prefix}-{index}")

    def _boot(self, kind: type[H], machines: list[Hardware]) -> list[H]:
        source = image(self.release, xen=kind is XenHost)
        directory = self._cleanup.enter_context(workspace.temporary())
        hosts = [kind.create(directory / f"host{each.number}", source, each) for each in machines]
        self._own(hosts)
        cluster.power_on(hosts)
        return hosts

    def _own(self, hosts: Sequence[Storage]) -> None:
        for host in hosts:
            self._cleanup.callback(host.stop)
        self.hosts += hosts


def _check_size(size: int) -> None:
    if size not in cluster.SIZES:
        raise LabError(f"a cluster has the size 1, 2 or 3, not {size}")
