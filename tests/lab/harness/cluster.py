"""Two hypervisors and a storage server, each with a disk of its own, in sibling directories."""

from collections.abc import Sequence
from pathlib import Path

from tests.lab.harness.hardware import NUMBERS, Hardware
from tests.lab.harness.host import Host
from tests.lab.harness.image import image
from tests.lab.harness.storage import Storage
from tests.lab.harness.xen_host import XenHost

SIZES = (2, 3)


def create(
    directory: Path, release: int, xen: bool, kept: bool, **hardware: int
) -> list[Host | XenHost]:
    """Create all three hosts, without booting them."""
    usual = {"own_disk": True, "disk_iops": 0}
    hypervisor = {"pvh": xen} | usual | hardware
    kind = XenHost if xen else Host
    plans = [(kind, image(release, xen), Hardware(number=n, **hypervisor)) for n in (1, 2)]
    plans.append((Host, image(release), Hardware(number=3, memory=512, **usual)))
    return [
        kind.create(directory / f"host{machine.number}", source, machine, kept)
        for kind, source, machine in plans
    ]


def existing(directory: Path, xen: bool) -> list[Host | XenHost]:
    """Return the hosts that `create` made, whether or not they are on."""
    kinds = {n: XenHost if xen and n != 3 else Host for n in NUMBERS}
    paths = {n: directory / f"host{n}" for n in NUMBERS}
    return [kinds[n](path) for n, path in paths.items() if (path / "hardware.json").exists()]


def power_on(hosts: Sequence[Storage]) -> None:
    """Boot the hosts that are off, in parallel."""
    off = [host for host in hosts if not host.alive()]
    for host in off:
        host.start()
    for host in off:
        host.finish_boot()
