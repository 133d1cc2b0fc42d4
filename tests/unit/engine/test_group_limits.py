"""Limits that the kernel holds for several guests or disks together."""

import pytest

from tests.fakes import kvm_host
from tests.fakes.kvm_host import ACME
from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.engine.settings import shared_limits

kvm = kvm_host.kvm
HELD = {"riops": 3000, "wiops": 3000, "wbps": 50_000_000}


@pytest.fixture
def acme(kvm):
    kvm.file(
        "groups.d/acme.yaml", "io: {weight: 200, limit: {iops: 3000, write_bandwidth: 50MB/s}}"
    )


def test_members_share_the_limit_and_the_last_to_leave_a_disk_removes_it(kvm, acme):
    a = kvm.boot("a", "", "acme")
    b = kvm.boot("b", "", "acme", on=["sda", "sdb"])
    assert kvm.host.io_max(ACME) == {"sda": HELD, "sdb": HELD}
    assert kvm.findings("a")["group.limit"] == ("enforced", "")
    (told,) = kvm.qos_targets(qos_targets.SharedLimit).values()
    assert {each["member"]: each["devices"] for each in told} == {
        a: [kvm.sda.number],
        b: [kvm.sda.number, kvm.sdb.number],
    }
    kvm.stop("b")
    assert kvm.host.io_max(ACME) == {"sda": HELD}
    kvm.stop("a")
    assert kvm.is_clean()


def test_a_changed_limit_reaches_the_members_and_none_restores_the_administrators(kvm, acme):
    kvm.host.stop_unit(kvm.host.unit("earlier.scope", "acme"))
    kvm.host.kernel_write(f"/sys/fs/cgroup{ACME}/io.max", f"{kvm.sda.number} rbps=12345")
    kvm.boot("a", "", "acme")
    kvm.boot("b", "", "acme")
    kvm.file("groups.d/acme.yaml", "io: {limit: {read_iops: 900}}")
    assert kvm.findings("a")["group.limit"][0] == "drifted"
    assert kvm.apply() == ""
    assert kvm.host.io_max(ACME) == {"sda": {"riops": 900}}
    kvm.file("groups.d/acme.yaml", "io: {weight: 200}")
    kvm.apply()
    assert kvm.host.io_max(ACME) == {"sda": {"rbps": 12345}}
    assert kvm.qos_targets(qos_targets.SharedLimit) == {}


def test_a_guest_outside_its_groups_slice_limits_nobody(kvm, acme):
    kvm.boot("db", "{}")
    kvm.policy("db", "group: acme")
    assert "group.limit is pending (the guest joins the group at its next start)" in kvm.apply()
    assert kvm.host.limits == {}


def test_a_limit_needs_neither_a_model_nor_the_service(kvm, acme):
    kvm.host.drive("sdc")
    kvm.host.stop_service()
    kvm.boot("db", "", "acme", on=["sdc"])
    assert kvm.host.io_max(ACME) == {"sdc": HELD}
    state, reason = kvm.findings("db")["group.limit"]
    assert (state, "it applies to each disk and direction separately" in reason) == (
        "enforced",
        True,
    )


@pytest.mark.parametrize(
    ("rates", "held"),
    [
        ({"bandwidth": 900, "write_iops": 7}, {"rbps": 900, "wbps": 900, "wiops": 7}),
        ({"read_iops": 1}, {"riops": 2}),
        ({"read_iops": 10, "request_size": 4096}, {"riops": 10, "rbps": 40960}),
        (
            {"iops": 10, "request_size": 4096, "read_bandwidth": 9000},
            {"riops": 10, "wiops": 10, "rbps": 9000, "wbps": 40960},
        ),
        (
            {"iops": 10, "request_size": 4096, "bandwidth": 50000},
            {"riops": 10, "wiops": 10, "rbps": 40960, "wbps": 40960},
        ),
    ],
)
def test_rates_as_io_max(rates, held):
    assert shared_limits.io_max_fields(rates) == held
