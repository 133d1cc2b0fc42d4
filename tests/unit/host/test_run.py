"""vm-iopolicy run"""

import errno
import signal

import pytest

from tests.fakes import kvm_host
from tests.fakes.kvm_host import ACME
from tests.unit.host import job_bench

kvm, runner = kvm_host.kvm, job_bench.runner


def test_the_command_starts_under_its_groups_policy_with_its_arguments_untouched(runner, kvm):
    command = ["tar", "$HOME", "--json", "--user", "x", "--", "-h", "%n", "a  b", "", "*", "status"]
    assert runner("--group", "acme", "--", *command) == (None, "")
    assert runner.calls == [
        ("signal", signal.SIGPIPE, signal.SIG_DFL),
        ("signal", signal.SIGXFSZ, signal.SIG_DFL),
        ("exec", "tar", command),
    ]
    assert (kvm.host.weight(ACME), kvm.host.io_max(ACME)["sdb"]) == (300, {"riops": 800})
    assert not any("$HOME" in word for argv in kvm.host.commands for word in argv)


@pytest.mark.parametrize("user", ["backup", "34"])
def test_root_is_given_up_last(runner, user):
    runner("--group", "acme", "--user", user, "--", "true")
    assert runner.calls[:3] == [("initgroups", "backup", 35), ("setgid", 35), ("setuid", 34)]
    own = {"HOME": "/var/backups", "USER": "backup", "LOGNAME": "backup"}
    assert runner.environ == {"TERM": "dumb", **own}


def test_a_refusal_starts_nothing(runner, kvm):
    def refusal(*options):
        status, errors = runner(*options, "--", "true")
        assert (status, runner.calls, kvm.host.commands) == (1, [], [])
        return errors

    assert "no valid group 'acne'\nhint: the groups are: acme" in refusal("--group", "acne")
    for user in ("nobody", "35", "²", ""):
        assert f"there is no user {user!r}" in refusal("--group", "acme", "--user", user)
    runner.uid = 1000
    assert "run needs root" in refusal("--group", "acme")


def test_a_command_that_cannot_be_run_has_the_shells_status(runner):
    assert runner("--group", "acme", "--", "") == (127, ": the command is empty\n")
    runner.failure = errno.ENOENT
    assert runner("--group", "acme", "--", "x") == (127, "x: No such file or directory\n")
    runner.failure = errno.EACCES
    assert runner("--group", "acme", "--", "x") == (126, "x: Permission denied\n")


def test_a_weight_that_cannot_be_enforced_is_a_warning(runner, kvm):
    kvm.disks(sda="{controller: off}", sdb="{controller: off}")
    status, errors = runner("--group", "acme", "--", "true")
    assert (status, errors.startswith("warning: acme: io.weight is unenforceable")) == (None, True)
