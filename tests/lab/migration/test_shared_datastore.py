"""Two hosts divide one NFS server by their guests' weights."""

import pytest

from tests.lab.benchmarks import steering
from tests.lab.harness.datastore_rig import Rig
from tests.lab.harness.faults import service_stopped
from tests.lab.libvirt.test_datastores import capped, run


@pytest.fixture
def rig(cluster):
    rig = Rig.on_two_hosts(*cluster)
    yield rig
    rig.close()


def test_shares_hold_across_hosts_and_after_a_migration(rig, figures):
    found = run(rig, figures, steering.two_hosts, "nfs")
    assert found["error"] <= 5 and found["migrated_error"] <= 5


def test_a_cap_does_not_migrate(rig):
    destination, guest = rig.hosts[1], capped(rig, rig.guests[1])
    with service_stopped(destination):
        guest.migrate(destination, "--persistent", "--undefinesource")
        assert not rig.throttles(guest)
        assert "<iotune>" not in guest.dumpxml() + guest.dumpxml(inactive=True)
    assert not guest.wait_for_progress().errors
