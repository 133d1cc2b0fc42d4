"""The release tests can be divided into shards, and a run can be resumed."""

import os
import subprocess
import sys

import pytest

from tests.lab import release_suite
from tests.lab.harness import debs, results
from tests.lab.harness.errors import LabError

TESTS = """
import pytest

@pytest.fixture
def bad_teardown():
    yield
    raise OSError

def test_good(): open("runs", "a").write("good ")
def test_mended(): open("mended")
def test_untidy(bad_teardown): pass
def test_skipped(): pytest.skip("not here")
"""


@pytest.mark.parametrize("count", [1, 2, 3, 20])
def test_every_part_is_in_exactly_one_shard(count):
    shards = release_suite.shards(count)
    assert len(shards) == count
    assert sorted(part for shard in shards for part in shard) == sorted(release_suite.PARTS)


@pytest.mark.parametrize("text", ["0/2", "3/2", "1", "one/two"])
def test_a_wrong_shard_is_refused(text):
    with pytest.raises(LabError, match="not a shard"):
        release_suite.parse_shard(text)


def test_only_a_clean_commit_finds_its_earlier_results():
    folder = release_suite.results_folder
    assert folder("abc123") == folder("abc123") != folder("abc124")
    for commit in ("abc123-dirty", "unknown"):
        assert folder(commit) != folder(commit)


def test_a_second_run_skips_only_what_has_passed(tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    file = tmp_path / "part.jsonl"

    def run():
        command = [sys.executable, "-m", "pytest", "-p", results.__name__, f"--results={file}"]
        environment = os.environ | {"PYTHONPATH": str(debs.PROJECT)}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
        )
        lines = [line for line in done.stderr.splitlines() if " test_it.py::" in line]
        return [line[:14].strip() for line in lines]

    assert run() == ["passed", "failed", "failed", "skipped"]
    (tmp_path / "mended").touch()
    file.write_text(file.read_text() + '\n{"test": "half a li')
    assert run() == ["passed earlier", "passed", "failed", "skipped"]
    assert (tmp_path / "runs").read_text() == "good "
    outcomes = [each.outcome for each in results.read(file).values()]
    assert outcomes == ["passed", "passed", "failed", "skipped"]


def test_a_missing_release_commit_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(debs, "BUILD", tmp_path)
    monkeypatch.setitem(debs.RELEASE_COMMITS, "0.4.0", "0000000")
    with pytest.raises(LabError, match="git cannot read its commit 0000000"):
        debs.released("0.4.0")
