"""How a cap is combined with a disk's limit, and taken out of the XML again."""

import random

import pytest

from vm_iopolicy.hypervisors.libvirt import CAPS_NAMESPACE
from vm_iopolicy.hypervisors.libvirt.settings.capped_iotune import capped
from vm_iopolicy.hypervisors.libvirt.settings.iotune import IOTUNE, implies, rates_in
from vm_iopolicy.hypervisors.libvirt.xml import cap_record
from vm_iopolicy.hypervisors.libvirt.xml.cap_record import Entry
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition

CAP = {"iops": 73, "bandwidth": 9_000_001}
CAPPED = {"total_iops_sec": "73", "total_bytes_sec": "9000001"}
BURST = {"total_iops_sec_max": "3000", "total_iops_sec_max_length": "10"}
LIMIT = {"total_iops_sec": "500"} | BURST


def domain(record, **disks):
    record = record.replace("<caps", f"<caps xmlns='{CAPS_NAMESPACE}'")
    devices = "".join(
        f"<disk><target dev='{name}'/><iotune>"
        + "".join(f"<{field}>{value}</{field}>" for field, value in iotune.items())
        + "</iotune></disk>"
        for name, iotune in disks.items()
    )
    return Definition(f"<domain><metadata>{record}</metadata><devices>{devices}</devices></domain>")


def random_rates(chance):
    rates = {}
    for total in ("iops", "bandwidth"):
        ways = [f"read_{total}", f"write_{total}"]
        for key in chance.choice([[], [total], ways, ways[:1], ways[1:]]):
            rates[key] = chance.randrange(10, 1000)
    return rates


def test_a_capped_disk_stays_within_both_and_gets_its_limit_back():
    chance = random.Random(1)
    for _ in range(2000):
        limit, cap = {}, random_rates(chance) | random_rates(chance)
        for key, rate in random_rates(chance).items():
            limit[IOTUNE[key]] = str(rate)
            if chance.random() < 0.5:
                limit |= {f"{IOTUNE[key]}_max": str(3 * rate), f"{IOTUNE[key]}_max_length": "9"}
        found = capped(limit, cap, chance.random())
        rates, bursts = rates_in(found), rates_in(found, "_max")
        assert not any(key.partition("_")[2] in rates for key in rates)
        assert all(burst >= rates[key] for key, burst in bursts.items())
        for bounds, allowed in ((rates_in(limit), rates), (cap, rates | bursts)):
            for key, bound in bounds.items():
                ways = [allowed.get(f"{way}_{key}", 1e9) for way in ("read", "write")]
                assert allowed.get(key, allowed.get(key.partition("_")[2], sum(ways))) <= bound
        assert cap_record.without_cap(found, Entry(limit, [found])) == limit


def test_a_cap_above_the_limit_only_lowers_the_burst():
    found = capped(LIMIT, {"iops": 801})
    assert found == LIMIT | {"total_iops_sec_max": "801"}
    assert implies(found, LIMIT)


def test_a_cap_is_never_a_number_that_a_person_would_choose():
    assert capped({}, {"iops": 100.2}) == {"total_iops_sec": "99"}


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (CAPPED | {"total_iops_sec_max_length": "1"}, LIMIT),
        (CAPPED | {"total_iops_sec": "900"}, {"total_iops_sec": "900"} | BURST),
        (CAPPED | {"total_iops_sec": "5000"}, {"total_iops_sec": "5000"}),
        (CAPPED | {"total_bytes_sec": "1000"}, LIMIT | {"total_bytes_sec": "1000"}),
        ({"total_bytes_sec": "9000001", "read_iops_sec": "20"}, {"read_iops_sec": "20"}),
        ({"total_bytes_sec": "9000001", "group_name": "g"}, None),
        ({"total_iops_sec": "40"}, {"total_iops_sec": "40"}),
    ],
)
def test_what_was_set_by_hand_during_a_cap_stays(found, expected):
    definition = domain(cap_record.fragment({"vda": Entry(LIMIT, [CAPPED])}), vda=found)
    assert definition.get("disk/vda/iotune") == expected
    assert definition.iotune_in_force("vda") == found
    assert "metadata" not in definition.xml()


def test_a_disk_that_joins_a_capped_group_does_not_keep_the_cap():
    group = {"group_name": "g"}
    record = cap_record.fragment({"vda": Entry(LIMIT, [CAPPED])})
    definition = domain(record, vda=CAPPED | group, vdb=CAPPED | group, vdc=CAPPED)
    found = [definition.get(f"disk/{name}/iotune") for name in definition.disks]
    assert found == [LIMIT | group, LIMIT | group, CAPPED]


@pytest.mark.parametrize("text", ["", "[]", '{"vda": 1}', '{"vda": [{"total_iops_sec": []}, []]}'])
def test_a_damaged_record_changes_no_limit(text):
    definition = domain(f"<caps version='1'>{text}</caps>", vda=CAPPED)
    assert (definition.get("disk/vda/iotune"), definition.has_cap_record) == (CAPPED, True)


def test_a_record_of_a_later_release_is_kept():
    definition = domain("<caps version='2'>{}</caps>", vda=CAPPED)
    assert CAPS_NAMESPACE in definition.xml()
    assert not definition.has_cap_record
