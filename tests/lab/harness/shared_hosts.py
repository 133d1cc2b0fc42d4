"""The hosts that tests share: one host or one cluster at a time, to spare the CPU."""

from contextlib import suppress

from tests.lab.harness import cluster, migration
from tests.lab.harness.errors import LabError
from tests.lab.harness.host import Host
from tests.lab.harness.lab import Lab
from tests.lab.harness.xen_host import XenHost


class SharedHosts:
    """Hosts are replaced when they cannot be reset, or when a test needs another kind."""

    def __init__(self, lab: Lab, kept: bool) -> None:
        self.lab = lab
        self._kept = kept
        self._hosts: list[Host | XenHost] = []

    def take(self, xen: bool = False) -> Host | XenHost:
        return self._take(xen, size=1)[0]

    def take_cluster(self, xen: bool = False) -> list[Host | XenHost]:
        return self._take(xen, size=2)

    def take_storage_server(self) -> Host:
        if len(self._hosts) != 2:
            raise LabError("ask for `cluster` or `xen_cluster` before `storage_server`")
        server = self.lab.storage_server(self._hosts)
        server.reset()
        return server

    def end(self) -> None:
        """End the shared hosts. Those from `python3 -m tests.lab up` keep running."""
        self._hosts = []
        self.lab.close()

    def _take(self, xen: bool, size: int) -> list[Host | XenHost]:
        if len(self._hosts) == size and isinstance(self._hosts[0], XenHost) == xen:
            with suppress(LabError):
                return self._clean()
        self.end()
        if size > 1:
            self._hosts = self.lab.kept_cluster(xen)[:2] if self._kept else self.lab.cluster(2, xen)
        elif self._kept:
            self._hosts = [self.lab.kept_host(xen)]
        else:
            self._hosts = [self.lab.xen_host() if xen else self.lab.host()]
        return self._clean()

    def _clean(self) -> list[Host | XenHost]:
        if len(self._hosts) > 1:
            for host in self._hosts:
                host.restore_links()
            cluster.power_on(self._hosts)
            migration.on_each(self._hosts, migration.scrub)
        migration.on_each(self._hosts, lambda host: host.reset())
        if bare := [host for host in self._hosts if not host.installed()]:
            migration.on_each(bare, lambda host: host.install())
        return list(self._hosts)
