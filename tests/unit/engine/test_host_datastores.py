"""Matching the entries of host.yaml to datastores."""

import pytest

from tests.fakes.disks import FakeDisks
from vm_iopolicy.engine.guest import GuestDisk, Layer
from vm_iopolicy.engine.settings.host_datastores import HostDatastores

THROTTLE = {"controller": "throttle"}


@pytest.fixture
def fake(tmp_path, monkeypatch):
    return FakeDisks(tmp_path, monkeypatch)


def on(path=None, uri=None, **more):
    return GuestDisk("vda", path and str(path), "file", False, True, uri=uri, **more)


def test_an_entry_merges_what_it_matches_under_its_name(fake):
    entry = {"match": [str(fake.nfs()), "rbd:vms"], "latency": 30_000}
    host = HostDatastores({"datastores": {"san": entry}})
    other_mount = fake.nfs("mnt/iso", "filer:/iso")
    disks = [on(uri="rbd:vms", backing=(Layer(str(other_mount), "file"),)), on(uri="rbd:slow")]
    san, slow = host.of_disks(disks)
    assert (san.name, san.nfs_servers, slow.name) == ("san", ("nfs://192.0.2.10",), "rbd:slow")
    assert (host.settings(san), host.settings(slow)) == (entry, {})
    assert [each.id for each in host.matched()] == [san.id]


def test_an_entry_without_match_is_for_the_datastore_of_its_name(fake):
    host = HostDatastores({"datastores": {"md0": THROTTLE, "md1": THROTTLE}})
    disks = [on(fake.raid5())]
    assert [host.settings(each) for each in host.of_disks(disks)] == [THROTTLE]
    assert host.unmatched(disks) == [("md1", "md1")]


def test_paths_and_uris_that_no_guest_uses_are_unmatched(fake):
    matches = [str(fake.nfs()), "nfs://filer", "/no/such/folder", "rbd:vms"]
    host = HostDatastores({"datastores": {"san": {"match": matches}}})
    assert host.unmatched([on(matches[0])]) == [("san", "/no/such/folder"), ("san", "rbd:vms")]


def test_two_entries_for_one_server_overlap(fake):
    first, second = str(fake.nfs()), str(fake.nfs("mnt/iso", "filer:/iso"))
    host = HostDatastores({"datastores": {"a": {"match": [first]}, "b": {"match": [second]}}})
    assert host.overlaps() == [("a", "b", "nfs://filer")]
    assert host.locate(second).datastores[0].name == "a"


@pytest.mark.parametrize("section", ["disks", "datastores"])
def test_everything_on_a_throttled_disk_is_one_datastore(fake, section):
    fake.disk("sda")
    for name in ("sda1", "sda2"):
        fake.partition(name, "sda")
    volumes = fake.logical_volume("a", "sda1"), fake.logical_volume("b", fake.luks("c", "sda2"))
    named = {"local": {"match": [fake.node("sda")], **THROTTLE}}
    host = HostDatastores({section: {fake.node("sda"): THROTTLE} if section == "disks" else named})
    (found,) = host.of_disks(map(on, volumes))
    assert host.settings(found)["controller"] == "throttle"


def test_throttle_for_an_array_or_for_one_lun_holds_for_its_whole_datastore(fake):
    array, first, second = fake.raid5(), fake.iscsi_lun("sda"), fake.iscsi_lun("sdb")
    host = HostDatastores({"disks": {array: THROTTLE, first: THROTTLE}})
    found = host.of_disks([on(fake.logical_volume("a", "md0")), on(second)])
    assert [host.settings(each) for each in found] == [THROTTLE] * 2
