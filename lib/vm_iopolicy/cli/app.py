"""Arguments in, exit status out. The only place where errors become messages."""

from __future__ import annotations

import argparse
import importlib
import os

from vm_iopolicy import __version__
from vm_iopolicy.cli import streams
from vm_iopolicy.cli.output import warn
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.paths import CONFIG_DIR, STATE_DIR, Paths

# Each verb is a module here with configure(parser) and run(args, paths).
VERBS = {
    "check": "validate the policy files, or a candidate for one",
    "render": "print a libvirt domain XML or an xl config with the policy applied",
    "explain": "show a domain's resolved policy, and where each value comes from",
    "plan": "show what apply would change",
    "apply": "put the policy in force",
    "revert": "put back what was there before, until the next apply",
    "status": "compare the policy with what the kernel and the hypervisor hold",
    "top": "watch each guest's I/O, and who is the noisy neighbour",
    "metrics": "print I/O counters and the state of settings, for Prometheus",
    "doctor": "check the installation, and advise on each guest",
    "import": "write policy files from the settings that guests have now",
    "override": "give a domain settings that outrank its files, for a time",
    "pause": "stop all repairs and refusals, without undoing anything",
    "resume": "end a pause",
    "calibrate": "measure a disk, so that weights hold on it",
    "run": "run a command of the host's as a member of a group",
    "volume": "make and manage two-tier disks, which can move to another host",
    "migrate": "move a guest and its local disks to another host",
    "hook": "what the installed libvirt hooks and Xen scripts call",
    "service": "what vm-iopolicy.service runs",
    "worker": "what migrate runs in a unit of its own",
    "peer": "what migrate runs on the other host",
}
MODULES = {"import": "import_"}


def build_parser(verbs: list[str]) -> argparse.ArgumentParser:
    """Only the modules of `verbs` are imported, so one command does not pay for the others."""
    parser = argparse.ArgumentParser(
        prog="vm-iopolicy",
        description="Per-guest disk I/O policy for virtual machine hosts.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    parser.add_argument("--config-dir", default=CONFIG_DIR, metavar="DIR", help="%(default)s")
    parser.add_argument("--state-dir", default=STATE_DIR, metavar="DIR", help="%(default)s")
    commands = parser.add_subparsers(dest="verb", metavar="COMMAND", required=True)
    for verb, summary in VERBS.items():
        command = commands.add_parser(verb, help=summary, description=summary, allow_abbrev=False)
        if verb in verbs:
            module = importlib.import_module(f"vm_iopolicy.cli.commands.{MODULES.get(verb, verb)}")
            module.configure(command)
            command.set_defaults(run=module.run)
    return parser


def parse(argv: list[str]) -> argparse.Namespace:
    parser = build_parser(argv)
    args, rest = parser.parse_known_args(argv)
    # argparse ends a list of operands at the first flag.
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
