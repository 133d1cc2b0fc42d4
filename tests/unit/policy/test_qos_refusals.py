"""Limits, minimums and latencies that are wrong, or cannot hold together."""

import pytest

from vm_iopolicy.util.errors import Refused

DB, ACME, HOST = "domains.d/db.yaml", "groups.d/acme.yaml", "host.yaml"


def complaint(site, name, text):
    site.write(name, text)
    (problem,) = site.load().problems
    assert f"{name}:1:" in str(problem)
    return str(problem)


@pytest.mark.parametrize(
    ("io", "message"),
    [
        ("limit: {iops: 9, per_gib: {read_iops: 1}}", "cannot have both iops and read_iops"),
        ("limit: {bandwidth: 1MB/s, request_size: 64K}", "request_size has no effect without"),
        ("limit: {floor: {iops: 100}}", "the floor's iops, 100, has no effect without a rate"),
        (
            "limit: {per_gib: {iops: 3}, floor: {iops: 100}, iops: 99}",
            "the floor's iops, 100, is above its ceiling of 99",
        ),
        (
            "limit: {iops: 100}, burst: {iops: 99}",
            "the burst's iops, 99, is under its limit of 100",
        ),
        ("limit: {iops: 9}, burst: {bandwidth: 1MB/s}", "has no limit on bandwidth to exceed"),
        (
            "limit: {write_iops: 99}, minimum: {iops: 100}",
            "the minimum of 100 iops is above the limit of 99 write_iops",
        ),
        ("minimum: {iops: 0}", "leave the key out, or write null, for no minimum"),
        ("minimum: {bandwidth: 1MB/s}", "unknown key 'bandwidth'"),
        ("limit: {iops: 9, request_size: 64}", "write K or M after the number"),
        ("limit: {iops: 9, request_size: 2K}", "4K"),
    ],
)
def test_a_domains_io(site, io, message):
    assert message in complaint(site, DB, f"io: {{{io}}}")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (DB, "disks: {vda: {weight: 10001}}", "1 to 10000"),
        (
            DB,
            "disks: {vda: {limit: {floor: {iops: 5}}}}",
            "to reserve a rate for the guest, use io.minimum",
        ),
        (ACME, "io: {limit: {per_gib: {iops: 3}}}", "unknown key 'per_gib'"),
        (ACME, "io: {burst: {iops: 3}}", "unknown key 'burst'"),
        (ACME, "io: {limit: {iops: 3, read_iops: 2}}", "cannot have both iops and read_iops"),
        (HOST, "disks: {/dev/sda: {latency: 2000}}", "write us, ms or s after the number"),
        (HOST, "disks: {/dev/sda: {latency: 99us}}", "100us"),
        (HOST, "disks: {/dev/sda: {controller: dmband}}", "dm-band"),
    ],
)
def test_other_places(site, name, text, message):
    assert message in complaint(site, name, text)


def test_what_just_fits_is_valid(site):
    site.domains(
        a="io: {limit: {iops: 100}, minimum: {iops: 100}}",
        b="io: {limit: {per_gib: {iops: 3}, floor: {iops: 900}, iops: 900}, burst: {iops: 300}}",
    )
    assert site.problems() == []


@pytest.mark.parametrize(
    ("other", "key"), [(ACME, "group: acme"), ("profiles.d/slow.yaml", "profile: slow")]
)
def test_a_minimum_above_another_files_limit_names_both(site, other, key):
    site.write(other, "io: {limit: {iops: 99}}")
    site.domains(db=f"{key}\nio: {{minimum: {{iops: 100}}}}")
    status, _, errors = site.run("check")
    assert (status, "the minimum of 100 iops is above the limit of 99 iops" in errors) == (1, True)
    assert f"{other}:1" in errors and f"{DB}:2" in errors
    with pytest.raises(Refused):
        site.resolve("db")


def test_a_groups_limit_cut_under_a_members_minimum_leaves_the_last_valid_one(site):
    site.write(ACME, "io: {limit: {iops: 500}}")
    site.domains(db="group: acme\nio: {minimum: {iops: 100}}")
    site.load()
    site.write(ACME, "io: {limit: {iops: 99}}")
    assert site.resolve("db").group_limit == {"iops": 500}
    assert site.load().problems


def test_a_burst_needs_a_limit_from_some_layer(site):
    site.domains(db="io: {burst: {iops: 100}}")
    with pytest.raises(Refused, match="has no limit on iops to exceed"):
        site.resolve("db")


def test_a_minimum_above_a_limit_on_bandwidth_is_refused(site):
    site.domains(db="io: {minimum: {iops: 2000}, limit: {bandwidth: 1MB/s}}")
    assert site.problems() == [("db.yaml", False)]
