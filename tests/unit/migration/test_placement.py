"""Where `migrate --all` puts each guest, and what --map means."""

import pytest

from vm_iopolicy.hypervisors.migration_driver import RUNNING, Manifest
from vm_iopolicy.migration import placement
from vm_iopolicy.migration.images.name_map import NameMap
from vm_iopolicy.migration.options import Options, mappings_of
from vm_iopolicy.migration.proposal import Proposal
from vm_iopolicy.storage.lvm import Volume
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.units import GIB

ROOMY = {"memory": 100, "space": 1000, "iops": 10_000}


def choice(name, hosts, memory=1, space=1, iops=0, refused_by="", base=0):
    """`hosts` has what each host has free, in GiB and IOPS."""
    found = []
    for host, free in hosts.items():
        room, guest = ROOMY | free, Manifest("qemu", name, None, RUNNING, memory * GIB, [], [], {})
        found.append(proposal := Proposal(guest, Options(host), used=space * GIB))
        proposal.reasons += [f"on {host}: no"] * (host in refused_by)
        proposal.reply = {
            "memory": room["memory"] * GIB,
            "needs": {"vg0": (space + base) * GIB},
            "free": {"vg0": room["space"] * GIB},
            "minimums": {"sda": [iops, room["iops"]]},
            "bases": {"/base": ["vg0", base * GIB]},
        }
    return found


def hosts_of(*choices):
    proposals, shortages = placement.place(choices)
    assert shortages == []
    return "".join(proposal.options.host for proposal in proposals)


@pytest.mark.parametrize("resource", ["memory", "space", "iops"])
def test_guests_go_where_their_scarcest_resource_is(resource):
    hosts = {"a": {resource: 10}, "b": {resource: 21}}
    found = hosts_of(*(choice(str(n), hosts, **{resource: 10}) for n in range(3)))
    assert sorted(found) == ["a", "b", "b"]


def test_a_guest_with_one_possible_host_is_placed_first():
    hosts = {"a": {"memory": 9}, "b": {"memory": 8}}
    assert hosts_of(choice("big", hosts, 8), choice("tied", hosts, 4, refused_by="b")) == "ba"


def test_a_base_image_counts_once():
    hosts = {"a": {"space": 12}}
    assert hosts_of(choice("one", hosts, base=10), choice("two", hosts, base=10)) == "aa"


def test_what_does_not_fit_is_named():
    hosts = {"a": {"iops": 150}, "b": {"iops": 50}}
    choices = [choice(name, hosts, iops=100, refused_by="b") for name in "xy"]
    assert placement.place(choices).shortages == [
        "on a, 200 IOPS of minimums are needed, and sda has 150 free"
    ]


def test_a_guest_that_no_host_takes_has_every_reason():
    (proposal,), _ = placement.place([choice("db", {"a": {}, "b": {}}, refused_by="ab")])
    assert str(proposal.refusal()) == "db cannot move to a or b:\n  on a: no\n  on b: no"


def test_the_longest_mapped_folder_counts():
    names = NameMap(mappings_of(["/srv/=/data", "/srv/fast=/nvme/", "/srv/x.iso=/iso/y.iso"]))
    paths = ["/srv/a", "/srv/fast/b", "/srv/faster/c", "/srv/x.iso", "/other"]
    assert list(map(names.path, paths)) == [
        *("/data/a", "/nvme/b", "/data/faster/c", "/iso/y.iso", "/other")
    ]


@pytest.mark.parametrize(
    ("pool", "mapping", "place"),
    [
        ("", "vg0=vg1", ("vg1", None)),
        ("", "vg0=vg1/thin", ("vg1", "thin")),
        ("pool", "vg0=vg1", ("vg1", "pool")),
        ("pool", "vg0/pool=vg1/thin", ("vg1", "thin")),
        ("pool", "vg0/pool=vg1", ("vg1", None)),
    ],
)
def test_where_a_logical_volume_goes(pool, mapping, place):
    volume = Volume("vg0", "db", "", 0, [], "", "", pool)
    assert NameMap(mappings_of([mapping])).volume(volume) == place


@pytest.mark.parametrize("texts", [["vg0"], ["=vg1"], ["vg0="], ["/srv=srv"], ["a=b", "a=c"]])
def test_a_bad_mapping_is_refused(texts):
    with pytest.raises(Refused, match="--map"):
        mappings_of(texts)
