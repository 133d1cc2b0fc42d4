import json

import pytest

from vm_iopolicy.util.errors import Refused

UUID = "6f1c2a3e-0b4d-4e5f-8a9b-0c1d2e3f4a5b"
MODEST = json.dumps(
    {
        "$id": "urn:example:modest",
        "description": "ask the storage team",
        "$defs": {"weight": {"maximum": 1000.5}},
        "properties": {"io": {"properties": {"weight": {"$ref": "#/$defs/weight"}}}},
    }
)


def test_a_violation_points_at_the_value_and_names_the_rule(site):
    site.write("rules.d/modest.json", MODEST)
    site.domains(db1="io:\n  weight: 5000")
    status, _, err = site.run("check")
    assert status == 1
    assert err.startswith("domains.d/db1.yaml:2:3: io.weight breaks the rule rules.d/modest.json")
    assert err.endswith("hint: ask the storage team\n")
    with pytest.raises(Refused, match="breaks the rule"):
        site.resolve("db1")


def test_an_edit_against_a_rule_keeps_the_last_valid_version(site):
    site.write("rules.d/modest.json", MODEST)
    site.domains(db1="io: {weight: 5}")
    site.load()
    site.domains(db1="io: {weight: 5000}")
    assert (site.weight("db1"), site.problems()) == (5, [("db1.yaml", True)])


def test_a_new_rule_refuses_only_the_domains_that_break_it_and_outlives_a_bad_edit(site):
    site.domains(db1="io: {weight: 5000}", web="io: {weight: 5}")
    site.load()
    for text in (MODEST, "{"):
        site.write("rules.d/modest.json", text)
        assert site.weight("web") == 5
        with pytest.raises(Refused, match="breaks the rule"):
            site.resolve("db1")


def test_a_required_key_may_come_from_each_domains_own_file(site):
    site.write("rules.d/weighed.json", '{"required": ["io"]}')
    site.domains(all='match: "*"', db1="io: {weight: 5}")
    status, _, err = site.run("check")
    assert (status, err.startswith("warning: domains.d/all.yaml")) == (0, True)
    assert site.weight("db1") == 5
    with pytest.raises(Refused, match="'io' is a required property"):
        site.resolve("web")


def test_a_rule_sees_what_each_disk_gets_in_base_units(site):
    limit = {"properties": {"limit": {"properties": {"bandwidth": {"const": 2_000_000}}}}}
    disks = {"additionalProperties": {"required": ["cache", "limit"], **limit}}
    site.write("rules.d/disks.json", json.dumps({"properties": {"disks": disks}}))
    site.domains(db1='disks: {"*": {limit: {bandwidth: 2MB/s}, cache: none}, vdb: {aio: threads}}')
    assert site.run("check") == (0, "2 files are valid\n", "")


def test_rules_apply_to_a_combination_that_the_compiler_did_not_check(real_site):
    real_site.write("rules.d/not-both.json", '{"not": {"required": ["io", "hugepages"]}}')
    real_site.domains(db1="io: {weight: 5}", other=f"match: {UUID}\nhugepages: 2M")
    assert real_site.weight("db1") == 5
    with pytest.raises(Refused, match=r"not-both\.json"):
        real_site.resolve("db1", UUID)


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ('{"$ref": "other.json"}', "1:10: a rule may refer only to its own parts"),
        ('{"not": {"$dynamicRef": "urn:example:x"}}', "nothing is fetched"),
        ('{"not": {"$id": "urn:example:x"}}', "only at the top"),
        ('{"$ref": "#/$defs/gone"}', "does not exist"),
        ('{"allOf": [{"$ref": "#"}]}', "the references loop"),
        ('{"required": "io"}', "1:14: not a valid JSON Schema"),
        ('{"patternProperties": {"(": {}}}', "not a regular expression"),
        ('{"type": "object", "type": "array"}', "duplicate key"),
        ("required: [io]", "not JSON"),
        ("[]", "must be a JSON Schema object"),
        ('{"$schema": "//["}', "unknown $schema"),
    ],
)
def test_a_bad_rule(site, rule, cause):
    site.write("rules.d/bad.json", rule)
    site.domains(db1="io: {weight: 5}")
    status, _, err = site.run("check")
    assert (status, cause in err) == (1, True), err
    assert site.weight("db1") == 5
