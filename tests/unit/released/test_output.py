"""The JSON fields, exit statuses and metrics of every release are still there."""

import re

import pytest

from tests.unit.doctor.hosts import KvmDoctorHost, disk
from tests.unit.released.golden import assert_json_kept, assert_kept

# The commands of a case run one after the other, each with --json.
COMMANDS = {
    "apply": ["revert db", "apply"],
    "check": ["check"],
    "explain": ["explain db"],
    "metrics": ["metrics"],
    "override": ["override db io.weight=50 --for 2h", "override --list", "override db --end"],
    "pause": ["pause --for 1h --reason test", "status", "resume", "resume"],
    "plan": ["plan"],
    "removal": ["revert --for-removal"],
    "status": ["status", "status --check"],
    "top": ["top --once"],
}


def run_all(host, lines):
    return [host.run(*line.split(), "--json") for line in lines]


@pytest.mark.parametrize("case", COMMANDS)
def test_json_under_libvirt(busy_kvm, case):
    if case == "plan":
        busy_kvm.policy("db", "io: {weight: 900}\nhugepages: 2M")
        busy_kvm.policy("typo", "match: nobody")
    assert_json_kept(f"libvirt-{case}", *run_all(busy_kvm, COMMANDS[case]))


@pytest.mark.parametrize("case", ["apply", "plan", "removal", "status"])
def test_json_under_xen(busy_xen, case):
    if case == "plan":
        busy_xen.site.policy("io: {weight: 900}")
    assert_json_kept(f"xen-{case}", *run_all(busy_xen.site, COMMANDS[case]))


def test_json_of_import(watched):
    kvm = watched.site
    watched.boot("db", "io: {weight: 300}")
    kvm.define("tuned", "")
    (kvm.etc / "domains.d/tuned.yaml").unlink()
    watched.limit("tuned", "<total_iops_sec>70</total_iops_sec>")
    assert_json_kept("import", *run_all(kvm, ["import --dry-run", "import"]))


def test_json_of_doctor(tmp_path, monkeypatch, capsys):
    kvm = KvmDoctorHost(tmp_path, monkeypatch, capsys)
    kvm.guest("old", disk(kvm.image("old.img"), "hda", "ide", "cache='unsafe'"))
    kvm.units.clear()
    assert_json_kept("doctor", kvm.run("doctor", "--json"))
    kvm.libvirt.close()


def test_the_types_and_labels_of_metrics(busy_kvm):
    lines = busy_kvm.run("metrics")[1].splitlines()
    series = [line.rpartition(" ")[0] for line in lines if not line.startswith("#")]
    types = [line for line in lines if line.startswith("# TYPE")]
    assert_kept("metrics", [*types, *(re.sub(r'="[^"]*"', "", each) for each in series)])
