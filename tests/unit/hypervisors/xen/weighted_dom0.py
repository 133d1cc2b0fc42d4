"""The dom0 of `xen_host`, on a kernel that keeps iocost's rule for a device's weight."""

import pytest

from tests.fakes import xen_host
from tests.fakes.systemd import FakeSystemd
from tests.fakes.xl import Disk
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.host.block import cost_models


@pytest.fixture
def dom0(monkeypatch, request):
    monkeypatch.setattr(xen_host, "FakeKernel", FakeSystemd)
    return request.getfixturevalue("site")


def two_disks(site, calibrated=True):
    """xvda on sda, and xvdb on a new sdb."""
    sdb = site.host.drive("sdb")
    if calibrated:
        cost_models.save(site.paths, sdb, dict.fromkeys(cost_models.KEYS, 5000))
    return Disk(site.volume), Disk(site.add_volume("dm-1", "sdb"), "xvdb")


def reserved(site):
    made = Ledger(site.paths).requests_of_kind(qos_targets.Reservation)
    return sorted((each["name"], each["iops"]) for _, values in made for each in values)
