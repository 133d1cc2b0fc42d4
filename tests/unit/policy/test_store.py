import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from vm_iopolicy.policy import store
from vm_iopolicy.policy.compile import refresh, worker
from vm_iopolicy.policy.runtime import cache, change_detection, config_files
from vm_iopolicy.policy.runtime.domain_id import DomainId
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Refused

HOOK = """
import sys, os, marshal, time, __future__
sys.path.insert(0, sys.argv[1])
before = set(sys.modules)
from vm_iopolicy.util.paths import Paths
from vm_iopolicy.policy import store
from vm_iopolicy.policy.runtime.domain_id import DomainId
policies = store.load(Paths(*sys.argv[2:]))
assert not policies.concerns(DomainId("web"))
assert policies.resolve(DomainId("db1")).disk("vda", False)["cache"] == "none"
print(*{name.partition(".")[0] for name in set(sys.modules) - before})
"""


@pytest.fixture
def calls(site, monkeypatch):
    made, call = [], worker.call
    monkeypatch.setattr(worker, "call", lambda job, *rest: made.append(job) or call(job, *rest))
    return made


def test_a_hook_imports_no_library_and_then_nothing_at_all(real_site, checkout):
    real_site.domains(db="match: db*\nprofile: database")
    real_site.write("rules.d/io.json", '{"required": ["io"]}')
    command = [
        sys.executable,
        "-IB",
        "-c",
        HOOK,
        checkout / "lib",
        real_site.config,
        real_site.state,
    ]
    cold, warm = (set(subprocess.check_output(command, text=True).split()) for _ in range(2))
    assert not cold & {"pydantic", "yaml", "jsonschema"}
    assert warm - {"zlib"} == {"vm_iopolicy"}, "only zlib, which Debian builds into Python"


def test_one_change_is_compiled_once_however_many_ask(site, calls):
    site.domains(db1="io: {weight: 5}")
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(site.weight, ["db1"] * 6)) == [5] * 6
    assert calls == ["compile"]


def test_the_fingerprint_covers_every_folder_of_the_policys_code():
    folders = {path.parent for path in Path(config_files.CODE).rglob("*.py")}
    assert folders == {Path(config_files.CODE, name) for name in change_detection.CODE_FOLDERS}


@pytest.mark.parametrize("folder", change_detection.CODE_FOLDERS)
def test_an_upgrade_of_one_source_file_recompiles(site, calls, folder, tmp_path, monkeypatch):
    code = shutil.copytree(config_files.CODE, tmp_path / "code")
    monkeypatch.setattr(change_detection, "CODE", str(code))
    site.load()
    site.load()
    assert calls == ["compile"]
    # This is how dpkg replaces a file. It is repeated until the kernel's clock has ticked.
    changed = (code / folder).stat().st_ctime_ns
    while (code / folder).stat().st_ctime_ns == changed:
        draft = shutil.copy2(code / folder / "__init__.py", code / folder / "__init__.py.dpkg-new")
        draft.replace(code / folder / "__init__.py")
    site.load()
    assert calls == ["compile"] * 2


def test_leftovers_are_not_a_change(site):
    site.domains(db1="")
    before = store.fingerprint(site.paths)
    for name in ("db1.yaml~", ".db1.yaml.swp", ".#db1.yaml", "#db1.yaml#", "db1.yaml.dpkg-old"):
        site.write(f"domains.d/{name}", "{")
    assert store.fingerprint(site.paths) == before
    assert site.run("check") == (0, "1 file is valid\n", "")


def test_an_edit_behind_a_link_is_watched_and_seen(site, tmp_path):
    target = tmp_path / "git" / "db1.yaml"
    target.parent.mkdir()
    target.write_text("io: {weight: 5}")
    (site.config / "domains.d").mkdir()
    (site.config / "domains.d/db1.yaml").symlink_to(target)
    assert site.weight("db1") == 5
    target.write_text("io: {weight: 66}")
    assert site.weight("db1") == 66
    folders = [site.config, site.config / "domains.d", target.parent.resolve()]
    assert store.watched_folders(site.paths) == list(map(str, folders))


def test_the_generation_follows_values_and_not_comments(site):
    site.domains(db1="io: {weight: 5}")
    first = site.load().generation
    site.domains(db1="# five\nio:\n  weight: 5")
    assert site.load().generation == first
    site.domains(db1="io: {weight: 6}")
    assert site.load().generation != first


def test_preview_writes_nothing(real_site):
    real_site.domains(db1="io: {weight: 5}")
    assert store.preview(real_site.paths).resolve(DomainId("db1")).settings == {"io": {"weight": 5}}
    assert not real_site.state.exists()


@pytest.mark.parametrize("length", [0, 2, 100, -1])
def test_a_truncated_cache_is_rebuilt(site, length):
    site.domains(db1="io: {weight: 5}")
    site.load()
    compiled = Path(cache.path(site.paths))
    compiled.write_bytes(compiled.read_bytes()[:length])
    assert (site.weight("db1"), site.problems()) == (5, [])


def test_a_crash_of_the_compiler_keeps_the_previous_policy(real_site, monkeypatch):
    real_site.domains(db1="io: {weight: 5}")
    real_site.load()
    real_site.domains(db1="io: {weight: 6}", new="")
    with monkeypatch.context() as patch:
        patch.setattr(worker, "_PROGRAM", "import no_such_library")
        policies = real_site.load()
    assert policies.resolve(DomainId("db1")).settings == {"io": {"weight": 5}}
    assert policies.problems[0].last_valid_in_use
    assert not policies.concerns(DomainId("web"))
    with pytest.raises(Refused, match="no_such_library"):
        policies.resolve(DomainId("new"))
    assert (real_site.weight("db1"), real_site.problems()) == (6, [])


def test_a_hang_of_the_compiler_is_waited_for_once(real_site, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(worker, "_PROGRAM", "import signal; signal.pause()")
        patch.setattr(worker, "DEADLINE", 0.05)
        real_site.load()
    assert "took over 0.05 s" in str(real_site.load().problems[0])
    assert store.accept(real_site.paths).problems == []


def test_a_lock_held_too_long_gives_the_previous_policy(site, monkeypatch):
    site.domains(db1="io: {weight: 5}")
    site.load()
    site.domains(db1="io: {weight: 6}")
    monkeypatch.setattr(refresh, "LOCK_DEADLINE", 0)
    with files.Lock(cache.state_path(site.paths, "lock")):
        assert site.weight("db1") == 5
        assert "another process has held" in str(site.load().problems[0])


def test_state_that_cannot_be_written_does_not_stop_a_load(site):
    site.domains(db1="io: {weight: 5}")
    site.state.write_text("not a directory")
    assert site.weight("db1") == 5
    assert "cannot be saved" in str(site.load().problems[0])
    with pytest.raises(NotADirectoryError):
        store.accept(site.paths)


def test_a_file_name_that_is_not_utf8_survives_the_state(site):
    name = os.fsdecode(b"caf\xe9")
    site.write(f"domains.d/{name}.yaml", "io: {weight: 5}")
    site.load()
    site.write(f"domains.d/{name}.yaml", "{")
    assert site.weight(name) == 5
