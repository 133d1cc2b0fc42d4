import shutil
from pathlib import Path

import pytest

from vm_iopolicy.policy import store
from vm_iopolicy.policy.runtime import cache, change_detection
from vm_iopolicy.policy.runtime.domain_id import DomainId
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths

NATIVE = 'disks: {"*": {aio: native}}'


def test_a_broken_file_keeps_its_last_valid_version_across_an_upgrade(site, monkeypatch):
    site.domains(db1="io: {weight: 5}")
    generation = site.load().generation
    site.domains(db1="io: {wieght: 6}")
    assert site.problems() == [("db1.yaml", True)]
    monkeypatch.setattr(change_detection, "__version__", "99")
    monkeypatch.setattr(cache, "FORMAT", 99)
    assert (site.weight("db1"), site.load().generation) == (5, generation)
    assert "db1.yaml:1:6: unknown key 'wieght'" in str(site.load().problems[0])
    site.domains(db1="io: {weight: 6}")
    assert (site.weight("db1"), site.problems()) == (6, [])


def test_a_file_that_was_never_valid_blocks_only_its_namesake(site):
    site.domains(db1="io: {weight: 5}", all='match: "*"\nio: {weight: 0}')
    assert site.problems() == [("all.yaml", False)]
    assert site.weight("db1") == 5
    assert not site.load().concerns(DomainId("web"))
    assert site.load().concerns(DomainId("all"))
    with pytest.raises(Refused, match=r"all\.yaml:2:14"):
        site.resolve("all")


def test_a_deleted_file_is_forgotten(site):
    site.domains(db1="io: {weight: 5}")
    site.load()
    site.remove("domains.d/db1.yaml")
    assert site.resolve("db1") is None
    site.domains(db1="{")
    assert site.problems() == [("db1.yaml", False)]


def test_a_folder_that_cannot_be_listed_removes_no_policy(site):
    site.domains(db1="io: {weight: 5}")
    site.load()
    shutil.rmtree(site.config / "domains.d")
    (site.config / "domains.d").symlink_to("unmounted")
    assert (site.weight("db1"), site.problems()) == (5, [("domains.d", True)])


def test_a_new_file_that_conflicts_with_an_older_one_waits(site):
    site.domains(old="match: db1\nio: {weight: 5}")
    site.load()
    site.domains(a="match: db1\nio: {weight: 6}\nstrict: true")
    assert site.resolve("db1").settings == {"io": {"weight": 5}}
    assert site.problems() == [("a.yaml", False)]
    site.domains(unrelated="")
    assert site.weight("db1") == 5
    site.remove("domains.d/old.yaml")
    assert (site.weight("db1"), site.problems()) == (6, [])


def test_an_edit_beneath_a_domain_that_would_contradict_it_waits(site):
    site.write("profiles.d/base.yaml", "io: {weight: 5}")
    site.domains(db1="profile: base\ndisks: {vda: {cache: writeback}}")
    site.load()
    site.write("profiles.d/base.yaml", NATIVE)
    site.domains(web="io: {weight: 8}")
    assert (site.weight("db1"), site.weight("web")) == (5, 8)
    assert site.problems() == [("base.yaml", True)]


def test_two_edits_that_fit_only_together_are_taken_together(site):
    site.domains(all=f'match: "*"\n{NATIVE}', db1="")
    site.load()
    site.domains(db1="disks: {vda: {cache: unsafe}}")
    assert site.problems() == [("db1.yaml", True)]
    site.domains(all='match: "*"')
    assert site.resolve("db1").disk("vda", False) == {"cache": "unsafe"}


def test_a_new_contradictory_default_stops_no_start(site):
    site.domains(all='match: "*"\nprofile: general\ndisks: {"*": {cache: unsafe}}')
    assert site.problems() == [("all.yaml", False)]
    assert site.resolve("web") is None


def test_a_deleted_profile_and_group_stay_while_they_are_named(site):
    site.write("profiles.d/base.yaml", "group: acme")
    site.write("groups.d/acme.yaml", "io: {weight: 200}")
    site.domains(db1="profile: base")
    site.load()
    site.remove("profiles.d/base.yaml")
    site.remove("groups.d/acme.yaml")
    assert site.resolve("db1").group_weight == 200
    assert site.problems() == [("acme.yaml", True), ("base.yaml", True)]
    site.domains(db1="")
    assert site.problems() == []


def test_the_edit_that_closes_a_loop_of_profiles_waits(site):
    site.write("profiles.d/a.yaml", "profile: b")
    site.write("profiles.d/b.yaml", "io: {weight: 5}")
    site.domains(db1="profile: a")
    site.load()
    site.write("profiles.d/b.yaml", "profile: a")
    assert (site.weight("db1"), site.problems()) == (5, [("b.yaml", True)])


def test_of_two_groups_with_one_name_the_older_holds(site):
    site.write("groups.d/acme.yaml", "io: {weight: 200}")
    site.domains(db1="group: acme")
    site.load()
    site.write("groups.d/acme.json", "{}")
    assert (site.resolve("db1").group_weight, site.problems()) == (200, [("acme.json", False)])


def test_manual_mode_waits_for_accept(site):
    site.domains(db1="io: {weight: 5}")
    site.load()
    site.write("host.yaml", "apply: manual")
    assert not site.load().waiting
    site.domains(db1="io: {weight: 6}", new="{")
    assert (site.load().waiting, site.weight("db1"), site.problems()) == (True, 5, [])
    assert store.preview(site.paths).resolve(DomainId("db1")).settings == {"io": {"weight": 6}}
    assert site.weight("db1") == 5
    assert not store.accept(site.paths).waiting
    assert (site.load().waiting, site.weight("db1")) == (False, 6)
    site.remove("domains.d/db1.yaml")
    assert (site.weight("db1"), site.problems()) == (6, [("new.yaml", False)])
    site.write("host.yaml", "apply: auto")
    assert site.resolve("db1") is None


def test_a_broken_host_file_does_not_end_manual_mode(site):
    site.write("host.yaml", "apply: manual")
    site.load()
    site.write("host.yaml", "apply: [")
    site.domains(db1="")
    assert (site.load().waiting, site.resolve("db1")) == (True, None)


def test_another_config_directory_leaves_the_last_valid_files_alone(site, tmp_path):
    site.domains(db1="io: {weight: 5}")
    site.load()
    site.domains(db1="{")
    assert (
        store.load(Paths(str(tmp_path / "other"), site.paths.state)).resolve(DomainId("db1"))
        is None
    )
    assert site.weight("db1") == 5


@pytest.mark.parametrize("damage", ["{", "[]", '{"version": 99}'])
def test_a_damaged_record_is_reported_and_rebuilt(site, damage):
    site.load()
    Path(cache.state_path(site.paths, "last-valid.json")).write_text(damage)
    site.domains(db1="io: {weight: 5}")
    assert (site.weight("db1"), site.problems()) == (5, [("last-valid.json", False)])
    site.domains(db1="{")
    assert site.problems() == [("db1.yaml", True)]
