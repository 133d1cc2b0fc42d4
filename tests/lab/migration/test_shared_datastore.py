"""Two hosts divide one NFS server by their guests' weights."""

import pytest

from tests.lab.benchmarks import steering
from tests.lab.harness.datastore_rig import Rig
from tests.lab.harness.faults import service_stopped
from tests.lab.libvirt.test_datastores import run


@pytest.fixture
def rig(cluster):
    rig = Rig.on_two_hosts(*cluster)
    yield rig
    rig.close()


def test_shares_hold_across_hosts_and_after_a_migration(rig, figures):
    found = run(rig, figures, steering.two_hosts, "nfs")
    assert found["error"] <= 5 and found["migrated_error"] <= 5


def test_a_cap_does_not_migrate(rig):
    rig.use("nfs")
    steering.steer(rig)
    (source, destination), guest = rig.hosts, rig.guests[1]

    def own_caps():
        return [cap for cap in rig.caps() if cap.startswith(guest.name)]

    source.wait_until(own_caps, "a cap on the guest")
    with service_stopped(destination):
        guest.migrate(destination, "--persistent", "--undefinesource")
        assert not own_caps()
        assert "<iotune>" not in guest.dumpxml() + guest.dumpxml(inactive=True)
    assert not guest.wait_for_progress().errors
