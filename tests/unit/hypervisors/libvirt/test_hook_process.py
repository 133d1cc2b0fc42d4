"""The shell stub and the program, run as libvirt runs them."""

import os
import shlex
import subprocess
import sys
from pathlib import Path
from xml.sax.saxutils import escape

import pytest

CHECKOUT = Path(__file__).parents[4]
PROGRAM = """
import os, sys
before, real_exit = set(sys.modules), os._exit
def record_and_exit(status):
    with open({modules!r}, "w") as file:
        print(*sys.modules.keys() - before, file=file)
    real_exit(status)
os._exit = record_and_exit
sys.path.insert(0, {library!r})
from vm_iopolicy.host import kernel_files
kernel_files.ROOT = {root!r}
from vm_iopolicy.__main__ import run
run()
"""
DOMAIN = (
    b"<domain type='kvm'><name>%s</name><uuid>5b1f0c1e-8a57-4c39-9d0e-3f6a2c7b9e41</uuid>"
    b"<memory>4096</memory><devices><disk type='network'><target dev='vda'/></disk></devices>"
    b"</domain>"
)
GUARD = 'printf 1 >&"$VM_IOPOLICY_GUARD_FD"; '


class Stub:
    def __init__(self, folder, body, name="vm-iopolicy"):
        program = folder / "program"
        if body is not None:
            program.write_text(f"#!/bin/sh\n{body}\n")
            program.chmod(0o755)
        text = (CHECKOUT / "hooks/libvirt/vm-iopolicy").read_text()
        assert text.count("=/usr/sbin/vm-iopolicy\n") == 1
        self.path = folder / name
        text = text.replace("=/run/", f"={shlex.quote(str(folder))}/root/run/")
        self.path.write_text(text.replace("/usr/sbin/vm-iopolicy", shlex.quote(str(program))))
        self.path.chmod(0o755)

    def run(self, phase, name=b"db", xml=b""):
        """Like libvirt, this returns only once both pipes have closed."""
        done = subprocess.run(
            [self.path, name, phase, "begin", "-"],
            input=xml,
            capture_output=True,
            env={"LC_ALL": "C", "PATH": os.defpath},
            timeout=120,
            check=False,
        )
        return done.returncode, done.stdout, done.stderr


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The stub in front of the real program. Names that end in ! have a strict policy."""
    folder = tmp_path_factory.mktemp("hook")
    contents = {
        "etc/domains.d/all.yaml": "match: '*[!?]'\ndisks: {vda: {limit: {iops: 500}}}\n",
        "etc/domains.d/strict.yaml": "match: '*!'\nstrict: true\n",
        "root/proc/sys/kernel/random/boot_id": "boot",
        "main.py": PROGRAM.format(
            modules=f"{folder}/modules", library=f"{CHECKOUT}/lib", root=f"{folder}/root"
        ),
    }
    for name, text in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    folders = ["--config-dir", f"{folder}/etc", "--state-dir", f"{folder}/state"]
    python = [sys.executable, "-I", "-X", f"pycache_prefix={folder}/cache", f"{folder}/main.py"]
    return Stub(folder, f'exec {shlex.join(python + folders)} "$@"')


def imported(stub):
    return set(stub.path.with_name("modules").read_text().split())


@pytest.mark.parametrize(
    "name", ["--help", "-x", " two  words ", "'\"$(exit 7)`x` & <b>", "../../a/b", "数据库-база"]
)
def test_a_name_is_only_ever_data(installed, name):
    xml = DOMAIN % escape(name).encode()
    status, out, errors = installed.run("migrate", name.encode(), xml)
    assert (status, errors) == (0, b"")
    assert f"<name>{escape(name)}</name>".encode() in out
    assert b"<total_iops_sec>500<" in out
    status, out, errors = installed.run("prepare", f"{name}!".encode(), xml)
    assert (status, out) == (1, b"")
    assert errors.startswith(f"vm-iopolicy: {name}!: the policy is strict".encode())


def test_a_name_that_is_not_utf_8(installed):
    assert installed.run("prepare", b"caf\xe9?", DOMAIN % b"caf\xe9?") == (0, b"", b"")
    assert installed.run("prepare", b"caf\xe9", DOMAIN % b"cafe") == (0, b"", b"")
    status, _, errors = installed.run("prepare", b"caf\xe9", DOMAIN % b"caf\xe9")
    assert status == 1
    assert errors.startswith(b"vm-iopolicy: caf\\udce9: the domain's XML:1:29: not ")


@pytest.mark.parametrize("phase", ["migrate", "prepare", "started", "release"])
def test_a_hook_imports_only_the_standard_library(installed, phase):
    assert installed.run(phase, xml=DOMAIN % b"db")[0] == 0
    modules = imported(installed)
    assert {each.partition(".")[0] for each in modules} - sys.stdlib_module_names == {"vm_iopolicy"}
    assert "vm_iopolicy.hypervisors.libvirt.connection" not in modules


def test_a_domain_without_a_policy_pays_for_no_costly_import(installed):
    for _ in ("compiles the files if it comes first", "finds them compiled"):
        assert installed.run("prepare", b"db?", DOMAIN % b"db?") == (0, b"", b"")
    assert not imported(installed) & {"re", "json", "typing", "argparse", "subprocess", "socket"}


def runs_the_program(stub, phase, name):
    record = stub.path.with_name("modules")
    record.unlink(missing_ok=True)
    stub.run(phase, name, DOMAIN % name)
    return record.exists()


@pytest.mark.parametrize("name", [b"db?", b"-rf two words $x?", b"caf\xe9?"])
def test_only_prepare_runs_the_program_for_a_domain_without_a_policy(installed, name):
    assert runs_the_program(installed, "prepare", name)
    assert not runs_the_program(installed, "started", name)
    assert runs_the_program(installed, "started", name), "the mark counts for one start"


def test_a_mark_from_a_start_that_failed_does_not_hide_a_new_policy(installed):
    assert runs_the_program(installed, "prepare", b"late?")
    policy = installed.path.with_name("etc") / "domains.d/late.yaml"
    policy.write_text("match: 'late?'\n")
    assert runs_the_program(installed, "prepare", b"late?")
    assert runs_the_program(installed, "started", b"late?")
    policy.unlink()


def test_no_process_outlives_a_hook_that_ran_the_compiler(installed):
    installed.path.with_name("etc").joinpath("domains.d/new.yaml").touch()
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([installed.path, "db", "prepare", "begin", "-"], **pipes) as hook:
        hook.stdin.write(DOMAIN % b"db")
        hook.stdin.close()
        assert hook.wait() == 0
        for pipe in (hook.stdout, hook.stderr):
            os.set_blocking(pipe.fileno(), False)
            assert os.read(pipe.fileno(), 1) == b""
    assert "subprocess" in imported(installed)


def test_the_stub_without_the_program(tmp_path):
    assert Stub(tmp_path, None).run("prepare") == (0, b"", b"")


@pytest.mark.parametrize(
    ("name", "phase"),
    [
        ("vm-iopolicy.dpkg-old", "prepare"),
        ("vm-iopolicy~", "prepare"),
        ("vm-iopolicy", "reconnect"),
        ("vm-iopolicy", "teleport"),
    ],
)
def test_the_stub_does_not_even_run_the_program(tmp_path, name, phase):
    assert Stub(tmp_path, GUARD + "echo ran; exit 1", name).run(phase) == (0, b"", b"")


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        ("echo crash >&2; exit 1", 0, b"crash"),
        ("kill -9 $$", 0, b""),
        ("exec /no/such/interpreter", 0, b"/no/such/interpreter"),
        (GUARD + "exit 0", 0, b""),
        (GUARD + "echo cause >&2; exit 1", 1, b"cause"),
        (GUARD + "kill -9 $$", 1, b"vm-iopolicy: killed by signal 9"),
    ],
)
def test_the_stub_fails_only_after_the_guard(tmp_path, body, status, said):
    found, out, errors = Stub(tmp_path, body).run("prepare")
    assert (found, out) == (status, b"")
    assert said in errors


def test_the_stub_passes_arguments_and_a_filters_xml_through(tmp_path):
    xml = b"<domain>\xff\\n%s</domain>\n\n" * 10_000
    found = Stub(tmp_path, GUARD + 'printf "[%s]" "$@" >&2; cat').run("migrate", b"a * b", xml)
    assert found == (0, xml, b"[hook][qemu][a * b][migrate][begin][-]")
