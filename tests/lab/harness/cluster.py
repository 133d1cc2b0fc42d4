"""Two hypervisors and a storage server, each with a disk of its own, in sibling directories."""

from collections.abc import Sequence
from pathlib import Path

from tests.lab.harness.hardware import NUMBERS, Hardware
from tests.lab.harness.host import Host
from tests.lab.harness.image import image
from tests.lab.harness.storage import Storage
from tests.lab.harness.xen_host import XenHost

# The hosts that are booted, by the size of the cluster. Size 1 is one hypervisor with the server.
SIZES = {1: (1, 3), 2: (1, 2), 3: (1, 2, 3)}


def create(
    directory: Path, release: int, xen: bool, kept: bool, size: int, **hardware: int
) -> list[Host | XenHost]:
    """Create all three hosts, without booting them."""
    usual = {"own_disk": True, "disk_iops": 0}
    hypervisor = {"pvh": xen and size > 1, "aes": size > 1} | usual | hardware
    kind = XenHost if xen else Host
    plans = [(kind, image(release, xen), Hardware(number=n, **hypervisor)) for n in (1, 2)]
    server = Hardware(number=3, memory=1024, modelled=hardware.get("modelled", ()), **usual)
    plans.append((Host, image(release), server))
    return [
        kind.create(directory / f"host{machine.number}", source, machine, kept)
        for kind, source, machine in plans
    ]


def existing(directory: Path, xen: bool) -> list[Host | XenHost]:
    """Return the hosts that `create` made, whether or not they are on."""
    kinds = {n: XenHost if xen and n != 3 else Host for n in NUMBERS}
    paths = {n: directory / f"host{n}" for n in NUMBERS}
    return [kinds[n](path) for n, path in paths.items() if (path / "hardware.json").exists()]


def boot(hosts: Sequence[Host | XenHost], size: int) -> list[Host | XenHost]:
    """Boot and return those of the three hosts that a cluster of this size has."""
    chosen = [host for host in hosts if host.hardware.number in SIZES[size]]
    power_on(chosen)
    return chosen


def power_on(hosts: Sequence[Storage]) -> None:
    """Boot the hosts that are off, in parallel."""
    off = [host for host in hosts if not host.alive()]
    for host in off:
        host.start()
    for host in off:
        host.finish_boot()
