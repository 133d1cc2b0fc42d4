import os
import threading
import time

import libvirt
import pytest

from tests.unit.doctor.hosts import HOOK, disk
from vm_iopolicy.doctor import failed_reads
from vm_iopolicy.doctor.gather import storage
from vm_iopolicy.host import commands
from vm_iopolicy.hypervisors.libvirt import connection
from vm_iopolicy.state import pause


def test_a_healthy_host_has_no_finding(kvm):
    nic = "<interface type='bridge'><source bridge='br0'/></interface>"
    cdrom = "<disk type='file' device='cdrom'><target dev='hdc' bus='ide'/></disk>"
    kvm.guest("db", disk(kvm.volume_on("db")) + nic + cdrom).create()
    kvm.confine("libvirtd (enforce)")
    seen = kvm.doctor()
    assert (seen.status, seen.cases, seen.unchecked) == (0, {}, {})
    assert seen.results["apparmor"] == seen.results["thin-chunk"] == "passed"


def test_nothing_is_written_though_the_files_were_never_compiled(kvm):
    kvm.guest("db").create()
    kvm.policy("db", "io: {class: idle}")
    kvm.host.write("etc/udev/rules.d/60-x.rules", 'ATTR{queue/scheduler}="bfq"')
    before = kvm.files()
    assert "udev-rule" in kvm.doctor().cases
    assert kvm.files() == before


@pytest.mark.parametrize("name", [HOOK, "usr/sbin/vm-iopolicy"])
def test_a_missing_hook_or_program(kvm, name):
    (kvm.host.root / name).unlink()
    seen = kvm.doctor()
    assert (seen.status, seen.cases) == (3, {"hook-installed": [f"/{name} is missing"]})
    assert "--force-confmiss" in seen.finding("hook-installed")["remedy"]


def test_a_hook_that_is_not_executable(kvm):
    (kvm.host.root / HOOK).chmod(0o644)
    seen = kvm.doctor()
    assert seen.cases == {"hook-installed": [f"/{HOOK} is not executable"]}
    assert seen.unchecked == {"hook-loaded": "the hook is not installed"}


@pytest.mark.parametrize(
    ("reloaded", "journal_begins", "result", "status"),
    [
        (None, -60, "found", 3),
        (-8, -60, "found", 3),
        (5, -60, "passed", 0),
        (None, 60, "not-checked", 1),
    ],
)
def test_a_daemon_that_is_older_than_the_hook(kvm, reloaded, journal_begins, result, status):
    kvm.start_libvirtd(ago=10)
    kvm.reloaded = reloaded and time.time() + reloaded
    kvm.journal_begins = time.time() + journal_begins
    seen = kvm.doctor()
    assert (seen.results["hook-loaded"], seen.status) == (result, status)


def test_an_older_hook_of_the_administrators_has_made_libvirtd_look(kvm):
    own = kvm.host.root / "etc/libvirt/hooks/qemu"
    own.touch(0o755)
    real = os.stat

    def older(path, **options):
        found = real(path, **options)
        return os.stat_result((*found[:9], 1)) if str(path) == str(own) else found

    kvm.monkeypatch.setattr(os, "stat", older)
    kvm.monkeypatch.setattr(os, "lstat", lambda path: older(path, follow_symlinks=False))
    kvm.start_libvirtd(ago=10)
    assert kvm.doctor().results["hook-loaded"] == "passed"


def test_apparmor(kvm):
    kvm.confine("libvirtd (complain)", ["/usr/sbin/vm-iopolicy"])
    assert kvm.doctor().results["apparmor"] == "not-applicable"
    kvm.confine("libvirtd (enforce)", ["/usr/sbin/vm-iopolicy"])
    assert kvm.doctor().cases == {"apparmor": ["the profile libvirtd denies /usr/sbin/vm-iopolicy"]}

    (kvm.host.root / HOOK).rename(kvm.host.root / "hook")
    kvm.host.link(HOOK, "hook")
    kvm.confine("libvirtd (enforce)", ["/hook"])
    assert "Replace the link" in kvm.doctor().finding("apparmor")["remedy"]


@pytest.mark.parametrize(
    ("state", "remedy"),
    [
        (("failed", "enabled"), "journalctl"),
        (("activating", "enabled"), "journalctl"),
        (("inactive", "masked"), "systemctl unmask vm-iopolicy"),
        (("inactive", "masked-runtime"), "systemctl unmask --runtime"),
        (("active", "disabled"), "`systemctl enable vm-iopolicy`"),
        (("inactive", ""), "apt install"),
    ],
)
def test_the_service(kvm, state, remedy):
    kvm.units["vm-iopolicy.service"] = state
    seen = kvm.doctor()
    assert seen.status == 3
    assert remedy in seen.finding("service")["remedy"]


def test_cgroups(kvm):
    kvm.host.write("sys/fs/cgroup/cgroup.controllers", "cpu memory")
    assert kvm.doctor().cases == {"cgroup-v2": ["cgroup v2 has no io controller"]}
    (kvm.host.root / "sys/fs/cgroup/cgroup.controllers").unlink()
    assert kvm.doctor().cases == {"cgroup-v2": ["/sys/fs/cgroup is not cgroup v2"]}


def test_a_pause_is_a_warning(kvm):
    pause.begin(kvm.paths, None, None)
    seen = kvm.doctor()
    assert (seen.status, list(seen.cases)) == (0, ["paused"])


def test_a_guest_with_a_broken_file_still_gets_advice(kvm):
    kvm.guest("db", disk(kvm.image("db.img")))
    kvm.policy("db", "io: {wieght: 1}")
    seen = kvm.doctor()
    (problem,) = seen.cases["policy-files"]
    assert "db.yaml:1:6: unknown key 'wieght'" in problem
    assert seen.cases["image-file"] == ["db: vda"]


def unreachable(_):
    raise libvirt.libvirtError("no socket")


def test_without_libvirt_the_rest_is_checked(kvm):
    kvm.monkeypatch.setattr(connection.api, "open", unreachable)
    (kvm.host.root / "run/libvirtd.pid").unlink()
    seen = kvm.doctor("db")
    assert (seen.status, list(seen.cases)) == (3, ["hypervisor"])
    assert {name for name, result in seen.results.items() if result == "passed"} == {
        "datastore-entry",
        *("hook-installed", "service", "paused", "cgroup-v2", "policy-files", "mitigations"),
    }
    assert "cannot connect to libvirt" in seen.unchecked["thin-chunk"]


def test_a_xen_host_that_has_booted_without_xen(kvm):
    kvm.monkeypatch.setattr(connection.api, "open", unreachable)
    kvm.host.write("etc/xen/scripts/block", "")
    assert "booted without Xen" in kvm.doctor().finding("hypervisor")["remedy"]


def test_a_lack_of_privilege_is_no_broken_installation(kvm):
    kvm.monkeypatch.setattr(connection.api, "open", unreachable)
    kvm.monkeypatch.setattr(os, "geteuid", lambda: 1000)
    kvm.start_libvirtd(ago=10)
    seen = kvm.doctor()
    assert (seen.status, seen.cases) == (1, {})
    assert "only root" in seen.unchecked["hook-loaded"]
    assert "hint: run it as root" in kvm.run("doctor")[1]


def test_without_lvm_only_its_checks_are_left_out(kvm):
    kvm.broken["lvm"] = commands.CommandFailed("lvm is not installed")
    kvm.guest("web", disk(kvm.image("web.img")))
    seen = kvm.doctor()
    assert (seen.status, seen.results["thin-chunk"]) == (0, "not-applicable")

    kvm.guest("db")
    seen = kvm.doctor()
    assert (seen.status, list(seen.cases)) == (1, ["image-file"])
    names = ("small-extents", "thin-chunk", "thin-zeroing")
    assert seen.unchecked == dict.fromkeys(names, "lvm is not installed")
    assert kvm.doctor("web").unchecked == {}


def test_a_dead_mount_costs_only_its_guest(kvm):
    for name in ("dead", "web"):
        kvm.guest(name, disk(kvm.image(name)))
    real, over = storage.backing, threading.Event()
    kvm.monkeypatch.setattr(failed_reads, "TIMEOUT", 2)
    kvm.monkeypatch.setattr(
        storage, "backing", lambda path: over.wait() if path.endswith("dead") else real(path)
    )
    seen = kvm.doctor()
    over.set()
    assert (seen.status, seen.cases) == (1, {"image-file": ["web: vda"]})
    assert "/srv/dead: no answer" in seen.unchecked["image-file"]
