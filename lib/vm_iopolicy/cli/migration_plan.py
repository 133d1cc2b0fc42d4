"""Plans migrations: checks whether guests can move, and whether the destination can take them all.

`migrate --all` follows the plan, and `migrate --dry-run` prints it.
"""

from __future__ import annotations

from collections import Counter
from contextlib import closing
from typing import Any

from vm_iopolicy.cli import migration_progress
from vm_iopolicy.cli.output import print_json, printable
from vm_iopolicy.hypervisors import detect, migration_driver
from vm_iopolicy.migration import PLAIN, decision, preflight
from vm_iopolicy.migration.options import Options
from vm_iopolicy.migration.preflight import Proposal
from vm_iopolicy.migration.transport import PeerConnection
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths
from vm_iopolicy.util.units import round_size


def show_plan(paths: Paths, names: list[str] | None, options: Options, as_json: bool) -> int:
    proposals = propose(paths, names, options, set())
    shortages = [] if names else find_shortages(proposals)
    plans = list(map(_plan, proposals))
    if as_json:
        print_json({"plans": plans, "shortages": shortages})
    else:
        lines = [line for proposal in proposals for line in _lines(proposal)]
        lines += [f"for all of the guests together, {shortage}" for shortage in shortages]
        print(printable("\n".join(lines) or "this host has no guests"))
    return Refused.status if shortages or any(proposal.reasons for proposal in proposals) else 0


def propose(
    paths: Paths, names: list[str] | None, options: Options, done: set[str]
) -> list[Proposal]:
    with closing(PeerConnection(options.host)) as connection:
        driver = detect.connect_for_migration(paths)
        if not names:
            connection.hello()
            names = [name for name in driver.names() if name not in done]
        return [preflight.propose(paths, driver, connection, name, options) for name in names]


def find_shortages(proposals: list[Proposal]) -> list[str]:
    """Return what the destination lacks to take all of these guests together."""
    answered = [proposal for proposal in proposals if proposal.reply]
    space: Counter[str] = Counter()
    free: dict[str, int] = {}
    for proposal in answered:
        space.update(proposal.reply["needs"])
        free |= proposal.reply["free"]
    found = [
        f"{round_size(size)} is needed, and {name} has {round_size(free[name])} free"
        for name, size in space.items()
        if size > free[name]
    ]
    memory = sum(
        proposal.guest.memory
        for proposal in answered
        if proposal.guest.state != migration_driver.OFF
    )
    spare = max((proposal.reply["memory"] for proposal in answered), default=0)
    if memory > spare:
        found.append(f"{round_size(memory)} of memory is needed, and {round_size(spare)} is spare")
    return found


def _plan(proposal: Proposal) -> dict[str, Any]:
    return {
        "domain": proposal.guest.name,
        "host": proposal.options.host,
        "mode": proposal.mode,
        "state": proposal.guest.state,
        "disk_bytes": proposal.used,
        "memory_bytes": proposal.guest.memory,
        "volumes": dict(zip(proposal.source_volumes, proposal.destination_volumes, strict=True)),
        "policy": _policy_origin(proposal),
        "steps": decision.route(proposal.mode),
        "warnings": proposal.warnings,
        "reasons": list(dict.fromkeys(proposal.reasons)),
    }


def _policy_origin(proposal: Proposal) -> str:
    if proposal.reply.get("own_policy"):
        return "the destination's own"
    return "travels with the guest" if proposal.policy else "none"


def _lines(proposal: Proposal) -> list[str]:
    warnings = [f"  warning: {warning}" for warning in proposal.warnings]
    if proposal.reasons:
        return [str(proposal.refusal()), *warnings]
    plan = _plan(proposal)
    how = (
        "QEMU copies, with no comparison,"
        if proposal.mode == PLAIN
        else "LVM copies every extent, used or not, of"
    )
    return [
        f"{plan['domain']}, which is {plan['state']}, can move to {plan['host']} "
        f"({proposal.reply['address']}):",
        *(f"  {old} becomes {new}" for old, new in plan["volumes"].items()),
        f"  {how} {round_size(proposal.used)} of disks",
        f"  its policy: {plan['policy']}",
        f"  the old copy is {'kept' if proposal.options.keep_source else 'deleted last'}",
        *(f"  {n}. {migration_progress.describe(step)}" for n, step in enumerate(plan["steps"], 1)),
        *warnings,
    ]
