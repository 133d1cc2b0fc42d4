"""Xen guests get their shares of storage that is not calibrated, or that iocost cannot share."""

import pytest

from tests.lab.benchmarks import steering
from tests.lab.harness.datastores import BUCKET, MODELLED
from tests.lab.harness.observe import states
from tests.lab.libvirt.test_datastores import check_shares, run


@pytest.fixture(scope="module")
def rig(datastore_rig):
    return datastore_rig(xen=True)


@pytest.mark.parametrize("device", [BUCKET, MODELLED])
@pytest.mark.parametrize("kind", ["raid5", "iscsi"])
def test_dropped_files_give_three_guests_their_shares(rig, figures, kind, device):
    check_shares(run(rig, figures, steering.shares, kind, device))
    assert states(rig.guests[0]) == {"io.weight": "enforced"}


def test_a_lone_guest_loses_nothing(rig, figures):
    assert run(rig, figures, steering.lone, "raid5")["kept"] >= 98


@pytest.mark.parametrize("case", [steering.killed, steering.frozen])
def test_a_service_that_has_stopped_leaves_no_cap(rig, figures, case):
    found = run(rig, figures, case, "raid5")
    assert found["seconds"] < 60 and not found["failed"]
