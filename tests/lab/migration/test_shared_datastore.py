"""One or two hosts divide an NFS server by their guests' weights, and leave no cap behind."""

from contextlib import closing

import pytest

from tests.lab.benchmarks import steering
from tests.lab.harness.datastore_rig import CPUS, Rig
from tests.lab.harness.faults import service_stopped
from tests.lab.libvirt.test_datastores import capped, check_shares, run


@pytest.fixture
def rig(cluster):
    rig = Rig.on_two_hosts(*cluster)
    yield rig
    rig.close()


@pytest.mark.release
def test_shares_hold_on_nfs_and_no_cap_outlasts_the_service(lab, shared_host, figures):
    """It is one test, because starting the guests takes as long as either step."""
    shared_host.end()
    host, server = lab.cluster(1, cpus=CPUS)
    host.install()
    with closing(Rig([host] * 3, server)) as rig:
        check_shares(run(rig, figures, steering.shares, "nfs"))
        found = run(rig, figures, steering.killed, "nfs")
        assert found["seconds"] < 60 and not found["failed"]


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
