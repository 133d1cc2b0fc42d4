"""`vm-iopolicy check` validates the policy files, or one file before it is installed."""

from __future__ import annotations

import argparse
import os
import sys

from vm_iopolicy.cli.output import print_json, printable, warn
from vm_iopolicy.host import cpus
from vm_iopolicy.policy.compile import check, sources
from vm_iopolicy.policy.runtime import config_files
from vm_iopolicy.policy.runtime.problems import Invalid, Problem
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        metavar="FILE",
        help="a file to check as if it were installed, or - for standard input "
        "(default: the installed files)",
    )
    parser.add_argument(
        "--as",
        dest="place",
        metavar="PATH",
        help="where FILE would be installed, such as domains.d/db1.yaml",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(usage_error=parser.error)


def run(args: argparse.Namespace, paths: Paths) -> int:
    if args.file is not None:
        place = _place(paths.config, args.file, args.place)
        found = check.of_candidate(paths.config, place, _read(args.file, place), cpus.online())
        for problem in found.errors + found.warnings:
            if problem.path == place and args.file != "-":
                problem.path = args.file
    elif args.place is not None:
        args.usage_error("--as needs a FILE")
    else:
        found = check.of_directory(paths.config, cpus.online())
    if args.json:
        print_json(
            {
                "valid": not found.errors,
                "files": found.paths,
                "errors": [problem.report() for problem in found.errors],
                "warnings": [problem.report() for problem in found.warnings],
            }
        )
    else:
        _print(found, args.file)
    return 1 if found.errors else 0


def _print(found: check.CheckResult, candidate: str | None) -> None:
    for problem in found.warnings:
        warn(f"warning: {problem}")
    for problem in found.errors:
        warn(str(problem))
    if found.errors:
        return
    count = len(found.paths)
    if candidate is not None:
        print(printable(f"{candidate} is valid as {found.paths[0]}"))
    else:
        print("1 file is valid" if count == 1 else f"{count} files are valid")


def _place(config: str, file: str, wanted: str | None) -> str:
    """Return the path in the configuration directory at which the file is to be checked."""
    if wanted is not None:
        place = check.place(config, wanted)
    else:
        name = os.path.basename(file)
        place = check.place(config, os.path.abspath(file))
        place = place or check.place(config, os.path.join(config_files.DOMAINS, name))
    if not place:
        raise Refused(
            f"no policy is read from a path like {wanted or file}",
            "give --as with host.yaml, rules.d/NAME.json, "
            "or NAME.yaml in domains.d, profiles.d or groups.d",
        )
    return place


def _read(file: str, place: str) -> str | Problem:
    try:
        if file == "-":
            return sources.decode(place, sys.stdin.buffer.read(sources.MAX_BYTES + 1))
        return sources.read(file)
    except Invalid as error:
        error.problems[0].path = place
        return error.problems[0]
