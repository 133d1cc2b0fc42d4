"""The shell stubs and maintainer scripts, run as xl and dpkg run them, among stand-in tools."""

import hashlib
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[4]
REAL_TOOLS = ("cat", "cut", "grep", "head", "install", "md5sum", "rm", "sed", "timeout")
# One file a key stands for the device's folder in xenstore.
STAND_INS = {
    "sleep": 'echo sleep >>"$RAN"',
    "xenstore-read": 'cat "$STORE/${1##*/}"',
    "xenstore-exists": '[ -e "$STORE/${1##*/}" ]',
    "xenstore-rm": 'rm "$STORE/${1##*/}"',
    "xenstore-write": 'while [ $# != 0 ]; do echo "$2" >"$STORE/${1##*/}"; shift 2; done',
    "xenstore-ls": 'echo "xenstore-ls" >>"$RAN"',
    "losetup": 'echo "losetup $*" >>"$RAN"',
}
VIF_BRIDGE = """set -e; command=$1
for hook in "${0%/*}"/vif-post.d/*.hook; do if [ -x "$hook" ]; then . "$hook"; fi; done
echo "vif-bridge $1" >>"$RAN"
"""
SCRIPTS = ("block-iopolicy", "vif-iopolicy")
HOOK = "vif-post.d/vm-iopolicy.hook"
PROGRAM = """
import atexit, sys
before = set(sys.modules)
atexit.register(lambda: print(*sys.modules.keys() - before))
root, library, name = sys.argv[1:4]
sys.path.insert(0, library)
from vm_iopolicy.host import kernel_files
from vm_iopolicy.hypervisors.xen.dom0 import xenstore

class Store:
    read = {"/local/domain/7/name": name, "backend/vbd/7/51712/params": sys.executable}.get
    entries = lambda *_: []
    __enter__ = lambda self: self
    __exit__ = lambda *_: None

kernel_files.ROOT, xenstore.connect = root, Store
del sys.argv[1:4]
from vm_iopolicy.__main__ import main
sys.exit(main())
"""


def say(letters):
    return f'printf {letters} >&"$VM_IOPOLICY_GUARD_FD"; '


class Root:
    def __init__(self, folder):
        self.folder = folder
        self.scripts = folder / "etc/xen/scripts"
        for name, body in STAND_INS.items():
            self.script(f"bin/{name}", body)
        for name in REAL_TOOLS:
            (folder / "bin" / name).symlink_to(shutil.which(name))
        for name in ("block", "vif-openvswitch"):
            self.script(self.scripts / name, f'echo "{name} $1" >>"$RAN"')
        self.script(self.scripts / "vif-bridge", VIF_BRIDGE, "bash")
        for name in (*SCRIPTS, HOOK):
            text = (CHECKOUT / "hooks/xen" / name).read_text()
            text = text.replace("/usr/sbin/vm-iopolicy", shlex.quote(f"{folder}/program"))
            self.write(self.scripts / name, text.replace("/sys/", f"{folder}/sys/")).chmod(0o755)
        self.write("store/params", str(self.write("db.img", "")))

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def script(self, name, body, shell="sh"):
        if body is not None:
            self.write(name, f"#!/bin/{shell}\n{body}\n").chmod(0o755)

    def read(self, name):
        path = self.folder / name
        return path.read_text() if path.exists() else ""

    def run(self, *argv):
        """The exit status, and which stand-ins ran."""
        self.write("ran", "")
        variables = {"PATH": "bin", "STORE": "store", "RAN": "ran", "DPKG_ROOT": ""}
        environment = {key: str(self.folder / name) for key, name in variables.items()}
        environment["XENBUS_PATH"] = "backend/vbd/7/51712"
        done = subprocess.run(argv, env=environment, capture_output=True, timeout=60, check=False)
        assert b"not found" not in done.stderr
        return done.returncode, self.read("ran").splitlines()

    def purge(self):
        assert self.run("/bin/sh", CHECKOUT / "debian/postrm", "remove") == (0, [])
        for name in (*SCRIPTS, HOOK):
            (self.scripts / name).unlink()
        assert self.run("/bin/sh", CHECKOUT / "debian/postrm", "purge") == (0, [])
        assert not (self.folder / "var/lib/vm-iopolicy").exists()
        return [name for name in SCRIPTS if (self.scripts / name).exists()]


@pytest.fixture
def root(tmp_path):
    return Root(tmp_path)


@pytest.mark.parametrize(
    ("program", "status", "ran", "error"),
    [
        (None, 0, ["block add"], ""),
        (say("T1"), 0, ["block add"], ""),
        (say("T1S"), 0, [], ""),
        ("exit 1", 0, ["block add"], ""),
        ("kill -9 $$", 0, ["block add"], ""),
        (say("TS") + "kill -9 $$", 0, ["block add"], ""),
        (say("T1") + "exit 1", 1, [], ""),
        (say("T1") + "kill -9 $$", 1, [], "vm-iopolicy: ended with status 137\n"),
    ],
)
def test_the_block_stub_fails_only_after_the_guard(root, program, status, ran, error):
    root.script("program", program)
    assert root.run(root.scripts / "block-iopolicy", "add") == (status, ran)
    assert root.read("store/hotplug-error") == error


@pytest.mark.parametrize("program", [None, "exit 0", "exit 1", "kill -9 $$"])
def test_the_block_stub_checks_the_target_if_the_program_has_not(root, program):
    root.script("program", program)
    root.write("store/params", f"{root.folder}/a typo")
    assert root.run(root.scripts / "block-iopolicy", "add") == (1, [])
    assert "/a typo is neither" in root.read("store/hotplug-error")


def test_a_killed_program_leaves_no_loop_device(root):
    root.script("program", say("T1S") + 'echo /dev/loop3 >"$STORE/node"; kill -9 $$')
    assert root.run(root.scripts / "block-iopolicy", "add") == (1, ["losetup --detach /dev/loop3"])
    root.script("program", "exit 0")
    assert root.run(root.scripts / "block-iopolicy", "remove") == (0, [])


@pytest.mark.parametrize("program", [None, "exit 0", "exit 1", "kill -9 $$"])
def test_remove_always_reaches_the_stock_script(root, program):
    root.script("program", program)
    root.write("store/node", "/dev/loop3")
    assert root.run(root.scripts / "block-iopolicy", "remove") == (0, ["block remove"])


@pytest.mark.parametrize(
    ("bridge", "stock"), [("xenbr0", "vif-bridge"), ("ovs0.102:7", "vif-openvswitch")]
)
@pytest.mark.parametrize(
    ("program", "status", "error"),
    [
        (None, 0, ""),
        (say("1"), 0, ""),
        ("exit 1", 0, ""),
        ("kill -9 $$", 0, ""),
        (say("1") + "exit 1", 1, ""),
        (say("1") + "kill -9 $$", 1, "vm-iopolicy: ended with status 137\n"),
    ],
)
def test_the_vif_stubs_fail_only_after_the_guard(root, bridge, stock, program, status, error):
    """On a bridge the stock script reports success after the hook, so the hook must not exit."""
    for name in ("ovs-system", "ovs0", "xenbr0/bridge"):
        root.write(f"sys/class/net/{name}/ifindex", "")
    root.write("store/bridge", bridge)
    root.script("program", program and f'echo "$*" >>"$STORE/calls"; {program}')
    finished = [] if status and stock == "vif-bridge" else [f"{stock} online"]
    assert root.run(root.scripts / "vif-iopolicy", "online", "type_if=vif") == (status, finished)
    assert root.read("store/hotplug-error") == error
    assert root.read("store/calls") == ("hook xen vif online\n" if program else "")


@pytest.mark.parametrize(
    ("place", "script"),
    [
        ("etc/xen/db.cfg", "block-iopolicy"),
        ("etc/xen/auto/db", "block-iopolicy"),
        ("etc/xen/xl.conf", "vif-iopolicy"),
        ("etc/libvirt/libxl/db.xml", "vif-iopolicy"),
        ("srv/my guests/db.cfg", "block-iopolicy"),
        ("var/lib/xen/save/db", "block-iopolicy"),
        ("var/lib/xen/userdata-d.7.libxl-json", "vif-iopolicy"),
    ],
)
def test_purge_leaves_a_pass_through_while_a_guest_names_it(root, place, script):
    root.write("var/lib/vm-iopolicy/xen-config-folders", "# version 1\n/srv/my guests\n")
    root.write(place, f"\0script={script},")
    assert root.purge() == [script]
    verb, stock = ("add", "block") if script == "block-iopolicy" else ("online", "vif-bridge")
    assert root.run(root.scripts / script, verb) == (0, [f"{stock} {verb}"])


def test_purge_leaves_nothing_otherwise(root):
    root.write("etc/xen/db.cfg", "disk = ['phy:/dev/a,xvda,w']\n")
    assert root.purge() == []


@pytest.mark.parametrize("is_same_release", [True, False])
def test_a_new_install_finds_no_file_that_dpkg_would_ask_about(root, is_same_release):
    shipped = root.read(root.scripts / "block-iopolicy")
    sums = hashlib.md5(shipped.encode()).hexdigest() if is_same_release else "0" * 32
    root.write("etc/xen/db.cfg", "script=block-iopolicy")
    root.purge()
    root.write(root.scripts / "vif-iopolicy", "the administrator's")
    text = (CHECKOUT / "debian/preinst").read_text().replace("#SCRIPT_SUMS#", sums)
    assert root.run("/bin/sh", root.write("preinst", text), "install") == (0, [])
    assert root.read(root.scripts / "block-iopolicy") == (shipped if is_same_release else "")
    assert root.read(root.scripts / "vif-iopolicy") == "the administrator's"


def test_what_a_script_imports(tmp_path):
    def imported(name, command):
        folders = ["--config-dir", tmp_path / "etc", "--state-dir", tmp_path / "state"]
        python = [sys.executable, "-I", "-c", PROGRAM, tmp_path, CHECKOUT / "lib", name]
        done = subprocess.run(
            [*python, *folders, "hook", "xen", *command.split()],
            env={"XENBUS_PATH": "backend/vbd/7/51712"},
            capture_output=True,
            timeout=120,
            check=True,
        )
        assert done.stderr == b""
        return set(done.stdout.decode().split())

    root = Root(tmp_path)
    root.write("etc/domains.d/db.yaml", "hugepages: 2M\n")
    root.write("proc/sys/kernel/random/boot_id", "boot")
    with_policy = imported("db", "vif online")
    assert {m.partition(".")[0] for m in with_policy} - sys.stdlib_module_names == {"vm_iopolicy"}
    # In a new checkout that call has created __pycache__ folders, which looks like an upgrade.
    # The next call then compiles the policy again.
    imported("plain", "block add")
    costly = {"re", "json", "enum", "typing", "argparse", "subprocess", "socket"}
    for command in ("block add", "block remove"):
        assert imported("plain", command) & (costly | {"vm_iopolicy.engine"}) == set()


@pytest.mark.parametrize(
    ("progress", "ran"),
    [
        ("ready", ["stock"]),
        ("declined", ["program", "stock"]),
        ("working", ["stock", *["sleep"] * 7, "program", "stock"]),
    ],
)
def test_the_block_stub_skips_the_program_only_once_the_service_is_ready(root, progress, ran):
    root.write("store/iopolicy", progress)
    root.script(root.scripts / "block", 'echo stock >>"$RAN"')
    root.script("program", 'echo program >>"$RAN"')
    assert root.run(root.scripts / "block-iopolicy", "add") == (0, ran)


@pytest.mark.parametrize(
    ("progress", "ran"),
    [("ready", []), ("declined", ["program"]), ("working", [*["sleep"] * 7, "program"])],
)
def test_the_vif_hook_skips_the_program_only_once_the_service_is_ready(root, progress, ran):
    root.write("store/iopolicy", progress)
    root.script("program", 'echo program >>"$RAN"')
    assert root.run(root.scripts / "vif-bridge", "online") == (0, [*ran, "vif-bridge online"])
