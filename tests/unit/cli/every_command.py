"""Runs every command on a fake host, each in a process that ends as the real one does.

python3 -m tests.unit.cli.every_command FOLDER [MISHAP]

The commands inherit this process's standard input and output. FOLDER/results.json gets each
one's exit status and errors.
"""

import argparse
import errno
import gc
import importlib
import json
import os
import pkgutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import libvirt
import pytest

import vm_iopolicy
from tests.fakes.kvm_host import Kvm
from vm_iopolicy.cli import app
from vm_iopolicy.host import commands

NOBODY = 65534
GUEST = "caf\xe9-\U0001f418"
POLICY = "io: {weight: 200}\ndisks: {vda: {cache: none, limit: {iops: 30}}}"
# By the operand's metavar.
OPERANDS = {"FILE": "guest.xml", "SIZE": "1G", "[+]SIZE": "1G"}
# What a command needs beyond its required operands in order to start work, and to end.
MORE = {
    "top": ["--once", "--interval", "0.5"],
    "service": ["--ended"],
    "migrate": ["DOMAIN", "host.invalid"],
    "run": ["--", "true"],
    "override": ["DOMAIN", "io.weight=50", "--for", "1h"],
}


def command_lines(parser, words, name):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, child in action.choices.items():
                yield from command_lines(child, [*words, word], name)
            return
    line = list(words)
    for action in parser._actions:
        if action.required and action.nargs not in ("*", argparse.REMAINDER):
            choice = next(iter(action.choices or [OPERANDS.get(action.metavar, name)]))
            line += [*action.option_strings[:1], choice]
    line += [name if word == "DOMAIN" else word for word in MORE.get(words[0], [])]
    if words == ["worker"]:
        line[1] = "missing.json"  # Only migrate writes its requests.
    yield line
    if "--json" in parser._option_string_actions:
        yield [*words, "--json", *line[len(words) :]]
    if any(action.dest == "domains" for action in parser._actions):
        yield [*line, name]


def confine(folder):
    """Whatever a command tries, it starts no tool, reaches no socket and writes only here."""

    def check_event(event, arguments):
        if event in ("os.exec", "subprocess.Popen") and arguments[0] != sys.executable:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), arguments[0])
        if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "os.kill"):
            raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event == "os.mkdir") and not isinstance(arguments[0], int):
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if path != os.devnull and not path.startswith(str(folder)):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)

    sys.addaudithook(check_event)


def pretend(folder):
    real_run, patch = commands.run, pytest.MonkeyPatch()
    kvm = Kvm(folder, patch, SimpleNamespace(readouterr=tuple))
    for opener in ("open", "openReadOnly", "openAuth"):
        patch.setattr(libvirt, opener, lambda *_: kvm.libvirt)
    kvm.policy = lambda *_: None
    kvm.file("domains.d/all.yaml", f"match: '*'\n{POLICY}")
    kvm.file(os.fsdecode(b"domains.d/caf\xe9.yaml"), "io: {weight: }")
    if sys.getfilesystemencoding() == "utf-8":
        kvm.boot(GUEST, "")
    else:
        # The fake host could not name the guest's cgroup.
        kvm.define(GUEST, "")
        kvm.libvirt.lookupByName(GUEST).create()
    (folder / "guest.xml").write_bytes(kvm.libvirt.lookupByName(GUEST).XMLDesc(0).encode())
    # The fake host knows only the tools that a start needs. Here none is installed.
    patch.setattr(commands, "run", real_run)
    return ["--config-dir", kvm.paths.config, "--state-dir", kvm.paths.state]


def leave_root(folder, mishap):
    if os.geteuid() == 0:
        for path in [folder, *folder.rglob("*")]:
            os.chown(path, NOBODY, NOBODY, follow_symlinks=False)
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    if mishap == "read-only":
        for path in [*folder.glob("*/**/*"), *folder.glob("*/")]:
            if not path.is_symlink():
                path.chmod(path.stat().st_mode & 0o555)
    elif mishap == "no access":
        for name in ("etc", "state"):
            (folder / name).chmod(0)
    else:
        os.geteuid = lambda: 0


def main(folder, mishap=""):
    folder = Path(folder)
    os.chdir(folder)
    # Another user may be unable to read the checkout.
    for module in pkgutil.walk_packages(vm_iopolicy.__path__, "vm_iopolicy."):
        importlib.import_module(module.name)
    parser = app.build_parser(list(app.VERBS))
    lines = [["--help"], ["--version"], ["check", "-", "--as", "host.yaml"], ["render", "-"]]
    name = os.fsdecode(b"caf\xe9" if mishap == "odd name" else GUEST.encode())
    lines += command_lines(parser, [], name)
    confine(folder)
    folders = pretend(folder)
    leave_root(folder, mishap)
    gc.freeze()  # Otherwise each command would copy most of the memory as it ends.
    results = []
    for line in lines:
        with open(folder / "errors", "w+b") as errors:
            if not (child := os.fork()):
                signal.alarm(120)
                os.dup2(1 if mishap == "errors too" else errors.fileno(), 2)
                if mishap == "closed":
                    # Leave the streams as Python does when it starts without them.
                    os.closerange(0, 2)
                    sys.stdin = sys.stdout = None
                sys.exit(app.main([*folders, *line]))
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            errors.seek(0)
            results.append((" ".join(line), status, errors.read().decode(errors="replace")))
    (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
