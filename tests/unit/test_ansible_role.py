"""The example role on scratch folders. `check` is real; `apply` and `plan` answer from a file."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
PROGRAM = """#!{python}
import sys
from pathlib import Path

root, verb = Path(__file__).parents[1], sys.argv[3]
with open(root / "calls", "a") as calls:
    print(verb, *sys.argv[5:], file=calls)
if verb != "check":
    sys.exit(print((root / "report").read_text()))
sys.path.insert(0, {lib!r})
from vm_iopolicy.__main__ import main

sys.exit(main())
"""
CALM = {"name": "db1", "changes": [], "warnings": []}


class Fleet:
    def __init__(self, root):
        self.root = root
        self.config = root / "etc"
        shutil.copytree(CHECKOUT / "examples/ansible", root, dirs_exist_ok=True)
        shutil.copytree(CHECKOUT / "etc", self.config, ignore=shutil.ignore_patterns("host.yaml"))
        (root / "tmp").mkdir()
        self.write("bin/vm-iopolicy", PROGRAM.format(python=sys.executable, lib=f"{CHECKOUT}/lib"))
        (root / "bin/vm-iopolicy").chmod(0o755)
        self.report()

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes(text if isinstance(text, bytes) else text.encode())

    def report(self, **domain):
        host = {"changes": [], "warnings": []}
        self.write("report", json.dumps({"domains": [CALM | domain], "host": host}))

    def files(self):
        found = [path for path in self.config.rglob("*") if path.is_file()]
        return {
            str(p.relative_to(self.config)): p.read_bytes() for p in found if p.name != "README"
        }

    def play(self, *flags, **variables):
        """How many tasks changed something, and how many failed."""
        self.write("calls", "")
        variables |= {
            "ansible_become": False,
            "ansible_python_interpreter": sys.executable,
            "vm_iopolicy_config_dir": str(self.config),
        }
        command = ["ansible-playbook", "-i", "inventory.ini", "-c", "local", "--limit", "host1"]
        environment = {
            "PATH": f"{self.root}/bin:{os.environ['PATH']}",
            "HOME": str(self.root),
            "TMPDIR": f"{self.root}/tmp",
            "ANSIBLE_REMOTE_TMP": f"{self.root}/.ansible/tmp",
            "ANSIBLE_PIPELINING": "true",
            "LC_ALL": "C.UTF-8",
        }
        done = subprocess.run(
            [*command, "-e", json.dumps(variables), *flags, "site.yml"],
            cwd=self.root,
            env=environment,
            input="",
            capture_output=True,
            text=True,
            check=False,
        )
        self.said = done.stdout + done.stderr
        print(self.said)
        self.calls = (self.root / "calls").read_text().splitlines()
        assert "WARNING" not in self.said
        assert not list((self.root / "tmp").glob("vm-iopolicy.*"))
        return tuple(map(int, re.search(r"changed=(\d+).*failed=(\d+)", self.said).groups()))


@pytest.fixture
def fleet(tmp_path):
    if not shutil.which("ansible-playbook"):
        pytest.skip("needs ansible-core")
    return Fleet(tmp_path)


def test_new_files_may_refer_to_each_other_and_a_second_run_changes_nothing(fleet):
    fleet.write("policy/all/profiles.d/a.yaml", "profile: b")
    fleet.write("policy/all/profiles.d/b.yaml", "group: acme # {{ not a template }}")
    fleet.write("policy/all/domains.d/50% o'k.yaml", "profile: missing")
    fleet.write("policy/hosts/host1/domains.d/50% o'k.yaml", "profile: a\r\n")
    fleet.write("policy/all/domains.d/db1.yaml~", "left by an editor")
    assert fleet.play() == (2, 0)
    order = ["host.yaml", "groups.d/acme.yaml", "profiles.d/a.yaml", "profiles.d/b.yaml"]
    order += ["domains.d/50% o'k.yaml", "domains.d/db1.yaml"]
    assert fleet.calls == ["check", *(f"check --as {name}" for name in order), "apply"]
    installed = fleet.files()
    assert set(installed) == {*order, ".ansible-managed"}
    assert installed["domains.d/50% o'k.yaml"] == b"profile: a\r\n"

    fleet.report(warnings=["io.weight is unenforceable: no controller"])
    assert fleet.play() == (0, 0)
    assert (fleet.calls, fleet.files()) == (["apply"], installed)
    assert "io.weight is unenforceable: no controller" in fleet.said

    fleet.report(changes=[{"what": "a repair"}])
    assert fleet.play() == (1, 0)


def test_check_mode_validates_and_plans_and_changes_nothing(fleet):
    fleet.write("report", json.dumps({"domains": [CALM | {"changes": [{}]}], "warnings": ["odd"]}))
    assert fleet.play("--check", "--diff") == (3, 0)
    assert (fleet.calls, fleet.files()) == (["check", "plan"], {})
    assert "+group: acme" in fleet.said and '"odd"' in fleet.said


def test_one_bad_file_keeps_all_from_being_installed(fleet):
    fleet.write("etc/domains.d/db1.yaml", "io: {weight: 300}")
    fleet.write("policy/all/domains.d/db1.yaml", "io: {wieght: 400}")
    assert fleet.play() == (0, 1)
    assert "\"domains.d/db1.yaml:1:6: unknown key 'wieght'" in fleet.said
    assert (fleet.calls, fleet.files()) == (["check"], {"domains.d/db1.yaml": b"io: {weight: 300}"})


def test_pruning_is_asked_for_and_spares_what_others_wrote_or_still_need(fleet):
    shutil.rmtree(fleet.root / "policy/hosts")
    fleet.play()
    fleet.write("etc/domains.d/own.yaml", "group: acme")
    before = fleet.files()
    (fleet.root / "policy/all/domains.d/db1.yaml").unlink()
    (fleet.root / "policy/all/groups.d/acme.yaml").unlink()
    assert fleet.play() == (0, 0)
    assert fleet.play(vm_iopolicy_prune=True) == (0, 1)
    assert "there is no group 'acme'" in fleet.said
    assert fleet.play(vm_iopolicy_prune=True, vm_iopolicy_sources=["polcy"]) == (0, 1)
    assert fleet.files() == before

    fleet.write("etc/domains.d/own.yaml", "")
    assert fleet.play(vm_iopolicy_prune=True) == (2, 0)
    assert set(fleet.files()) == {"domains.d/own.yaml", ".ansible-managed"}
