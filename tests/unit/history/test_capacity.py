"""`capacity`."""

import pytest

GOLD = "{match: {tag: gold}, io: {weight: 400, minimum: {iops: 1300}, limit: {iops: 3000}}}"


def only(site, *words):
    (row,) = site.report("capacity", *words)["datastores"]
    return row


@pytest.mark.parametrize(
    "host", ["", "datastores: {sda: {controller: throttle, capacity: {iops: 3000}}}"]
)
def test_as_many_start_as_it_says(kvm, host):
    kvm.file("host.yaml", host)
    kvm.file("domains.d/gold.yaml", GOLD.replace(", limit: {iops: 3000}", ""))
    (fit,) = only(kvm, "sda")["fit"]
    assert fit["more"] == (2 if host else 3)
    for number in range(fit["more"] + 1):
        kvm.define(name := f"guest{number}", "")
        kvm.run("tag", "add", name, "gold")
        assert only(kvm, "sda")["fit"][0]["more"] == fit["more"] - number
        assert bool(kvm.start(name)) == (number == fit["more"])


def test_what_is_sold_each_tiers_worst_case_and_the_peak(recorded):
    site = recorded.site
    recorded.spend(2, db1=(100, 1), web1=(20, 1))
    site.file("domains.d/gold.yaml", GOLD)
    site.define("off", "")
    site.run("tag", "add", "off", "gold")
    row = only(site, "sda", "--add=batch")
    assert (row["capacity_iops"], row["sold_iops"], row["unlimited_guests"]) == (5000, 3000, 2)
    assert (row["reserved_iops"], row["reserved_when_all_run_iops"], row["peak_iops"]) == (
        0,
        1300,
        120,
    )
    assert {each["name"]: each["worst_case_iops"] for each in row["tiers"]} == {
        "(none)": 833,
        "gold": 3000,
    }
    assert (row["fit"][0]["more"], row["fit"][0]["worst_case_iops"]) == (None, 200)


@pytest.mark.parametrize(
    ("word", "cause"),
    [("sdz", "one of: sda, sdb"), ("/no/such", "No such file"), ("--add=x", "no tag or profile")],
)
def test_an_unknown_name_is_refused(kvm, word, cause):
    status, _, errors = kvm.run("capacity", word)
    assert (status, cause in errors) == (1, True), errors


def test_a_groups_limit_is_sold_once_and_a_shared_file_keeps_tiers_apart(kvm):
    kvm.file("groups.d/acme.yaml", "io: {limit: {iops: 1000}}")
    kvm.file("domains.d/both.yaml", "{match: {tag: [gold, silver]}, group: acme}")
    for tag in ("gold", "silver"):
        kvm.define(f"{tag}1", "")
        kvm.run("tag", "add", f"{tag}1", tag)
    row = only(kvm, "sda")
    assert (row["sold_iops"], [each["name"] for each in row["tiers"]]) == (1000, ["gold", "silver"])
