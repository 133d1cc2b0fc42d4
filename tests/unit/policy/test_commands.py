import io
import json
import sys

import pytest

from vm_iopolicy.cli.commands import check

UUID = "6f1c2a3e-0b4d-4e5f-8a9b-0c1d2e3f4a5b"


def test_check_reports_every_file_and_ignores_last_valid_versions(site):
    site.domains(a="", b="")
    site.load()
    site.domains(a="strict: maybe\nfoo: 1", b="{")
    status, out, _ = site.run("check", "--json")
    report = json.loads(out)
    assert (status, report["valid"]) == (1, False)
    assert [(each["path"], each["line"]) for each in report["errors"]] == [
        ("domains.d/a.yaml", 1),
        ("domains.d/a.yaml", 2),
        ("domains.d/b.yaml", 2),
    ]


def test_check_warns_and_passes(site, monkeypatch):
    monkeypatch.setattr(check.cpus, "online", lambda: [0, 1, 2, 3])
    site.domains(
        db1="iothreads: {cpus: 3-5}\ndisks:",
        head="match: db-*\nio: {weight: 1}",
        tail='match: "*-eu"\nio: {weight: 2}',
    )
    site.write("domains.d/db2.ymal", "")
    site.write("host.yml", "")
    status, out, err = site.run("check")
    assert (status, out) == (0, "3 files are valid\n")
    assert "db1.yaml:1:13: iothreads.cpus names CPUs that are not online here: 4-5" in err
    assert "db1.yaml:2:1: disks has no value" in err
    assert "for a domain that matches 'db-*' and '*-eu'" in err
    assert "warning: domains.d/db2.ymal: is ignored" in err
    assert "warning: host.yml: is ignored" in err
    assert not site.state.exists()


def test_check_of_a_missing_directory_fails(site):
    site.config.rmdir()
    status, _, err = site.run("check")
    assert (status, "is not a directory" in err) == (1, True)


def test_a_candidate_is_checked_in_its_place_among_the_others(site, tmp_path):
    site.domains(db1="io: {weight: 5}", broken="{")
    candidate = tmp_path / "source"
    candidate.write_text("match: db1\nio: {weight: 6}")
    status, out, err = site.run("check", str(candidate), "--as", "/etc/x/domains.d/db1.yaml")
    assert (status, out) == (0, f"{candidate} is valid as domains.d/db1.yaml\n")
    assert err.startswith("warning: domains.d/broken.yaml")
    status, _, err = site.run("check", str(candidate), "--as", "domains.d/a.yaml")
    assert (status, "match equally well" in err) == (1, True)
    status, _, err = site.run("check", str(candidate), "--as", "host.yaml")
    assert (status, f"{candidate}:1:1: unknown key 'match'" in err) == (1, True)
    status, _, err = site.run("check", str(candidate))
    assert (status, "give --as" in err) == (1, True)


def test_an_old_conflict_is_an_error_only_for_a_candidate_that_takes_part(site, tmp_path):
    site.domains(a="match: db1\nio: {weight: 5}", b="match: db1\nio: {weight: 6}")
    candidate = tmp_path / "source"
    candidate.write_text("match: db1\nio: {weight: 5}")
    assert site.run("check", str(candidate), "--as", "domains.d/a.yaml")[0] == 1
    candidate.write_text("io: {weight: 5}")
    status, _, err = site.run("check", str(candidate), "--as", "domains.d/web.yaml")
    assert (status, err.startswith("warning: domains.d/b.yaml")) == (0, True)


def test_a_candidate_on_standard_input(site, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"io: {class: idle}")))
    status, _, err = site.run("check", "-", "--as", "groups.d/acme.yaml")
    assert (status, err.startswith("groups.d/acme.yaml:1:6")) == (1, True)


def test_as_without_a_file_is_a_usage_error(site):
    with pytest.raises(SystemExit, match="2"):
        site.run("check", "--as", "host.yaml")


def test_explain_gives_each_value_and_its_place(site):
    site.write("groups.d/acme.yaml", "io: {weight: 200}")
    site.domains(
        db1="group: acme\ndisks: {vda: {limit: {bandwidth: 2MB/s}}}",
        other=f"match: {UUID}\nhugepages: off",
    )
    assert site.run("explain", "db1", "--uuid", UUID) == (
        0,
        "group            acme                domains.d/db1.yaml:1\n"
        "group.weight     200                 groups.d/acme.yaml:1\n"
        "hugepages        off                 domains.d/other.yaml:2\n"
        "disks.vda.limit  {bandwidth: 2MB/s}  domains.d/db1.yaml:2\n",
        "",
    )
    assert json.loads(site.run("explain", UUID, "--json")[1])["policy"] == {"hugepages": 0}
    assert not site.state.exists()


def test_explain_keeps_control_characters_from_the_terminal(site):
    assert site.run("explain", "a\x1b") == (0, "no file matches a\\x1b, so it is left alone\n", "")


def test_explain_fails_only_for_the_domains_own_broken_files(site):
    site.domains(db1="io: {weight: 5}", web="")
    site.load()
    site.domains(db1="{", new="{")
    status, out, err = site.run("explain", "db1")
    assert (status, out.split()[:2], "is in use" in err) == (1, ["io.weight", "5"], True)
    assert site.run("explain", "web")[0] == 0
    status, out, _ = site.run("explain", "new", "--json")
    assert (status, "syntax error" in json.loads(out)["refused"]) == (1, True)
