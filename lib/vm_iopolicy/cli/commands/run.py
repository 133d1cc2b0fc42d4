"""`vm-iopolicy run` runs a command on the host with a group's weight and limit."""

from __future__ import annotations

import argparse
import os
import pwd
import signal
from typing import NoReturn

from vm_iopolicy.cli.output import warn
from vm_iopolicy.engine import host_wide
from vm_iopolicy.engine.findings import ENFORCED
from vm_iopolicy.host.cgroup import jobs
from vm_iopolicy.policy import store
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths

NOT_EXECUTABLE, NOT_FOUND = 126, 127


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--group", required=True, metavar="NAME", help="a group that is defined in groups.d"
    )
    parser.add_argument(
        "--user", help="the user that runs the command, by name or number (default: root)"
    )
    # Everything that follows belongs to the command, even if it looks like one of our flags.
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="-- COMMAND",
        help="the command and its arguments",
    )
    parser.set_defaults(usage_error=parser.error)


def run(args: argparse.Namespace, paths: Paths) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        args.usage_error("name a command after --")
    policies = store.load(paths)
    if args.group not in (groups := sorted(policies.compiled["groups"])):
        known = (
            f"the groups are: {', '.join(groups)}"
            if groups
            else "to see errors, run: vm-iopolicy check"
        )
        raise Refused(f"groups.d has no valid group {args.group!r}", known)
    user = None if args.user is None else _user(args.user)
    if os.geteuid():
        raise Refused("run needs root", "run it with sudo, and name the job's user with --user")
    jobs.join(args.group, f"A job in the I/O group {args.group}")
    host_wide.apply(policies, paths)
    for subject, finding in host_wide.findings(policies, paths):
        if subject == args.group and finding.state != ENFORCED:
            warn(f"warning: {subject}: {finding.describe()}")
    if user:
        _become(user)
    try:
        _execute(command)
    except OSError as error:
        warn(f"{command[0]}: {error.strerror}")
        return NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_EXECUTABLE


def _user(text: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwuid(int(text)) if text.isascii() and text.isdigit() else pwd.getpwnam(text)
    except (KeyError, OverflowError):
        raise Refused(f"there is no user {text!r}") from None


def _become(user: pwd.struct_passwd) -> None:
    os.initgroups(user.pw_name, user.pw_gid)
    os.setgid(user.pw_gid)
    os.setuid(user.pw_uid)
    os.environ.update(HOME=user.pw_dir, USER=user.pw_name, LOGNAME=user.pw_name)


def _execute(command: list[str]) -> NoReturn:
    # Python ignores these signals, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    if not command[0]:
        raise FileNotFoundError(0, "the command is empty")
    os.execvp(command[0], command)
