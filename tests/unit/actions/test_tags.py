"""Tags, lost policies, and the overrides of profiles and groups, under both hypervisors."""

import time

import pytest

from tests.unit.actions.conftest import Libvirt
from vm_iopolicy.actions import group_override
from vm_iopolicy.hypervisors.inventory import Inventory
from vm_iopolicy.policy import store
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.state import pause


@pytest.fixture
def tiered(host):
    for name, weight in (("gold", 400), ("tin", 50)):
        host.file(f"domains.d/{name}.yaml", f"match: {{tag: {name}}}\nio: {{weight: {weight}}}")
    assert host.run("tag", "add", "db", "gold")[0] == 0
    assert host.start() is None
    return host


def tags(host):
    return {each["name"]: each["tags"] for each in host.report("tag", "list")["domains"]}


def lost(host):
    host.serve()
    return [each["domain"] for each in host.report("status")["lost_policies"]]


def rename(host, name):
    if isinstance(host, Libvirt):
        host.fake.libvirt.lookupByName("db").rename(name)
    else:
        host._config.write_text(
            host.definition().replace("'db'", f"'{name}'").replace('"db"', f'"{name}"')
        )


def test_a_tag_applies_at_the_start_and_a_new_one_at_once(tiered):
    assert tiered.weight() == 400
    assert tiered.run("tag", "set", "db", "tin")[0] == 0
    assert (tiered.weight(), tags(tiered), lost(tiered)) == (50, {"db": ["tin"]}, [])
    assert tiered.run("tag", "remove", "db", "tin")[0] == 0
    assert (tiered.weight(), lost(tiered), "tags" in tiered.definition()) == (100, [], False)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("add", "db", "tin"), "match equally well"),
        (("add", "db", "</tag>"), "expected a tag"),
        (("add", "db", "a\nname = 'b'"), "expected a tag"),
        (("add", "db", ""), "expected a tag"),
        (("remove", "db", "tin"), "it has no tag 'tin'"),
        (("add", "nobody", "tin"), "has no domain"),
    ],
)
def test_a_refused_change_of_tags_changes_nothing(tiered, words, cause):
    before = tiered.snapshot()
    status, _, errors = tiered.run("tag", *words)
    assert (status, cause in errors, tiered.snapshot()) == (1, True, before), errors


def test_a_tag_that_no_file_matches_is_stored_with_a_warning(tiered):
    assert "did you mean 'gold'?" in tiered.run("tag", "add", "db", "golt")[2]
    assert tags(tiered) == {"db": ["gold", "golt"]}


def test_a_tier_follows_a_rename(tiered):
    tiered.stop()
    rename(tiered, "shop")
    assert (tags(tiered), lost(tiered)) == ({"shop": ["gold"]}, [])
    assert [each["name"] for each in tiered.report("status")["domains"]] == ["shop"]


def test_a_renamed_guest_that_loses_its_file_is_a_warning_until_it_is_accepted(host):
    host.policy("disks: {'*': {discard: ignore}}")
    assert lost(host) == []
    rename(host, "shop")
    assert lost(host) == lost(host) == ["shop"]
    status, out, _ = host.run("status", "--check")
    assert status and "policy lost: shop" in out and "matches no domain" in out
    host.apply()
    assert lost(host) == ["shop"]
    host.apply("shop")
    assert lost(host) == []


def test_deleting_a_guests_file_is_no_loss(host):
    host.policy("disks: {'*': {discard: ignore}}")
    host.serve()
    host.delete_policy()
    assert lost(host) == []


def test_a_clone_without_a_file_is_a_warning(kvm):
    host = Libvirt(kvm)
    host.policy("disks: {'*': {discard: ignore}}")
    host.serve()
    uuid = kvm.libvirt.lookupByName("db").UUIDString()
    kvm.libvirt.defineXML(
        host.definition().replace(uuid, "1" + uuid[1:-2] + "00").replace(">db<", ">copy<")
    )
    assert lost(host) == ["copy"]
    host.file("domains.d/copy.yaml", "")
    assert lost(host) == []


def test_what_matches_nothing_is_a_warning_unless_the_host_says_otherwise(host):
    host.policy("disks: {vdz: {discard: ignore}}")
    host.file("domains.d/some.yaml", "match: [db, elsewhere]")
    host.file("domains.d/none.yaml", "match: [a, b]")
    summary = host.report("status", "--check")["check"]["summary"]
    assert "none.yaml" in summary and "some.yaml" not in summary and "no such device: db" in summary
    host.file("host.yaml", "unmatched: ignore")
    summary = host.report("status", "--check")["check"]["summary"]
    assert "none.yaml" not in summary and "no such device" not in summary


def test_a_refused_start_is_forgotten_with_the_domain_and_its_file(kvm):
    kvm.define("db", "io: {weight: 0}")
    assert kvm.start("db")
    kvm.libvirt.lookupByName("db").undefine()
    assert len(kvm.report("status")["refused"]) == 1
    (kvm.etc / "domains.d/db.yaml").unlink()
    assert kvm.report("status")["refused"] == []


def test_a_profile_overrides_the_files_but_not_a_single_key(tiered, later):
    tiered.file("profiles.d/boost.yaml", "{io: {weight: 900}, disks: {vdz: {weight: 5}}}")
    assert tiered.run("override", "db", "io.weight=70", "--for=1m")[0] == 0
    status, out, errors = tiered.run(
        "override", "db", "profile=boost", "--for=1h", "--reason=a\ntrial"
    )
    assert (status, tiered.weight(), "(a trial)" in out) == (0, 70, True), errors
    for seconds, weight in ((100, 900), (3600, 400)):
        later(seconds)
        tiered.serve()
        assert tiered.weight() == weight
    assert "did you mean 'boost'?" in tiered.run("override", "db", "profile=boots", "--for=1h")[2]


@pytest.mark.parametrize("step", [-7200, 7200])
def test_setting_the_clock_changes_neither_an_override_nor_a_pause(
    tiered, later, monkeypatch, step
):
    tiered.run("override", "db", "io.weight=70", "--for=1m")
    tiered.run("pause", "--for=1m")
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + step)
    assert pause.current(tiered.paths) and records.in_force(records.read(tiered.paths, "db"))
    later(62)
    assert records.needs_removal(tiered.paths, "db") and not pause.current(tiered.paths)


@pytest.fixture
def member(host):
    host.file("groups.d/acme.yaml", "io: {weight: 200, limit: {iops: 900, bandwidth: 9MB/s}}")
    host.policy("group: acme")
    host.apply()
    assert (host.fake.start("db", "acme") if isinstance(host, Libvirt) else host.start()) is None
    return host


def group_settings(host):
    (domain,) = host.report("status")["domains"]
    assert {each["state"] for each in domain["settings"]} == {"enforced"}
    found = {each["key"]: each["wanted"] for each in domain["settings"]}
    return host.kernel.weight(host.cgroup().rpartition("/")[0]), found["group.limit"]


def test_a_groups_override_applies_to_its_members_and_ends_during_a_pause(member, later):
    words = "--group=acme", "io.weight=30", "io.limit.iops=100", "--for=1h", "--reason=unpaid"
    status, _, errors = member.run("override", *words)
    assert (status, group_settings(member)) == (0, (30, "bandwidth=9MB/s iops=100")), errors
    assert "group acme: override io.weight=30 io.limit.iops=100" in member.run("status")[1]
    assert member.run("override", "--group=acme", "--end", "io.weight")[0] == 0
    assert group_settings(member)[0] == 200
    member.run("pause")
    later(3602)
    (group,) = group_override.with_ended(member.paths)
    domains, policies = Inventory.connect().domains({}), store.load(member.paths)
    group_override.GroupOverrides(group, domains, policies, member.paths).remove_ended()
    assert group_settings(member) == (200, "bandwidth=9MB/s iops=900")
    assert group_override.with_ended(member.paths) == []


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("--group=../acme", "io.weight=1"), "groups.d has no group"),
        (("--group=acme", "io.class=idle"), "unknown key"),
        (("--group=acme", "profile=general"), "unknown key"),
    ],
)
def test_a_bad_override_of_a_group_is_refused(member, words, cause):
    status, _, errors = member.run("override", *words, "--for=1h")
    assert (status, cause in errors, member.report("status")["group_overrides"]) == (1, True, [])
