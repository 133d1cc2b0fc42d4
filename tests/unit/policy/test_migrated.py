"""A policy that has come with its guest from another host."""

import json

import pytest

from vm_iopolicy.migration import incoming_policy
from vm_iopolicy.policy.runtime import migrated_files
from vm_iopolicy.policy.runtime.domain_id import DomainId
from vm_iopolicy.util.errors import Error, Refused

TEXTS = {
    "domains.d/dbs.yaml": "match: 'db*'\nprofile: fast\ngroup: shop\n",
    "profiles.d/fast.yaml": "io: {weight: 400}\n",
    "groups.d/shop.yaml": "io: {weight: 200}\n",
}
MODEST = json.dumps({"properties": {"io": {"properties": {"weight": {"maximum": 300}}}}})


def arrive(site, texts=TEXTS):
    migrated_files.receive(site.paths, "db1", texts)


def test_what_is_packed_is_all_that_the_guest_uses_but_the_shipped_profiles(site):
    texts = {**TEXTS, "profiles.d/fast.yaml": "profile: database\n"}
    for name, text in texts.items():
        site.write(name, text)
    site.domains(web="io: {weight: 5}")
    assert migrated_files.pack(site.resolve("db1")) == texts


def test_it_applies_only_to_its_guest_and_can_be_migrated_again(site):
    arrive(site)
    assert (site.weight("db1"), site.resolve("db1").group_weight) == (400, 200)
    assert (site.load().concerns(DomainId("db1")), site.resolve("db2")) == (True, None)
    assert migrated_files.pack(site.resolve("db1")) == TEXTS
    assert list(site.config.iterdir()) == []


def test_this_hosts_own_files_win_whole_for_as_long_as_they_match(site):
    arrive(site)
    site.domains(all="match: '*'\nio: {class: idle}")
    assert site.resolve("db1").settings == {"io": {"io_class": "idle"}}
    site.remove("domains.d/all.yaml")
    assert site.weight("db1") == 400


def test_an_own_file_that_is_invalid_is_not_passed_over(site):
    arrive(site)
    site.domains(db1="io: {weight: heavy}")
    with pytest.raises(Refused, match=r"db1\.yaml"):
        site.resolve("db1")


def test_a_profile_of_the_same_name_here_does_not_change_it(site):
    site.write("profiles.d/fast.yaml", "io: {weight: 9}")
    arrive(site)
    assert site.weight("db1") == 400


def test_a_group_that_this_host_knows_has_this_hosts_weight(site):
    site.write("groups.d/shop.json", '{"io": {"weight": 50}}')
    arrive(site)
    assert site.resolve("db1").group_weight == 50
    site.write("groups.d/shop.json", '{"io": {"weight": 60}}')
    assert site.resolve("db1").group_weight == 60


def test_so_has_one_that_it_comes_to_know(site):
    arrive(site)
    site.write("groups.d/shop.yaml", "io: {weight: 50}")
    site.domains(web="group: shop")
    assert site.resolve("db1").group_weight == site.resolve("web").group_weight == 50


@pytest.mark.parametrize(
    "texts",
    [
        {"domains.d/db1.yaml": "io: {weight: 400}"},
        TEXTS,
    ],
    ids=["in its file", "in its profile"],
)
def test_a_broken_rule_of_this_host_is_found_before_the_migration(site, texts):
    site.write("rules.d/modest.json", MODEST)
    with pytest.raises(Error, match=r"breaks the rule rules\.d/modest\.json"):
        incoming_policy.preview_policy(site.paths, DomainId("db1"), texts)
    assert not site.state.exists()


def test_a_rule_that_is_added_later_holds_for_it(site):
    site.write("rules.d/README", "")
    arrive(site)
    assert site.weight("db1") == 400
    site.write("rules.d/modest.json", MODEST)
    with pytest.raises(Refused, match="breaks the rule"):
        site.resolve("db1")


def test_files_that_were_never_valid_here_do_not_pass_for_no_policy(site):
    site.write("rules.d/modest.json", MODEST)
    arrive(site)
    with pytest.raises(Refused, match="breaks the rule"):
        site.resolve("db1")


def test_a_second_arrival_inherits_nothing_from_the_first(site):
    arrive(site)
    site.resolve("db1")
    arrive(site, {"domains.d/db1.yaml": "io: {class: idle}"})
    assert site.resolve("db1").settings == {"io": {"io_class": "idle"}}


def test_discarding_leaves_nothing_of_it_and_all_of_this_hosts(site):
    own = [site.write("groups.d/shop.yaml", ""), site.write("rules.d/any.json", "{}")]
    site.load()
    before = set(site.state.rglob("*"))
    arrive(site)
    site.resolve("db1")
    migrated_files.discard(site.paths, "db1")
    assert (site.resolve("db1"), set(site.state.rglob("*"))) == (None, before)
    assert sorted(map(str, site.config.glob("*/*"))) == own


def test_discarding_one_keeps_the_others(site):
    arrive(site)
    migrated_files.receive(site.paths, "../db", {"domains.d/a.yaml": "match: '*'"})
    migrated_files.discard(site.paths, "../db")
    assert (site.weight("db1"), site.resolve("../db")) == (400, None)


@pytest.mark.parametrize(
    "name",
    [
        *("host.yaml", "rules.d/a.json", "../a.yaml", "/domains.d/a.yaml", "domains.d/../a.yaml"),
        *(pytest.param(name) for name in ("domains.d", "domains.d/..")),
    ],
)
def test_what_is_not_the_name_of_a_policy_file(site, name):
    with pytest.raises(Refused, match="is not the name of a policy file"):
        arrive(site, {name: "io: {weight: 5}"})
    assert not [path for path in site.state.rglob("*") if path.is_file()]
