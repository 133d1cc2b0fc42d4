"""Which files `import` writes, beside which others, and what it prints."""

import errno
import json
import os

import pytest

from tests.unit.hypervisors.libvirt.xml_bench import iotune
from tests.unit.importer.hand_made import define, files, imported, outcome
from vm_iopolicy.importer import file_names, procedure
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.policy.runtime import migrated_files, patterns

LIMITED = ("cache='none'", iotune(total_iops_sec=100))
WEIGHT = "<blkiotune><weight>500</weight></blkiotune>"


def test_it_says_what_it_wrote_and_left_out_and_a_second_run_writes_nothing(kvm):
    define(kvm, LIMITED, head=WEIGHT)
    path = kvm.etc / "domains.d/db.yaml"
    assert kvm.run("import") == (
        0,
        f"db: wrote {path}, with 2 settings\n  left out io.weight: 500 "
        "(it would put all users of sda under an I/O controller)\n",
        "",
    )
    path.write_text("# mine now")
    assert kvm.run("import") == (0, f"db: has a policy already, in {path}\n", "")
    assert files(kvm) == {"db.yaml": "# mine now"}


def test_a_dry_run_prints_the_files_and_writes_nothing(kvm):
    define(kvm, LIMITED)
    kvm.define("managed", "")
    before = sorted(kvm.etc.parent.rglob("*"))
    status, output, errors = kvm.run("import", "--dry-run")
    drafts = kvm.report("import", "--dry-run")["domains"]
    assert status == 0 and sorted(kvm.etc.parent.rglob("*")) == before
    assert [each["result"] for each in drafts] == ["would-write", "has-policy"]
    assert errors.startswith("managed: has a policy already")
    assert [each["result"] for each in imported(kvm)] == ["written", "has-policy"]
    assert output == f"# {kvm.etc}/domains.d/db.yaml\n{files(kvm)['db.yaml']}\n"


def test_a_domain_with_nothing_to_import_gets_a_file_to_edit(kvm):
    define(kvm, "", "")
    assert outcome(kvm) == ({}, {})
    assert "# Disks: vda, vdb\n" in files(kvm)["db.yaml"]


def test_only_the_named_domains_are_imported_and_a_wrong_name_writes_nothing(kvm):
    one, _ = define(kvm, name="one"), define(kvm, name="two")
    status, _, errors = kvm.run("import", "one", "three")
    assert (status, files(kvm)) == (1, {}) and "no domain 'three'" in errors
    imported(kvm, one.UUIDString())
    assert list(files(kvm)) == ["one.yaml"]


@pytest.mark.parametrize(
    ("file", "text"),
    [("db.yml", ""), ("db.json", "{}"), ("x.yaml", "match: [a, db]"), ("x.yaml", "match: {uuid}")],
)
def test_a_domain_that_a_file_names_is_skipped(kvm, file, text):
    domain = define(kvm, LIMITED)
    kvm.file(f"domains.d/{file}", text.replace("{uuid}", domain.UUIDString()))
    (report,) = kvm.report("import")["domains"]
    assert (report["result"], report["path"]) == ("has-policy", f"{kvm.etc}/domains.d/{file}")
    assert list(files(kvm)) == [file]


def test_a_policy_that_came_with_the_guest_is_not_shadowed(kvm):
    define(kvm, LIMITED)
    migrated_files.receive(kvm.paths, "db", {"domains.d/db.yaml": "io: {weight: 7}"})
    assert kvm.report("import")["domains"][0]["result"] == "has-policy" and not files(kvm)


def test_a_domain_under_an_override_is_not_imported(kvm):
    define(kvm, LIMITED)
    capped = [("disks", "vda", "limit", {"iops": 5})]
    records.save(kvm.paths, "db", [records.Override("disks.vda.limit.iops", "5", 2**40, capped)])
    status, _, errors = kvm.run("import")
    assert (status, files(kvm)) == (1, {}) and "an override hides" in errors


def test_beneath_a_glob_only_the_keys_that_it_does_not_set_are_taken(kvm):
    define(kvm, ("cache='writeback' io='threads'", LIMITED[1]), "cache='none' io='threads'")
    kvm.policy("all", 'match: "*"\ndisks: {"*": {cache: none}}')
    kvm.apply()
    document, left_out = outcome(kvm)
    assert document["disks"] == {
        "vda": {"aio": "threads", "limit": {"iops": 100}},
        "vdb": {"aio": "threads"},
    }
    assert left_out["disks.vda.cache"] == f"cache is set by {kvm.etc}/domains.d/all.yaml:2"
    assert kvm.report("import")["domains"][0]["result"] == "has-policy"


def test_a_glob_that_is_not_applied_yet_keeps_its_plan(kvm):
    define(kvm, LIMITED)
    kvm.policy("all", 'match: "d*"\nprofile: general')
    planned = kvm.report("plan")["domains"]
    (report,) = kvm.report("import")["domains"]
    assert [each["key"] for each in report["imported"]] == ["disks.vda.limit"]
    assert planned[0]["changes"] and kvm.report("plan")["domains"] == planned


@pytest.mark.parametrize("file", ["db.yaml", "db.yml"])
def test_a_file_of_its_name_that_is_for_others_is_left_alone(kvm, file):
    define(kvm, LIMITED), define(kvm, name="db-2")
    kvm.file(f"domains.d/{file}", "match: web")
    assert outcome(kvm)[0]["match"] == "db"
    assert files(kvm).keys() == {file, "db-3.yaml"} and files(kvm)[file] == "match: web"


def test_nothing_is_written_beside_a_broken_file(kvm):
    define(kvm, LIMITED)
    kvm.policy("tenant", "match: db\nio: {wieght: 5}")
    status, _, errors = kvm.run("import")
    assert status == 1 and "tenant.yaml:2" in errors and list(files(kvm)) == ["tenant.yaml"]


@pytest.mark.parametrize("required", ["io", "disks"])
def test_no_file_is_written_under_which_a_rule_would_refuse_the_start(kvm, required):
    define(kvm, LIMITED)
    kvm.file("rules.d/ours.json", json.dumps({"required": [required]}))
    status, _, errors = kvm.run("import")
    if required == "io":
        assert (status, files(kvm)) == (1, {}) and "breaks the rule" in errors
    else:
        assert (status, list(files(kvm))) == (0, ["db.yaml"])


ODD = ["no", "010", "null", "-rf", "db*", "db[1]", "a?b", "two words", "数据库", "x: #y", "a.yaml"]
UNFIT = [".hidden", "..", ".db*", ".[a]?", '.say "no"\\', ".null", "a\tb", "a\u2028b", "é" * 120]


def test_every_odd_name_gets_a_visible_file_that_matches_it_alone(kvm):
    names = [*ODD, *UNFIT, "db1", ".db1", "hidden"]
    for number, name in enumerate(names, 1):
        define(kvm, ("", iotune(total_iops_sec=number)), name=name)
    paths = {each["name"]: each["path"] for each in imported(kvm)}
    assert {os.path.dirname(path) for path in paths.values()} == {f"{kvm.etc}/domains.d"}
    for number, name in enumerate(names, 1):
        explained = json.loads(kvm.run("explain", "--json", "--", name)[1])
        assert explained["policy"]["disks"]["vda"]["limit"] == {"iops": number}
        assert explained["files"] == [paths[name]]
    assert all(os.path.basename(paths[name]) == f"{name}.yaml" for name in ODD)
    assert {each["result"] for each in kvm.report("import")["domains"]} == {"has-policy"}


@pytest.mark.parametrize("name", ["../../host", "a/b*", "/", "x/[!a]]"])
def test_a_slash_in_a_name_leads_nowhere(site, name):
    site.host.write("etc/xen/odd.cfg", f"name = '{name}'")
    (report,) = imported(site)
    assert os.path.dirname(report["path"]) == f"{site.etc}/domains.d"
    assert site.report("plan")["domains"][0]["name"] == name
    assert not patterns.matches(file_names.exactly(name), name.replace("*", "c") + "c")


def test_a_name_that_is_another_domains_uuid_is_refused(kvm):
    twin = define(kvm, LIMITED, name=define(kvm).UUIDString())
    status, _, errors = kvm.run("import", twin.name())
    assert (status, files(kvm)) == (1, {}) and "would match db as well" in errors


def test_a_busy_domain_fails_and_the_others_are_imported(kvm):
    define(kvm, LIMITED, name="busy").create()
    define(kvm, LIMITED)
    status, _, errors = kvm.run("import")
    assert (status, list(files(kvm))) == (1, ["db.yaml"])
    assert errors.startswith("busy: not imported: the domain is starting or stopping")


def test_a_file_that_appears_meanwhile_is_not_replaced(kvm, monkeypatch):
    define(kvm, LIMITED)
    save = procedure.save
    monkeypatch.setattr(procedure, "save", lambda draft: (kvm.policy("db", "# a"), save(draft)))
    assert kvm.run("import")[0] == 1 and files(kvm) == {"db.yaml": "# a"}


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EACCES])
def test_a_failed_write_leaves_nothing(kvm, monkeypatch, number):
    def fail(_):
        raise OSError(number, os.strerror(number))

    define(kvm, LIMITED)
    monkeypatch.setattr(os, "fsync", fail)
    status, _, errors = kvm.run("import")
    assert (status, files(kvm)) == (1, {}) and f"db.yaml: {os.strerror(number)}" in errors
