"""Overrides as a layer over the files: parsing, partial limits, time, and pauses."""

import argparse
import itertools
import json
import time

import pytest

from tests.fakes import clock
from vm_iopolicy.cli import durations
from vm_iopolicy.policy import store
from vm_iopolicy.policy.compile import override_arguments
from vm_iopolicy.policy.overrides import partial_limits, records
from vm_iopolicy.policy.runtime import limit_rates, migrated_files
from vm_iopolicy.policy.runtime.domain_id import DomainId
from vm_iopolicy.state import pause
from vm_iopolicy.util import times
from vm_iopolicy.util.errors import Refused

later = clock.later
MB = 10**6
NO_UNSAFE = {
    "properties": {
        "disks": {"additionalProperties": {"properties": {"cache": {"not": {"const": "unsafe"}}}}}
    }
}


def give(site, words, seconds=3600):
    policies, new = site.load(), override_arguments.parse(words.split(";"), time.time() + seconds)
    together = records.add(records.read(site.paths, "db"), new)
    override_arguments.check_combined(
        policies, policies.resolve_valid_part(DomainId("db")), together, new
    )
    records.save(site.paths, "db", together)
    return site.load()


def vda(site):
    return site.resolve("db").disk("vda", False)


@pytest.mark.parametrize(
    ("limit", "words", "expected"),
    [
        ("{iops: 900, bandwidth: 5MB/s}", "vda.limit.iops=200", {"iops": 200, "bandwidth": 5 * MB}),
        ("{iops: 50}", "vda.limit.iops=200", {"iops": 200}),
        ("{iops: 50}", "*.limit.iops=200", {"iops": 50}),
        ("{}", "*.limit.iops=200", {"iops": 200}),
        ("{read_iops: 900, write_iops: 200}", "vda.limit.iops=200", {"iops": 200}),
        ("{write_iops: 50}", "vda.limit.iops=200", {"read_iops": 200, "write_iops": 50}),
        ("{iops: 900}", "vda.limit.write_iops=50", {"read_iops": 900, "write_iops": 50}),
        ("{iops: 40}", "vda.limit.write_iops=50", {"iops": 40}),
        (
            "{per_gib: {iops: 3}, floor: {iops: 500}}",
            "vda.limit.iops=200",
            {"iops": 200, "per_gib": {"iops": 3}, "floor": {"iops": 200}},
        ),
        (
            "{per_gib: {iops: 3}}",
            "vda.limit.read_iops=200",
            {"read_iops": 200, "per_gib": {"read_iops": 3, "write_iops": 3}},
        ),
        ("{iops: 900, bandwidth: 5MB/s}", "vda.limit.iops=null", {"bandwidth": 5 * MB}),
        ("{iops: 9}", "vda.limit.request_size=64K", {"iops": 9, "request_size": 65536}),
        ("{iops: 9, bandwidth: 5MB/s}", "vda.limit={iops: 200}", {"iops": 200}),
        ("{iops: 9}", "vda.limit={}", {}),
        ("{iops: 9}", "vda.limit=null", None),
        ("{iops: 900}", "vda.limit.iops=500;disks.*.limit.iops=100", {"iops": 500}),
    ],
)
def test_a_cap_loosens_only_what_it_names(site, limit, words, expected):
    site.domains(db=f"disks: {{vda: {{limit: {limit}}}}}")
    give(site, f"disks.{words}")
    assert vda(site).get("limit") == expected


def test_a_glob_never_lets_a_direction_go_faster():
    def speeds(limit, size):
        held = limit_rates.rates(limit, size)
        return [held.get(key, held.get("iops", 10**9)) for key in ("read_iops", "write_iops")]

    forms = [["iops"], ["read_iops"], ["write_iops"], ["read_iops", "write_iops"]]
    for keys, rate, earned in itertools.product(forms, (50, 500), (False, True)):
        limit = dict.fromkeys(keys, rate)
        if earned:
            limit |= {"per_gib": dict.fromkeys(keys, 3), "floor": dict.fromkeys(keys, 40)}
        for key, most, size in itertools.product(limit_rates.RATES[:3], (20, 200), (2**30, 2**40)):
            before, after = (
                speeds(limit, size),
                speeds(partial_limits.with_rate(limit, key, most, False), size),
            )
            limited = [key != "write_iops", key != "read_iops"]
            for old, new, is_limited in zip(before, after, limited, strict=True):
                assert new <= (min(old, most) if is_limited else old), (limit, key, most)


def test_no_burst_gets_past_a_cap_and_others_stay(site):
    site.domains(db="io: {limit: {iops: 500, bandwidth: 5MB}, burst: {iops: 900, bandwidth: 9MB}}")
    give(site, "io.limit.iops=200")
    assert site.resolve("db").settings["io"]["burst"] == {"bandwidth": 9 * MB, "for": 1}
    give(site, "io.burst.iops=300;io.burst.for=5s;io.limit.bandwidth=1MB/s")
    assert site.resolve("db").settings["io"]["burst"] == {"iops": 300, "for": 5}


def test_a_glob_raises_no_interfaces_rate(site):
    site.domains(db="network: {br0.7: {egress: 1Mbit/s}}")
    give(site, "network.*.egress=5Mbit/s;network.br0.7.ingress=2Mbit/s")
    policy = site.resolve("db")
    assert policy.nic(["net0", "br0.7"]) == {"egress": MB, "ingress": 2 * MB}
    assert policy.nic(["net1"]) == {"egress": 5 * MB}


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("io.wieght=10", "did you mean 'weight'"),
        ("disks.vda.limit.iop=1", "did you mean 'iops'"),
        ("weight=10", "did you mean io.weight or disks.DISK.weight"),
        ("iops=10", "did you mean io.limit.iops, disks.DISK.limit.iops, io.minimum.iops or"),
        ("disks.vda.iops=10", "did you mean disks.DISK.limit.iops, "),
        ("io={bandwidth: 1MB/s}", "did you mean io.limit.bandwidth, "),
        ("io=5", "as in io.KEY=VALUE"),
        ("io.weight=0", "io.weight=0: io.weight: expected a whole number"),
        ("io.weight", "is not KEY=VALUE"),
        ("io..weight=1", "is not KEY=VALUE"),
        ("io.weight=1\nstrict: true", "is not KEY=VALUE"),
        ("io.weight=", "has no value"),
        ("io.limit={iops: 1", "syntax error"),
        ("io.limit.iops.x=1", "expected a whole number"),
        ("disks.limit.iops=1", "not the setting 'limit'"),
        ("match=*", "for files only"),
        ("group=acme", "no such group"),
        ("io.weight=1;io.weight=2", "given twice"),
        ("io.limit.iops=900;io.limit.read_iops=800", "cannot both be given"),
        ("disks.vda.cache=writeback", "aio native needs direct I/O"),
        ("io.limit.iops=200", "the minimum of 500 iops is above the limit"),
        ("disks.vdb.burst.iops=5", "has no limit on iops"),
        ("disks.vdb.cache=unsafe", "breaks the rule"),
    ],
)
def test_it_is_checked_as_a_file_is(site, words, said):
    site.domains(db="io: {minimum: {iops: 500}}\ndisks: {vda: {aio: native}}")
    site.write("rules.d/safe.json", json.dumps(NO_UNSAFE))
    with pytest.raises(Refused) as refusal:
        give(site, words)
    assert said in str(refusal.value)
    assert "indent" not in str(refusal.value)


def test_a_rule_that_the_files_break_already_hides_no_other_fault(site):
    site.write("rules.d/grouped.json", '{"required": ["group"]}')
    site.write("rules.d/safe.json", json.dumps(NO_UNSAFE))
    assert give(site, "io.weight=10").resolve(DomainId("db")).settings == {"io": {"weight": 10}}
    with pytest.raises(Refused, match="safe"):
        give(site, "disks.vda.cache=unsafe")


def test_a_file_that_is_edited_to_contradict_it_gives_way_until_it_ends(site, later):
    site.write("groups.d/acme.yaml", "{}")
    give(site, "io.limit.iops=200;disks.vda.cache=writeback;group=acme")
    site.domains(db="io: {minimum: {iops: 500}}\ndisks: {vda: {aio: native}}")
    site.remove("groups.d/acme.yaml")
    assert site.resolve("db").settings == {"io": {"limit": {"iops": 200}}}
    assert vda(site) == {"cache": "writeback"}
    later(3601)
    assert vda(site) == {"aio": "native"}


def test_each_ends_at_its_own_time_and_an_earlier_cap_comes_back(site, later):
    give(site, "disks.*.limit.iops=200", 100)
    give(site, "disks.*.limit.iops=300;disks.vda.cache=none", 50)
    assert vda(site) == {"cache": "none", "limit": {"iops": 300}}
    later(51)
    assert vda(site) == {"limit": {"iops": 200}}
    later(50)
    assert site.resolve("db") is None


def test_giving_it_again_sets_its_time(site, later):
    give(site, "io.weight=10", 100)
    give(site, "io.weight=10", 10)
    later(11)
    assert site.resolve("db") is None


def test_explain_names_it_as_the_source(site):
    site.domains(db="io: {weight: 400, limit: {bandwidth: 5MB/s}}")
    give(site, "io.limit.iops=200")
    until = times.timestamp(records.read(site.paths, "db")[0].until)
    rows = json.loads(site.run("explain", "db", "--json")[1])["settings"]
    assert {row["key"]: row["origin"] for row in rows} == {
        "io.limit": f"override until {until}, over domains.d/db.yaml:1",
        "io.weight": "domains.d/db.yaml:1",
    }
    site.remove("domains.d/db.yaml")
    assert f"io.limit  {{iops: 200}}  override until {until}\n" in site.run("explain", "db")[1]


def test_it_is_not_migrated_with_the_files(site):
    site.domains(db="io: {weight: 400}")
    policy = give(site, "io.weight=10").resolve(DomainId("db"))
    assert migrated_files.pack(policy) == {"domains.d/db.yaml": "io: {weight: 400}"}


@pytest.mark.parametrize("text", ["", "[]", '{"version": 2}', '{"version": 1, "overrides": 3}'])
def test_a_record_that_cannot_be_read_stops_no_guest(site, text):
    site.domains(db="io: {weight: 400}")
    give(site, "io.weight=10")
    record = site.state / "overrides/db.json"
    record.write_text(text)
    assert site.weight("db") == 400
    assert records.read_all(site.paths) == ({}, [str(record)])


def test_the_first_stored_formats_stay_readable(site):
    (site.state / "overrides").mkdir(parents=True)
    (site.state / "overrides/db.json").write_text(
        '{"version": 1, "domain": "db", "overrides": [{"key": "io.limit.iops", "value": "200",'
        ' "until": 9e9, "assignments": [["", "", "io.limit/iops", 200]]}]}'
    )
    (site.state / "paused").mkdir()
    (site.state / "paused/host.json").write_text(
        '{"version": 1, "since": 0, "until": null, "reason": "why"}'
    )
    assert site.resolve("db").settings == {"io": {"limit": {"iops": 200}}}
    assert pause.current(site.paths).report() == {
        "since": "1970-01-01T00:00:00Z",
        "until": None,
        "reason": "why",
    }


def test_a_pause_holds_edited_files_back_until_it_ends_or_they_are_applied(site, later):
    site.domains(db="io: {weight: 400}")
    site.load()
    pause.begin(site.paths, 60, None)
    site.domains(db="io: {weight: 500}")
    assert (site.weight("db"), site.load().waiting) == (400, True)
    store.accept(site.paths)
    assert (site.weight("db"), site.load().waiting) == (500, False)
    site.domains(db="io: {weight: 600}")
    later(61)
    assert site.weight("db") == 600


def test_a_second_pause_keeps_the_firsts_start_and_reason(site, later):
    first = json.loads(site.run("pause", "--for", "1m", "--reason", "RAID", "--json")[1])["paused"]
    later(30)
    assert json.loads(site.run("pause", "--json")[1])["paused"] == first | {"until": None}


def test_a_damaged_pause_is_still_a_pause(site):
    site.run("pause")
    (site.state / "paused/host.json").write_text("{")
    assert "cannot be read" in pause.current(site.paths).reason


@pytest.mark.parametrize(
    ("text", "seconds", "formatted"),
    [("90s", 90, "1m30s"), ("30min", 1800, "30m"), ("1.5H", 5400, "1h30m"), ("1d5m", 86700, "1d")],
)
def test_periods(text, seconds, formatted):
    assert (durations.period(text), times.duration(seconds)) == (seconds, formatted)


@pytest.mark.parametrize("text", ["", "2", "0s", "-1h", "2w", "500ms", "367d", "h"])
def test_what_is_no_period(text):
    with pytest.raises(argparse.ArgumentTypeError):
        durations.period(text)
