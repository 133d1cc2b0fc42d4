"""A domain's name becomes an LV's name and back. Nothing else records a volume's domain."""

import random
import re

import pytest

from vm_iopolicy.storage import lvm, volumes
from vm_iopolicy.util.errors import Refused

# lvm(8), under VALID NAMES.
RESERVED = "cdata cmeta corig iorig mimage mlog pmspare rimage rmeta tdata tmeta vdata vorigin"
SCRAPS = [*"ab5F-_.+/ \n%я", "\udcff", "+5f", "+2b", "vm-", ".old-1", *RESERVED.split()]


def outer(name, tag):
    return lvm.Volume("vg0", name, "uuid", 0, [tag], "-wi-a-----", "", "")


@pytest.mark.parametrize(
    ("domain", "name"),
    [("db_1.a-b", "vm-db_1.a-b"), ("web 1", "vm-web+201"), ("a_tmeta", "vm-a+5ftmeta")],
)
def test_the_names_that_are_on_disk_stay(domain, name):
    assert volumes.group_name(domain) == name


def test_any_name_suits_lvm_and_comes_back():
    rng = random.Random(6)
    for _ in range(3000):
        domain = "".join(rng.choices(SCRAPS, k=rng.randint(1, 6)))
        name = volumes.group_name(domain)
        assert re.fullmatch(r"[A-Za-z0-9+_.-]+", name), domain
        assert not any(f"_{word}" in name for word in RESERVED.split()), domain
        assert volumes.domain_of(outer(name, volumes.OWNED)) == domain
        assert volumes.domain_of(outer(f"{name}.old-9f2c41d0", volumes.OLD)) == domain


@pytest.mark.parametrize("domain", ["", "x" * 60, "-" * 30, "я" * 10])
def test_a_name_that_device_mapper_has_no_room_for(domain):
    with pytest.raises(Refused, match="too long or too short"):
        volumes.group_name(domain)


@pytest.mark.parametrize(
    ("path", "is_held"),
    [
        ("/dev/vm-db/root", True),
        ("/dev/mapper/vm--db-root", True),
        ("/dev/vm-db-2/root", False),
        ("/dev/mapper/vm--db--2-root", False),
        ("/dev/vg0/vm-db", False),
    ],
)
def test_db_does_not_hold_the_disks_of_db_2(path, is_held):
    assert volumes.holds("db", path) == is_held
