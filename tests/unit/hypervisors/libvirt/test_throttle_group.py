"""How a running guest's disk enters and leaves the common throttle group."""

from types import SimpleNamespace

import pytest

from tests.unit.hypervisors.libvirt.xml_bench import disk, domain, iotune
from vm_iopolicy.hypervisors.libvirt import knobs

OWN = {"total_iops_sec": "100"}
COMMON = {"total_iops_sec": "900", "group_name": "vm-iopolicy"}


@pytest.mark.parametrize(
    ("before", "after", "calls"),
    [
        (OWN, COMMON, [{"total_iops_sec": 900, "group_name": "vm-iopolicy"}]),
        (COMMON, OWN, [{}, {"total_iops_sec": 100}]),
        (COMMON, None, [{}]),
    ],
)
def test_a_disk_leaves_the_group_before_it_gets_a_limit_of_its_own(before, after, calls):
    made = []

    def tune(name, parameters, flags):
        made.append({field: value for field, value in parameters.items() if value})

    guest = SimpleNamespace(
        live_xml=lambda: domain(disk(inside=iotune(**before))),
        handle=SimpleNamespace(setBlockIoTune=tune),
    )
    knobs.Throttle(guest, "", "disk/vda/iotune").write(after)
    assert made == calls


def test_only_our_own_groups_name_counts_as_a_difference():
    knob = knobs.Throttle(None, "", "disk/vda/iotune")
    assert knob.matches(OWN | {"group_name": "drive-virtio-disk0"}, OWN)
    assert not knob.matches({"total_iops_sec": "900"}, COMMON)
