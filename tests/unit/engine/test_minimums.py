"""Minimums: which are given, which are refused, and what `status` says of them."""

import pytest

from tests.fakes import kvm_host
from vm_iopolicy.migration import incoming_policy
from vm_iopolicy.policy import store
from vm_iopolicy.policy.runtime.domain_id import DomainId

kvm = kvm_host.kvm


def minimum(iops, more=""):
    return f"io: {{minimum: {{iops: {iops}}}, {more}}}\n"


def test_each_disk_reserves_nine_tenths_of_its_slower_direction_and_a_stop_frees_them(kvm):
    kvm.boot("a", minimum(3000), on=["sda", "sdb"])
    kvm.boot("b", minimum(1500))
    assert kvm.reservations() == {"sda": {"a": 3000, "b": 1500}, "sdb": {"a": 3000}}
    assert kvm.findings("b") == {"io.minimum": ("enforced", "iocost on sda")}
    kvm.define("c", minimum(1), on=["sdb", "sda"])
    assert (
        "sda cannot keep a minimum of 1 IOPS: it can reserve 4500 IOPS in all, "
        "and has reserved 3000 for a, 1500 for b"
    ) in kvm.start("c")
    assert "c" not in kvm.reservations()["sdb"]
    kvm.stop("a")
    assert kvm.start("c") is None
    assert kvm.reservations() == {"sda": {"b": 1500, "c": 1}, "sdb": {"c": 1}}
    kvm.stop("b")
    kvm.stop("c")
    assert kvm.is_clean()


def test_a_running_guest_that_asks_too_much_keeps_its_minimum_and_gets_the_rest(kvm):
    kvm.boot("a", minimum(3000))
    scope = kvm.boot("b", minimum(1000))
    kvm.policy("b", minimum(2000, "weight: 700"))
    assert "io.minimum is unenforceable (sda cannot keep a minimum of 2000 IOPS" in kvm.apply()
    assert (kvm.reservations(), kvm.host.weight(scope)) == ({"sda": {"a": 3000, "b": 1000}}, 700)
    assert kvm.run("status")[0] == 3
    kvm.policy("a", minimum(2500))
    assert kvm.apply() == ""
    assert kvm.reservations() == {"sda": {"a": 2500, "b": 2000}}


def test_a_group_reserves_nine_tenths_of_its_limit_over_all_disks(kvm):
    kvm.file("groups.d/acme.yaml", "io: {limit: {read_iops: 9000, write_iops: 2000}}")
    kvm.boot("a", minimum(1500), "acme")
    kvm.define("b", "group: acme\n" + minimum(301), on=["sdb"])
    assert (
        "the group acme cannot keep a minimum of 301 IOPS: it can reserve 1800 IOPS in all"
        in kvm.start("b", "acme")
    )
    kvm.policy("b", "group: acme\n" + minimum(300))
    assert kvm.start("b", "acme") is None
    assert kvm.reservations()["the group acme"] == {"a": 1500, "b": 300}


def test_the_governors_report_makes_a_minimum_unmet_while_the_service_runs(kvm):
    scope = kvm.boot("a", minimum(3000))
    kvm.boot("b", minimum(100))
    kvm.host.governor_saw(kvm.sda, rate=40, unmet={scope: 1740})
    why = "unmet: sda runs at 40% of its model, which leaves about 1740 IOPS"
    assert kvm.findings("a") == {"io.minimum": ("unenforceable", why)}
    assert kvm.findings("b")["io.minimum"][0] == "enforced"
    kvm.host.stop_service()
    why = "vm-iopolicy.service is not running, and minimums need it"
    assert kvm.findings("a") == {"io.minimum": ("unenforceable", why)}


@pytest.mark.parametrize(
    ("entry", "why"),
    [
        (
            "{controller: iocost}",
            "sdc has no I/O controller; run: vm-iopolicy calibrate sdc; "
            "or add to host.yaml: disks: {/dev/sdc: {controller: throttle}}",
        ),
        ("{controller: bfq}", "sdc uses BFQ, which is too imprecise for a minimum"),
    ],
)
def test_a_disk_without_iocost_reserves_nothing(kvm, entry, why):
    kvm.host.drive("sdc")
    kvm.disks(sdc=entry)
    kvm.boot("db", minimum(100), on=["sdc"])
    assert (kvm.findings("db"), kvm.reservations()) == ({"io.minimum": ("unenforceable", why)}, {})


def test_a_migration_is_checked_against_the_guests_that_run_on_its_disk(kvm):
    kvm.boot("a", minimum(3000))
    kvm.policy("arriving", minimum(2000))
    policy = store.load(kvm.paths).resolve(DomainId("arriving"))
    full, free = (
        incoming_policy.overbooking(kvm.paths, "arriving", policy, kvm.host.node(name))
        for name in ("sda", "sdb")
    )
    assert (full.endswith("has reserved 3000 for a"), free) == (True, None)


def test_reservations_above_a_groups_lowered_limit_are_unmet(kvm):
    kvm.file("groups.d/acme.yaml", "io: {limit: {iops: 4000}}")
    for name in "ab":
        kvm.boot(name, "io: {minimum: {iops: 1500}}", "acme")
    kvm.file("groups.d/acme.yaml", "io: {limit: {iops: 2000}}")
    kvm.apply()
    why = "unmet: the group acme can now reserve only 1800 IOPS, but 3000 are reserved"
    assert {kvm.findings(name)["io.minimum"] for name in "ab"} == {("unenforceable", why)}
