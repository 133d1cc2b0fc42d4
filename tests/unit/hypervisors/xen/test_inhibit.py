"""A guest whose disks are being moved gets no device here."""

import pytest

from tests.fakes.xen_host import WEIGHT
from tests.fakes.xl import STOCK, Disk, Domain
from vm_iopolicy.state import inhibit

WHY = "it is being moved"


@pytest.mark.parametrize("name", ["db", "db--incoming"])
@pytest.mark.parametrize("script", ["block", "vif"])
def test_either_script_refuses_it_though_it_has_no_policy(site, script, name):
    def create(domid):
        by_vif = script == "vif"
        disk = Disk(site.image, script=STOCK) if by_vif else Disk(site.image)
        return site.create(disk, nics=[{}] * by_vif, name=name, domid=domid)

    inhibit.add(site.paths, "db", WHY)
    assert WHY in create(7).error
    assert site.leftovers() == []
    inhibit.remove(site.paths, "db")
    assert create(8).error is None


def test_other_guests_start(site):
    inhibit.add(site.paths, "db", WHY)
    assert site.create(name="db2").error is None


def test_a_running_guest_can_still_end(site):
    site.policy(WEIGHT)
    db = site.create(Disk(site.image), nics=[{}])
    inhibit.add(site.paths, "db", WHY)
    db.destroy()
    assert site.leftovers() == []


def test_the_service_does_not_let_it_past_its_script(site):
    site.policy(WEIGHT)
    inhibit.add(site.paths, "db", WHY)
    site.run_watcher()
    db, disk = Domain(site, "db", 7), Disk(site.volume)
    db.describe(disk)
    site.run_watcher()
    assert site.store.read(f"{db.nodes['xvda']}/iopolicy") != "ready"
    assert not db.add(disk)
    assert WHY in db.error
