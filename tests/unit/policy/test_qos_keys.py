"""The keys for limits, minimums and latency: their values, their layering, and explain."""

import json

import pytest

GOLD = """
io:
  limit: {iops: 5000, bandwidth: 9MB/s}
  burst: {iops: 9000, for: 1min}
  minimum: {iops: 500}
disks:
  "*": {weight: 50, limit: {per_gib: {iops: 3}, floor: {iops: 100}, request_size: 256K}}
"""
LIMIT, MINIMUM = {"iops": 5000, "bandwidth": 9 * 10**6}, {"iops": 500}
INHERITED = {"limit": LIMIT, "burst": {"iops": 9000, "for": 60}, "minimum": MINIMUM}


def over_gold(site, text):
    site.write("profiles.d/ours.yaml", GOLD)
    site.domains(db=f"profile: ours\n{text}")
    return site.resolve("db")


@pytest.mark.parametrize(
    ("text", "io"),
    [
        ("io: {weight: 7}", INHERITED | {"weight": 7}),
        ("io: {limit: {iops: 600}}", {"limit": {"iops": 600}, "minimum": MINIMUM}),
        ("io: {limit: {}}", {"limit": {}, "minimum": MINIMUM}),
        ("io: {limit: null}", {"minimum": MINIMUM}),
        ("io: {burst: {iops: 6000}}", INHERITED | {"burst": {"iops": 6000, "for": 1}}),
        ("io: {burst: null, minimum: null}", {"limit": LIMIT}),
        ("io: null", None),
    ],
)
def test_a_limit_replaces_an_inherited_limit_and_burst_and_null_removes(site, text, io):
    assert over_gold(site, text).settings.get("io") == io


def test_a_named_disk_lies_over_the_glob(site):
    policy = over_gold(site, "disks: {vda: {weight: 9, limit: {iops: 7}}, vdb: {weight: null}}")
    tier = {"per_gib": {"iops": 3}, "floor": {"iops": 100}, "request_size": 256 << 10}
    assert [policy.disk(name, False) for name in ("vda", "vdb", "vdc")] == [
        {"weight": 9, "limit": {"iops": 7}},
        {"limit": tier},
        {"weight": 50, "limit": tier},
    ]
    assert (sorted(policy.disk_weights), policy.disk("sda", True)) == ([9, 50], {})
    assert over_gold(site, "disks: null").disk_weights == []


def test_a_groups_limit_is_not_its_members_own(site):
    site.write("groups.d/acme.yaml", "io: {limit: {iops: 900, request_size: 64K}}")
    site.domains(db="group: acme")
    policy, limit = site.resolve("db"), {"iops": 900, "request_size": 65536}
    assert (policy.group_limit, policy.group_weight) == (limit, None)
    assert (policy.settings, site.load().group("acme")) == ({"group": "acme"}, {"limit": limit})


def test_the_hosts_disks(site):
    site.write(
        "host.yaml",
        "disks:\n  /dev/sda: {controller: dm-band, latency: 1.5ms, adaptive: false}\n"
        "  /dev/sdb: {latency: 100us}\n  /dev/sdc: {latency: 60s, adaptive: null}",
    )
    assert site.load().host["disks"] == {
        "/dev/sda": {"controller": "dm-band", "latency": 1500, "adaptive": False},
        "/dev/sdb": {"latency": 100},
        "/dev/sdc": {"latency": 60_000_000},
    }


def test_explain_formats_each_value_and_names_its_line(site):
    site.write("groups.d/acme.yaml", "io:\n  weight: 200\n  limit: {bandwidth: 500MB/s}")
    over_gold(site, "group: acme\nio: {minimum: {iops: 700}}")
    rows = json.loads(site.run("explain", "db", "--json")[1])["settings"]
    assert {row["key"]: (row["text"], row["origin"]) for row in rows} == {
        "group": ("acme", "domains.d/db.yaml:2"),
        "group.weight": ("200", "groups.d/acme.yaml:2"),
        "group.limit": ("{bandwidth: 500MB/s}", "groups.d/acme.yaml:3"),
        "io.minimum": ("{iops: 700}", "domains.d/db.yaml:3"),
        "io.limit": ("{bandwidth: 9MB/s, iops: 5000}", "profiles.d/ours.yaml:3"),
        "io.burst": ("{for: 60s, iops: 9000}", "profiles.d/ours.yaml:4"),
        "disks.*.weight": ("50", "profiles.d/ours.yaml:7"),
        "disks.*.limit": (
            "{floor: {iops: 100}, per_gib: {iops: 3}, request_size: 256K}",
            "profiles.d/ours.yaml:7",
        ),
    }
