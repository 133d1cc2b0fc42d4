import ast
import re
from pathlib import Path

from tests.unit.doctor.hosts import disk
from vm_iopolicy.doctor import checks

ROOT = Path(__file__).resolve().parents[3]


def test_forty_guests_share_their_findings(kvm):
    names = [f"web{n:02}" for n in range(40)]
    for name in names:
        kvm.guest(name, disk(kvm.image(name), driver="", form="qcow2"))
    status, output, _ = kvm.run("doctor")
    lines = output.splitlines()
    assert status == 0
    assert output.count("remedy:") == 4
    assert all(output.count(name) == 3 for name in names)
    assert len(lines) < 40
    assert max(map(len, lines)) <= 100
    assert lines[-1].startswith("40 guests: 3 pieces of advice, 1 note;")


def test_a_narrow_terminal_never_breaks_a_command(kvm, monkeypatch):
    kvm.guest("db", disk(kvm.image("db")))
    monkeypatch.setenv("COLUMNS", "40")
    output = kvm.run("doctor")[1]
    assert "`vm-iopolicy volume adopt DOMAIN --vg VG`" in output
    assert all(len(line) <= 40 or "`" in line for line in output.splitlines())


def test_errors_come_first(kvm):
    kvm.guest("db", disk(kvm.image("db"), driver="cache='unsafe' iothread='1'"))
    kvm.units.clear()
    heads = re.findall(r"^(\w+): ([\w-]+): ", kvm.run("doctor")[1], re.MULTILINE)
    assert heads == [("error", "service"), ("warning", "cache-unsafe"), ("advice", "image-file")]


def test_guests_are_chosen_by_name_or_uuid(kvm):
    uuids = [kvm.guest(name, disk(kvm.image(name))).UUIDString() for name in "abc"]
    kvm.units.clear()
    seen = kvm.doctor("a", uuids[2].upper(), "a")
    assert seen.report["domains"] == ["a", "c"]
    assert seen.cases["image-file"] == ["a: vda", "c: vda"]
    assert "service" in seen.cases
    status, output, errors = kvm.run("doctor", "d")
    assert (status, output) == (1, "")
    assert errors.startswith("libvirt has no domain 'd'")


def test_names_stay_text(kvm):
    kvm.guest("a\x9b31m", disk(kvm.image("a")))
    assert "a\\x9b31m: vda" in kvm.run("doctor")[1]


def test_the_manual_has_every_check_and_its_severity():
    page = (ROOT / "docs/doctor.md").read_text()
    rows = re.findall(r"^\| `([\w-]+)` \| (error|warning|advice|note) \|", page, re.MULTILINE)
    assert sorted(rows) == sorted((check.id, check.severity) for check in checks.CHECKS)


def test_checks_cannot_reach_the_host():
    allowed = ("vm_iopolicy.doctor.facts", "vm_iopolicy.doctor.checks")
    pure = ("vm_iopolicy.util.units", "vm_iopolicy.util.wording")
    for path in Path(checks.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("vm_iopolicy"):
                assert node.module.startswith(allowed) or node.module in pure
