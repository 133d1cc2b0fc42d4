"""Weights, limits and minimums hold on storage that iocost cannot share, and caps do no harm."""

import json

import pytest

from tests.lab.benchmarks import steering
from tests.lab.harness.datastores import BUCKET, MODELLED, USUAL_KINDS
from tests.lab.harness.faults import service_stopped
from tests.lab.harness.observe import cli, states

# QEMU's throttle caps the first, and io.max the second.
BOTH_CAPS = ["nfs", "raid5"]
SAVED = "/var/lib/libvirt/qemu/save/lab-saved"


@pytest.fixture(scope="module")
def rig(datastore_rig):
    return datastore_rig(xen=False)


def run(rig, figures, case, kind, device=BUCKET):
    rig.use(kind, device)
    found = case(rig)
    for name, value in found.items():
        figures(name, value)
    assert found.get("idle", 100) > 3, "the emulated CPU is the bottleneck, not the datastore"
    return found


def check_shares(found):
    assert found["error"] <= 3 < found["unmanaged_error"]
    assert found["kept"] >= 90
    assert found["seconds"] <= 30


@pytest.mark.parametrize("device", [BUCKET, MODELLED])
@pytest.mark.parametrize("kind", USUAL_KINDS)
def test_dropped_files_give_three_guests_their_shares(rig, figures, kind, device):
    check_shares(run(rig, figures, steering.shares, kind, device))
    assert states(rig.guests[0]) == {"io.weight": "enforced"}
    rig.unmanage()
    rig.hosts[0].wait_until(lambda: not rig.caps(), "the caps to be removed", 30)


@pytest.mark.parametrize("kind", BOTH_CAPS)
class TestBothKindsOfCap:
    def test_a_lone_guest_loses_nothing(self, rig, figures, kind):
        found = run(rig, figures, steering.lone, kind)
        assert found["kept"] >= 98 and not found["caps"]

    def test_nothing_is_capped_without_congestion(self, rig, figures, kind):
        found = run(rig, figures, steering.uncongested, kind)
        assert found["kept"] >= 98 and not found["caps"]

    def test_a_light_guest_wastes_none_of_its_share(self, rig, figures, kind):
        found = run(rig, figures, steering.light, kind)
        assert found["kept"] >= 90 and found["error"] <= 3
        assert found["light_iops"] >= found["unmanaged_light_iops"]

    @pytest.mark.parametrize("case", [steering.killed, steering.frozen])
    def test_a_service_that_has_stopped_leaves_no_cap(self, rig, figures, kind, case):
        found = run(rig, figures, case, kind)
        assert found["seconds"] < 60 and not found["failed"]

    def test_a_cap_is_not_drift(self, rig, kind):
        rig.use(kind)
        steering.steer(rig)
        assert [states(guest) for guest in rig.guests] == [{"io.weight": "enforced"}] * 3
        plan = json.loads(cli(rig.hosts[0], "plan", "--json").stdout)
        assert not any(each["changes"] for each in plan["domains"])
        assert rig.caps()


def test_a_minimum_holds_on_nfs(rig, figures):
    assert run(rig, figures, steering.minimum, "nfs")["of_minimum"] >= 95


def test_a_tenants_limit_holds_on_nfs(rig, figures):
    assert run(rig, figures, steering.tenant, "nfs")["limit_error"] <= 5


def test_a_minute_without_the_server_leaves_no_cap(rig, figures):
    found = run(rig, figures, steering.cut_link, "nfs")
    assert found["seconds"] < 30 and found["kept"] >= 98 and not found["failed"]


def capped(rig, guest):
    rig.use("nfs")
    steering.steer(rig)
    guest.host.wait_until(lambda: rig.throttles(guest), "a cap on the guest")
    return guest


def test_a_cap_is_neither_stored_nor_restored(rig):
    host, guest = rig.hosts[0], capped(rig, rig.guests[2])
    assert "<iotune>" not in guest.dumpxml(inactive=True)
    guest.virsh("save", SAVED)
    with service_stopped(host):
        host.run(f"virsh restore {SAVED}; rm {SAVED}")
        assert not rig.throttles(guest)
    assert not guest.wait_for_progress().errors


@pytest.mark.xfail(
    strict=True, raises=AssertionError, reason="libvirt runs no hook before it saves a guest"
)
def test_a_saved_image_has_no_cap(rig):
    host, guest = rig.hosts[0], capped(rig, rig.guests[2])
    guest.virsh("save", SAVED)
    saved = host.run(["virsh", "save-image-dumpxml", SAVED]).stdout
    host.run(f"virsh restore {SAVED}; rm {SAVED}")
    assert "<iotune>" not in saved
