"""Parses the command line, runs the command, and turns errors into messages and exit statuses."""

from __future__ import annotations

import argparse
import os
from typing import Any, Protocol

from vm_iopolicy import __version__
from vm_iopolicy.cli import streams
from vm_iopolicy.cli.output import warn
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.paths import CONFIG_DIR, STATE_DIR, Paths

# Other programs run these commands, so --help does not list them.
INTERNAL_VERBS = {
    "hook": "called by the installed libvirt hooks and Xen scripts",
    "service": "run by vm-iopolicy.service",
    "worker": "run by migrate, in a systemd unit of its own",
    "peer": "run by migrate on the other host, through ssh",
}
VERBS = {
    "check": "validate the policy files, or one file before it is installed",
    "render": "print a libvirt domain XML or an xl config with the policy applied",
    "explain": "show a domain's policy, and the file and line of each value",
    "plan": "show what apply would change",
    "apply": "put the policy files in force",
    "revert": "restore the original settings, until the next apply",
    "status": "show whether each setting is in force",
    "top": "watch each guest's I/O, with the busiest guest first",
    "history": "chart a guest's past I/O, and show who else was busy",
    "capacity": "show what each datastore can do, and how many more guests fit",
    "metrics": "print I/O counters and the state of the settings for Prometheus",
    "doctor": "check the installation, and give advice on each guest",
    "import": "write policy files from the settings that guests have now",
    "tag": "change or list the tags by which policy files match domains",
    "override": "change the settings of a domain or a group for a limited time",
    "pause": "stop repairing drift and refusing starts; settings stay in force",
    "resume": "end a pause",
    "calibrate": "measure a disk, so that weights and minimums work on it",
    "run": "run a command on the host with a group's weight and limit",
    "volume": "create and manage two-tier volumes, which can move to another host",
    "migrate": "move a guest and its local disks to another host",
    **INTERNAL_VERBS,
}


class Command(Protocol):
    """What each module in cli/commands provides."""

    def configure(self, parser: argparse.ArgumentParser) -> None: ...

    def run(self, args: argparse.Namespace, paths: Paths) -> int: ...


def _import_command(verb: str) -> Command:
    """Import one command's module. Importing them all would slow down every command."""
    command: Command
    match verb:
        case "check":
            from vm_iopolicy.cli.commands import check as command
        case "render":
            from vm_iopolicy.cli.commands import render as command
        case "explain":
            from vm_iopolicy.cli.commands import explain as command
        case "plan":
            from vm_iopolicy.cli.commands import plan as command
        case "apply":
            from vm_iopolicy.cli.commands import apply as command
        case "revert":
            from vm_iopolicy.cli.commands import revert as command
        case "status":
            from vm_iopolicy.cli.commands import status as command
        case "top":
            from vm_iopolicy.cli.commands import top as command
        case "history":
            from vm_iopolicy.cli.commands import history as command
        case "capacity":
            from vm_iopolicy.cli.commands import capacity as command
        case "metrics":
            from vm_iopolicy.cli.commands import metrics as command
        case "doctor":
            from vm_iopolicy.cli.commands import doctor as command
        case "import":
            from vm_iopolicy.cli.commands import import_ as command
        case "tag":
            from vm_iopolicy.cli.commands import tag as command
        case "override":
            from vm_iopolicy.cli.commands import override as command
        case "pause":
            from vm_iopolicy.cli.commands import pause as command
        case "resume":
            from vm_iopolicy.cli.commands import resume as command
        case "calibrate":
            from vm_iopolicy.cli.commands import calibrate as command
        case "run":
            from vm_iopolicy.cli.commands import run as command
        case "volume":
            from vm_iopolicy.cli.commands import volume as command
        case "migrate":
            from vm_iopolicy.cli.commands import migrate as command
        case "hook":
            from vm_iopolicy.cli.commands import hook as command
        case "service":
            from vm_iopolicy.cli.commands import service as command
        case "worker":
            from vm_iopolicy.cli.commands import worker as command
        case "peer":
            from vm_iopolicy.cli.commands import peer as command
    return command


class _Parser(argparse.ArgumentParser):
    def _check_value(self, action: argparse.Action, value: Any) -> None:
        """Reject an unknown command. argparse's own message would list the internal ones too."""
        if action.dest == "verb" and value not in VERBS:
            listed = ", ".join(verb for verb in VERBS if verb not in INTERNAL_VERBS)
            self.error(f"there is no command {value!r}; the commands are: {listed}")
        super()._check_value(action, value)


def build_parser(verbs: list[str]) -> argparse.ArgumentParser:
    """Return a parser that lists every command, and knows the arguments of those in `verbs`."""
    parser = _Parser(
        prog="vm-iopolicy",
        description="Per-guest disk I/O policy for virtual machine hosts.",
        epilog="For the options of a command, run: vm-iopolicy COMMAND --help",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    parser.add_argument(
        "--config-dir",
        default=CONFIG_DIR,
        metavar="DIR",
        help="where the policy files are (default: %(default)s)",
    )
    parser.add_argument(
        "--state-dir",
        default=STATE_DIR,
        metavar="DIR",
        help="where records are kept (default: %(default)s)",
    )
    subparsers = parser.add_subparsers(dest="verb", metavar="COMMAND", required=True)
    for verb, summary in VERBS.items():
        # argparse lists a command only if it is given a help text.
        listing: dict[str, Any] = {} if verb in INTERNAL_VERBS else {"help": summary}
        subparser = subparsers.add_parser(verb, description=summary, allow_abbrev=False, **listing)
        if verb in verbs:
            command = _import_command(verb)
            command.configure(subparser)
            subparser.set_defaults(run=command.run)
    return parser


def parse(argv: list[str]) -> argparse.Namespace:
    parser = build_parser(argv)
    args, rest = parser.parse_known_args(argv)
    # argparse ends a list of operands at the first flag, so add the operands that follow a flag.
    lists = [vars(args)[name] for name in ("domains", "names", "disks") if name in args]
    if rest and (not lists or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    for operands in lists:
        operands.extend(rest)
    return args


def main(argv: list[str]) -> int:
    streams.prepare()
    try:
        try:
            args = parse(argv)
            status: int = args.run(args, Paths(args.config_dir, args.state_dir))
        finally:
            streams.flush()
    except Error as error:
        warn(str(error))
        return error.status
    except BrokenPipeError:
        return 141
    except OSError as error:
        warn(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        if isinstance(error, PermissionError) and os.geteuid():
            warn("hint: run it as root")
        return 1
    except UnicodeEncodeError as error:
        cause = f"{error.object[:200]!r} cannot be written in {error.encoding}"
        warn(f"{cause}\nhint: use a UTF-8 locale, and names in UTF-8")
        return 1
    except KeyboardInterrupt:
        return 130
    return status
