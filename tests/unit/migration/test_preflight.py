"""What the preflight finds out about thin pools, and about the other guests of both hosts."""

from unittest.mock import Mock

import pytest

from vm_iopolicy.cli import migration_plan
from vm_iopolicy.hypervisors import detect
from vm_iopolicy.hypervisors.libvirt import disk_paths
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.hypervisors.migration_driver import OFF, RUNNING, Manifest
from vm_iopolicy.migration import PLAIN, preflight, preflight_destination
from vm_iopolicy.migration.image import COPIED, PRESENT, SHARED, WITH_MEMORY, Image
from vm_iopolicy.migration.images.disk_users import DiskUsers
from vm_iopolicy.migration.options import Options
from vm_iopolicy.migration.proposal import Proposal
from vm_iopolicy.migration.refusal_reasons import Reasons
from vm_iopolicy.policy import store
from vm_iopolicy.storage import block_io, lvm, thin_pools


def guest(name="db", state=OFF, drives=(), **details):
    return Manifest("qemu", name, None, state, 1, list(drives), [], details)


def image(path, method=COPIED, is_own=True, **more):
    return Image(path, path, method, 1, 1, "1", is_own, **more)


def users(*named):
    return DiskUsers(Mock(named_disks=lambda: named))


@pytest.mark.parametrize(("attributes", "is_refused"), [("twi-aotz", False), ("twi-aot-", True)])
def test_a_thin_pool_must_zero_new_blocks(monkeypatch, attributes, is_refused):
    pool = lvm.Volume("vg0", "pool", "1", 8, [], attributes, "", "")
    group = lvm.VolumeGroup("vg0", 8, 1, ["/dev/sda"])
    monkeypatch.setattr(lvm.Lvm, "volumes", lambda _: [pool])
    monkeypatch.setattr(lvm.Lvm, "groups", lambda _: {"vg0": group})
    monkeypatch.setattr(thin_pools, "free", lambda _: 8)
    monkeypatch.setattr(block_io, "sector_size", lambda _: 512)
    wanted = {"size": 4, "sector": 512, "pool": "pool", "allocated": 1}
    request, reasons = {"media": [], "mode": PLAIN, "volumes": {"vg0/db": wanted}}, Reasons()
    preflight_destination._examine_volumes(guest(), request, reasons, {"needs": {}, "free": {}})
    remedies = [reason.partition("; ")[2] for reason in reasons]
    assert remedies == ["run: lvchange --zero y vg0/pool"] * is_refused


def test_a_plan_reads_the_domains_once(root, paths, monkeypatch):
    driver = Mock(names=lambda: ["a", "b"], describe_guest=guest, obstacles=lambda *_: [])
    driver.named_disks.return_value = driver.names_on_host.return_value = []
    monkeypatch.setattr(store, "load", store.last_loaded)
    monkeypatch.setattr(detect, "connect_for_migration", lambda _: driver)
    monkeypatch.setattr(migration_plan, "PeerConnection", lambda _: Mock())
    monkeypatch.setattr(preflight, "_ask_destination", lambda _, p, *rest: p.reasons.append("no"))
    placed = migration_plan.propose(paths, None, [Options("host2"), Options("host3")], set())
    assert [proposal.reasons for proposal in placed.proposals] == [["no", "no"]] * 2
    assert driver.named_disks.call_count == 1


@pytest.mark.parametrize("nvram", ["/vars", "\n  <source file='/vars'/>\n"])
def test_a_definition_uses_its_uefi_variables(nvram):
    xml = f"<domain><name>web</name><os><nvram>{nvram}</nvram></os><devices/></domain>"
    assert list(disk_paths.paths_in(Definition(xml))) == ["/vars"]


def test_uefi_variables_that_another_guest_uses_cannot_leave():
    proposal = Proposal(guest(state_files=["/vars"]), Options("host2"), images=[image("/vars")])
    preflight._check_other_guests(proposal, users(("db", "/vars"), ("web", "/vars")))
    assert proposal.reasons == ["/vars is also used by web"]


@pytest.mark.parametrize(
    ("images", "new_volumes", "written"),
    [
        ([image("/vars", WITH_MEMORY)], [], ["/vars"]),
        ([image("/vars", COPIED)], [], ["/vars"]),
        ([image("/vars", PRESENT), image("/own")], [], []),
        ([image("/vars", SHARED)], ["vg0/db"], ["/dev/mapper/vg0-db"]),
        ([], [], ["/vars"]),
    ],
)
def test_nothing_is_written_where_a_domain_of_the_destination_has_a_file(
    images, new_volumes, written
):
    there = users(("web", "/vars"), ("web", "/dev/mapper/vg0-db"), ("db", "/own"))
    running = guest(state=RUNNING, state_files=["/vars"])
    assert list(preflight_destination._targets_in_use(running, images, new_volumes, there)) == [
        f"{path} would be written, and web uses that path" for path in written
    ]


def test_what_stays_behind_unused_is_named():
    methods = {"/seed": COPIED, "/layer": PRESENT, "/base": COPIED, "/nfs": SHARED}
    images = [image("/top"), *(image(path, method, False) for path, method in methods.items())]
    proposal = Proposal(guest(), Options("host2"), images=images)
    preflight._name_leftovers(proposal, users(("db", "/seed"), ("web", "/base")))
    assert [warning.split()[0] for warning in proposal.warnings] == ["/seed", "/layer"]


@pytest.mark.parametrize(("state", "has_hint"), [(OFF, True), (RUNNING, False)])
def test_a_template_is_told_how_to_leave(state, has_hint):
    proposal = Proposal(guest(state=state), Options("host2"), images=[image("/base", disk="vda")])
    preflight._check_other_guests(proposal, users(("clone", "/base")))
    (reason,) = proposal.reasons
    assert reason.startswith("/base is also a disk of clone")
    assert reason.endswith("make this disk read-only") == has_hint
