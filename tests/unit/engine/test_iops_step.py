"""Some kernels hold a limit on an SSD's requests only to multiples of 50."""

import pytest

from tests.fakes import kvm_host
from vm_iopolicy.host.block import io_counters

kvm = kvm_host.kvm


@pytest.mark.parametrize(
    ("release", "rotational", "limit", "outer"),
    [
        ("6.12.43+deb13-amd64", 0, 120, 150),
        ("6.12.43+deb13-amd64", 0, 18, 25),
        ("6.12.43+deb13-amd64", 1, 120, 120),
        ("6.12.63+deb13-amd64", 0, 120, 120),
        ("6.16.3+deb13-amd64", 0, 120, 150),
        ("6.19.0", 0, 115, 120),
        ("6.1.0-50-amd64", 0, 115, 120),
    ],
)
def test_a_group_gets_its_whole_limit(kvm, release, rotational, limit, outer):
    kvm.host.write("proc/sys/kernel/osrelease", release)
    kvm.host.set("sda", "queue/rotational", rotational)
    kvm.file("groups.d/acme.yaml", f"io: {{limit: {{read_iops: {limit}}}}}")
    kvm.boot("a", "", "acme")
    assert kvm.host.io_max(kvm_host.ACME) == {"sda": {"riops": outer}}
    assert [each.rate for each in io_counters.max_rates(kvm_host.ACME).values()] == [outer]
