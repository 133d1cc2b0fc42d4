"""The maintainer scripts keep commands from running while dpkg replaces the modules."""

import os
import subprocess
import time
from pathlib import Path

import pytest

from vm_iopolicy.state import inhibit
from vm_iopolicy.util.paths import STATE_DIR, Paths

REPOSITORY = Path(__file__).parents[2]
# It prints its release, and then runs until its standard input is closed.
PROGRAM = "#!/usr/bin/python3 -I\nimport sys\nprint('%s', flush=True)\nsys.stdin.read()\n"


class Host:
    """A folder for DPKG_ROOT, whose /proc has only the processes that the test starts."""

    def __init__(self, root):
        self.root, self.children = root, []
        self.program = root / "usr/sbin/vm-iopolicy"
        self.modules = root / "usr/lib/python3/dist-packages/vm_iopolicy"
        for folder in (root / "proc", self.program.parent, self.modules):
            folder.mkdir(parents=True)
        self.unpack("old")

    def unpack(self, release):
        new = self.program.with_suffix(".dpkg-new")
        new.write_text(PROGRAM % release)
        new.chmod(0o755)
        new.rename(self.program)

    def spawn(self, *argv, **environment):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = os.environ | environment | {"DPKG_ROOT": str(self.root)}
        self.children.append(subprocess.Popen(argv, text=True, env=environment, **pipes))
        return self.children[-1]

    def command(self, *arguments):
        child = self.spawn(self.program, *arguments)
        (self.root / f"proc/{child.pid}").symlink_to(f"/proc/{child.pid}")
        return child

    def held_command(self, *arguments):
        child = self.command(*arguments)
        while Path(f"/proc/{child.pid}/comm").read_text() != "upgrade-wait\n":
            assert child.poll() is None
            time.sleep(0.01)
        return child

    def script(self, name, action, wait="0"):
        path = REPOSITORY / "debian" / name
        return self.spawn("sh", path, action, "0.4.0", VM_IOPOLICY_UPGRADE_WAIT=wait)


@pytest.fixture
def host(tmp_path):
    host = Host(tmp_path)
    yield host
    for child in host.children:
        with child:
            child.kill()


@pytest.mark.parametrize(
    "command",
    [
        "worker /run/request.json",
        "peer",
        "migrate --all host2",
        "--state-dir /srv/state volume adopt top",
        "calibrate sda",
        "hook qemu db1 prepare begin -",
    ],
)
def test_a_running_command_refuses_the_upgrade_and_the_old_release_stays(host, command):
    running = host.command(*command.split())
    assert running.stdout.readline() == "old\n"
    preinst = host.script("preinst", "upgrade")
    assert preinst.wait() == 1
    assert f"process {running.pid}: vm-iopolicy {command}\n" in preinst.stderr.read()
    assert host.script("postrm", "abort-upgrade").wait() == 0
    assert host.program.read_text() == PROGRAM % "old"
    assert running.poll() is None


@pytest.mark.parametrize("command", ["service", "top", "--config-dir=/srv metrics --output x"])
def test_the_service_and_commands_that_only_read_do_not_delay_the_upgrade(host, command):
    assert host.command(*command.split()).stdout.readline() == "old\n"
    assert host.script("preinst", "upgrade").wait() == 0


def test_the_upgrade_waits_for_a_migration_which_can_still_reconnect(host):
    peer = host.command("peer")
    peer.stdout.readline()
    preinst = host.script("preinst", "upgrade", wait="600")
    assert "waiting up to 600 s" in preinst.stdout.readline()
    second = host.command("peer")
    assert second.stdout.readline() == "old\n"
    assert preinst.poll() is None
    peer.communicate()
    second.communicate()
    assert preinst.wait() == 0


@pytest.mark.parametrize("command", ["peer", "hook qemu db1 prepare"])
def test_a_command_that_starts_during_the_unpack_runs_the_new_release(host, command):
    assert host.script("preinst", "upgrade").wait() == 0
    held = host.held_command(*command.split())
    host.unpack("new")
    assert held.stdout.readline() == "new\n"


def test_a_held_command_runs_the_old_release_if_the_unpack_fails(host):
    assert host.script("preinst", "upgrade").wait() == 0
    held = host.held_command("peer")
    assert host.script("postrm", "abort-upgrade").wait() == 0
    assert held.stdout.readline() == "old\n"


def test_no_command_waits_for_a_dpkg_that_has_died(host):
    dpkg = host.spawn("sh", "-c", 'sh "$0" upgrade; exit', REPOSITORY / "debian/preinst")
    assert dpkg.wait() == 0
    assert host.command("peer").stdout.readline() == "old\n"


def test_the_service_can_remove_its_adjustments_while_preinst_stops_it(host):
    assert host.script("preinst", "upgrade").wait() == 0
    assert host.command("service", "--ended").stdout.readline() == "old\n"


@pytest.mark.parametrize(
    ("state", "may_stop", "calls"),
    [
        ("active", True, ["stop", "--no-block start"]),
        ("activating", True, ["stop", "--no-block start"]),
        ("inactive", True, []),
        ("active", False, []),
    ],
)
def test_a_running_service_comes_back_without_postinst(host, state, may_stop, calls):
    """`may_stop` is what policy-rc.d answers."""
    fakes = f"""
        state={state}
        systemctl() {{
            case $1 in
            is-active) echo $state ;;
            --quiet) [ $state = active ] ;;
            *) echo "$1 $2" >&2 ;;
            esac
        }}
        invoke() {{ if {str(may_stop).lower()}; then state=inactive; echo "$1" >&2; fi; }}
    """
    script = (REPOSITORY / "debian/preinst").read_text().replace("deb-systemd-invoke", "invoke")
    script = script.replace('[ -z "$root" ] && [ -d /run/systemd/system ]', "true")
    preinst = host.spawn("sh", "-c", fakes + script, "preinst", "upgrade")
    assert preinst.wait() == 0
    warning = "vm-iopolicy: the service was not stopped; restart it after the upgrade"
    assert preinst.stderr.read().splitlines() == (calls if may_stop else [warning])


@pytest.mark.parametrize(("is_inhibited", "release"), [(False, "old\n"), (True, "new\n")])
def test_a_hook_outwaits_a_slow_unpack_only_if_a_domain_is_inhibited(host, is_inhibited, release):
    assert host.script("preinst", "upgrade").wait() == 0
    host.program.write_text(host.program.read_text().replace("(30 if", "(0 if"))
    if is_inhibited:
        record = Path(Paths(state=f"{host.root}{STATE_DIR}").record(inhibit.FOLDER, "db1"))
        record.parent.mkdir(parents=True)
        record.touch()
    hook = host.held_command("hook", "qemu", "db1", "prepare")
    host.unpack("new")
    assert hook.stdout.readline() == release


def test_byte_code_does_not_keep_the_folder_of_a_moved_package(host):
    (host.modules / "storage/migration/__pycache__").mkdir(parents=True)
    assert host.script("preinst", "upgrade").wait() == 0
    assert list((host.modules / "storage/migration").iterdir()) == []


def test_no_module_is_hidden_by_a_package_of_0_4_0():
    """dpkg deletes the old files last, and Python prefers a package to a module of its name."""
    packages = """
        cli doctor doctor/gather doctor/judge engine governor host host/calibration hypervisors
        hypervisors/libvirt hypervisors/xen importer monitor policy service storage
        storage/migration
    """
    source = REPOSITORY / "lib/vm_iopolicy"
    assert [name for name in packages.split() if (source / f"{name}.py").exists()] == []
