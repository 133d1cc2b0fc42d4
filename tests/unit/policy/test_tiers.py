"""Matches by tag, several profiles, descriptions, and the warnings that go with them."""

import json

import pytest

from vm_iopolicy.policy.runtime.domain_id import DomainId
from vm_iopolicy.util.errors import Refused


def resolve(site, name, *tags):
    return site.load().resolve(DomainId(name, None, lambda: tags))


def warnings(site):
    status, out, _ = site.run("check", "--json")
    assert status == 0, out
    return [f"{each['cause']}; {each['hint']}" for each in json.loads(out)["warnings"]]


def test_a_tag_outranks_every_glob_and_a_name_outranks_a_tag(site):
    site.domains(
        a="{match: 'database-*', io: {weight: 1}}",
        b="{match: {tag: [gold, platinum]}, io: {weight: 2}}",
        c="{match: [database-2, other], io: {weight: 3}}",
    )
    cases = [("database-1", "tin"), ("database-1", "platinum"), ("database-2", "gold")]
    assert [resolve(site, *case).settings["io"]["weight"] for case in cases] == [1, 2, 3]
    assert resolve(site, "gold") is None


def test_two_tags_are_equally_specific(site):
    site.domains(
        a="{match: {tag: gold}, io: {weight: 1}}",
        b="{match: {tag: tin}, io: {weight: 2}}",
        c="{match: {tag: strict}, strict: true}",
    )
    assert warnings(site) == []
    assert resolve(site, "db", "gold", "strict").settings == {"io": {"weight": 1}, "strict": True}
    with pytest.raises(Refused, match="match equally well"):
        resolve(site, "db", "gold", "tin")


def test_tags_are_not_read_unless_a_file_matches_by_tag(site):
    site.domains(db="io: {weight: 1}")
    assert site.load().resolve(DomainId("db", None, lambda: pytest.fail("they were read")))


@pytest.mark.parametrize(
    "match", ["{tag: a b}", "{tag: []}", "{tags: a}", "{tag: '<a>'}", "{tag: }"]
)
def test_a_bad_match_by_tag_is_an_error_with_its_place(site, match):
    site.domains(a=f"match: {match}")
    status, _, errors = site.run("check")
    assert (status, errors.startswith("domains.d/a.yaml:1:8: match")) == (1, True)


def test_a_guests_own_file_may_need_its_tiers(site):
    site.domains(gold="{match: {tag: gold}, io: {limit: {iops: 10}}}", db="io: {burst: {iops: 20}}")
    assert resolve(site, "db", "gold").settings["io"]["burst"]["iops"] == 20
    (warning,) = warnings(site)
    assert warning.startswith("'db' without a tag would be refused")


@pytest.mark.parametrize(
    ("listed", "weight"), [("[a, b]", 2), ("[b, a]", 1), ("[a, c]", 1), ("[a, general]", 100)]
)
def test_later_profiles_win_and_a_common_base_undoes_none(site, listed, weight):
    for name, text in {"a": "io: {weight: 1}", "b": "io: {weight: 2}", "c": ""}.items():
        site.write(f"profiles.d/{name}.yaml", f"profile: general\n{text}")
    site.domains(db=f"profile: {listed}")
    assert site.weight("db") == weight


def test_a_loop_through_any_listed_profile_is_named(site):
    site.write("profiles.d/a.yaml", "profile: [general, b]")
    site.write("profiles.d/b.yaml", "profile: [batch, a]")
    assert "includes itself: b -> a -> b" in site.run("check")[2]


def test_explain_shows_descriptions_and_takes_tags(site):
    site.domains(gold="{description: 'Sold as: Gold', match: {tag: gold}, strict: true}")
    assert "gold.yaml: Sold as: Gold" in site.run("explain", "db", "--tag", "gold")[1]


@pytest.mark.parametrize(
    ("own", "count"),
    [
        ("{bandwidth: 5MB/s}", 1),
        ("{bandwidth: 5MB/s, iops: null}", 0),
        ("{read_iops: 1}", 0),
        ("{}", 0),
    ],
)
def test_a_limit_that_drops_its_tiers_rate_is_a_warning(site, own, count):
    tier = "io: {limit: {iops: 10}, burst: {iops: 20}}"
    site.domains(
        a=f"match: {{tag: a}}\n{tier}", b=f"match: {{tag: b}}\n{tier}", db=f"io: {{limit: {own}}}"
    )
    assert ["iops is no longer limited" in each for each in warnings(site)] == [True] * count


def cache(schema):
    return {"properties": {"disks": {"additionalProperties": {"properties": {"cache": schema}}}}}


@pytest.mark.parametrize(
    ("rule", "hint"),
    [
        ({"additionalproperties": False}, "did you mean 'additionalProperties'?"),
        ({"allOf": [{"properties": {"io": {"properties": {"wieght": False}}}}]}, "'weight'?"),
        (cache({"not": {"const": "Unsafe"}}), 'write "unsafe"'),
        ({"properties": {"hugepages": {"enum": [0, "2M"]}}}, "write 2097152"),
        (cache({"not": {"enum": ["unsafe"]}, "description": "why"}), None),
    ],
)
def test_a_part_of_a_rule_that_has_no_effect_is_a_warning(site, rule, hint):
    site.write("rules.d/a.json", json.dumps(rule))
    assert [each.endswith(hint) for each in warnings(site)] == ([True] if hint else [])


def test_an_own_file_that_contradicts_a_tier_is_a_warning(site):
    site.domains(
        gold="{match: {tag: gold}, io: {minimum: {iops: 25}}}", db="io: {limit: {iops: 20}}"
    )
    assert "with the tag gold would be refused" in site.run("check")[2]


def test_a_tier_that_was_never_valid_refuses_its_guests(site):
    site.domains(gold="{match: {tag: gold}, io: {weight: many}}")
    assert [site.run("explain", "db", "--tag", tag)[0] for tag in ("gold", "other")] == [1, 0]


def test_a_network_burst_that_the_kernel_cannot_store_is_an_error(site):
    site.domains(db="network: {'*': {ingress: 1Mbit/s, burst: 100M}}")
    assert "more than 240 seconds of the rate" in site.run("check")[2]
