"""vm-iopolicy render"""

from __future__ import annotations

import argparse
import sys

from vm_iopolicy.cli.output import warn
from vm_iopolicy.engine.findings import UNENFORCEABLE
from vm_iopolicy.errors import Refused
from vm_iopolicy.hypervisors.libvirt import render
from vm_iopolicy.hypervisors.libvirt.definition import Definition
from vm_iopolicy.paths import Paths
from vm_iopolicy.policy import store

LARGEST = 10 << 20  # What libvirt takes.


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a domain's XML, or - for standard input")


def run(args: argparse.Namespace, paths: Paths) -> int:
    origin = "standard input" if args.file == "-" else args.file
    with open(0 if args.file == "-" else args.file, "rb") as file:
        source = file.read(LARGEST + 1)
    if len(source) > LARGEST:
        raise Refused(f"{origin}: larger than {LARGEST >> 20} MiB")
    definition = Definition(source, origin)
    if not definition.name:
        raise Refused(f"{origin}: the domain has no <name>")
    policies = store.preview(paths)
    policy = policies.resolve(definition.name, definition.uuid)
    revision = render.revise(definition, policy, policies.host, render.ANYWHERE)

    for problem in policies.problems:
        warn(str(problem))
    wishes = revision.wishes
    unmet = [
        f"{s.key} is {s.state}: {s.reason}" for s in wishes.settings if s.state == UNENFORCEABLE
    ]
    # The XML may be meant for another host, so what this one lacks is only a warning.
    for warning in (*unmet, *wishes.refusals, *wishes.warnings):
        warn(f"warning: {warning}")
    if not policy:
        warn(f"warning: no policy matches {definition.name}")
    if revision.alters(definition):
        revision.write_to(definition)
        source = definition.xml().encode()
    sys.stdout.buffer.write(source)
    return 0
