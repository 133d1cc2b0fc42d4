"""The dom0 of `bench`, on a kernel that keeps iocost's rule for a device's weight."""

import pytest

from tests.unit.dom0 import bench
from tests.unit.dom0.fake_xl import Disk
from tests.unit.host.fake_systemd import FakeSystemd
from vm_iopolicy.engine import terms
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.host import models


@pytest.fixture
def dom0(monkeypatch, request):
    monkeypatch.setattr(bench, "FakeKernel", FakeSystemd)
    return request.getfixturevalue("site")


def two_disks(site, calibrated=True):
    """xvda on sda, and xvdb on a new sdb."""
    sdb = site.host.drive("sdb")
    if calibrated:
        models.save(site.paths, sdb, dict.fromkeys(models.KEYS, 5000))
    return Disk(site.volume), Disk(site.add_volume("dm-1", "sdb"), "xvdb")


def promised(site):
    holdings = Ledger(site.paths).holdings.values()
    made = (each["wants"] for each in holdings if each["knob"][0] == terms.Promise.kind)
    return sorted((each["name"], each["iops"]) for wants in made for each in wants.values())
