"""`vm-iopolicy run` on an imitated host, up to the moment at which it would become the command."""

import os
from types import SimpleNamespace

import pytest

from vm_iopolicy.cli.commands import run

# Not a struct_passwd: Python 3.11 prints a SystemError at exit if one outlives its type.
BACKUP = SimpleNamespace(pw_name="backup", pw_uid=34, pw_gid=35, pw_dir="/var/backups")


class Replaced(BaseException):
    pass


class Runner:
    """`calls` are those that would have changed this process."""

    def __init__(self, kvm, monkeypatch):
        self.kvm, self.calls, self.uid, self.failure = kvm, [], 0, None
        self.environ = {"HOME": "/root", "TERM": "dumb"}
        kvm.file("groups.d/acme.yaml", "io: {weight: 300, limit: {read_iops: 800}}")
        changing = {name: self._recorder(name) for name in ("initgroups", "setgid", "setuid")}
        own = {"geteuid": lambda: self.uid, "execvp": self._exec, "environ": self.environ}
        monkeypatch.setattr(run, "os", SimpleNamespace(**changing, **own))
        signals = {**vars(run.signal), "signal": self._recorder("signal")}
        monkeypatch.setattr(run, "signal", SimpleNamespace(**signals))
        users = SimpleNamespace(
            getpwnam={"backup": BACKUP}.__getitem__, getpwuid={34: BACKUP}.__getitem__
        )
        monkeypatch.setattr(run, "pwd", users)

    def __call__(self, *words):
        """The exit status, None if the command ran, and standard error."""
        try:
            status, _, errors = self.kvm.run("run", *words)
        except Replaced:
            return None, self.kvm.capsys.readouterr().err
        return status, errors

    def _recorder(self, name):
        return lambda *arguments: self.calls.append((name, *arguments))

    def _exec(self, program, argv):
        if self.failure:
            raise OSError(self.failure, os.strerror(self.failure))
        self.calls.append(("exec", program, argv))
        raise Replaced


@pytest.fixture
def runner(kvm, monkeypatch):
    return Runner(kvm, monkeypatch)
