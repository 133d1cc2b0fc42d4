"""`vm-iopolicy resume` ends a pause, and repairs what has drifted during it."""

from __future__ import annotations

import argparse

from vm_iopolicy.cli.change_runner import ChangeRunner
from vm_iopolicy.cli.output import print_json, warn
from vm_iopolicy.host import log
from vm_iopolicy.policy import store
from vm_iopolicy.state import pause
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.paths import Paths


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace, paths: Paths) -> int:
    from vm_iopolicy.hypervisors.inventory import Inventory

    was_paused = pause.current(paths) is not None
    pause.end(paths)
    if not was_paused:
        if args.json:
            print_json({"resumed": False})
        else:
            print("not paused")
        return 0
    log.emit("resumed", "the pause has ended")
    if not args.json:
        print("resumed", flush=True)
    # Unlike apply, this does not accept files that wait under `apply: manual`, or end a revert.
    policies = store.load(paths)
    try:
        inventory = Inventory.connect()
        domains = inventory.domains(policies.host)
    except Error as error:
        hint = "the service will apply the policy as soon as it can"
        raise Error(f"the pause has ended, but {error.message}", hint) from error
    for problem in policies.problems:
        warn(f"warning: {problem}")
    runner = ChangeRunner(paths, args.json)
    runner.change_host(policies, reverted=None)
    runner.change(domains, policies, reverted=None)
    inventory.tidy(policies, paths)
    return runner.finish(resumed=True, problems=list(map(str, policies.problems)))
