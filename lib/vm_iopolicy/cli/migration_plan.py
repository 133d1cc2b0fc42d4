"""Plans migrations: checks whether guests can move, and whether the destinations can take them all.

`migrate --all` follows the plan, and `migrate --dry-run` prints it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any

from vm_iopolicy.cli import migration_progress
from vm_iopolicy.cli.output import print_json, printable
from vm_iopolicy.hypervisors import detect
from vm_iopolicy.migration import PLAIN, decision, image, placement, preflight
from vm_iopolicy.migration.images.disk_users import DiskUsers
from vm_iopolicy.migration.options import Options
from vm_iopolicy.migration.proposal import Proposal
from vm_iopolicy.migration.transport import PeerConnection
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths
from vm_iopolicy.util.units import round_size

METHODS = {
    image.COPIED: "is copied to {target}, and compared",
    image.MIRRORED: "is copied to {target} and compared, while the guest's writes go to both",
    image.BY_QEMU: "is copied to {target} by QEMU, and compared",
    image.WITH_MEMORY: "moves with the guest's memory",
    image.PRESENT: "is not copied, since {target} has the same content",
    image.SHARED: "is not copied, since both hosts share it",
}


def show_plan(paths: Paths, names: list[str] | None, choices: list[Options], as_json: bool) -> int:
    proposals, shortages = propose(paths, names, choices, set())
    shortages = [] if names else shortages
    plans = list(map(_plan, proposals))
    if as_json:
        print_json({"plans": plans, "shortages": shortages})
    else:
        lines = [line for proposal in proposals for line in _lines(proposal)]
        lines += [f"for all of the guests together, {shortage}" for shortage in shortages]
        print(printable("\n".join(lines) or "this host has no guests"))
    return Refused.status if shortages or any(proposal.reasons for proposal in proposals) else 0


def propose(
    paths: Paths, names: list[str] | None, choices: list[Options], done: set[str]
) -> placement.Placement:
    """`choices` has the options for each destination. Without names, all guests are placed."""
    with ExitStack() as stack:
        peers = [(stack.enter_context(closing(PeerConnection(o.host))), o) for o in choices]
        driver = detect.connect_for_migration(paths)
        if not names:
            for connection, _ in peers:
                connection.hello()
            names = [name for name in driver.names() if name not in done]
        users = DiskUsers(driver)
        placed = placement.place(
            [[preflight.propose(paths, driver, c, n, o, users) for c, o in peers] for n in names]
        )
    # An earlier run may have moved the guests that used a mapping.
    if not done:
        preflight.refuse_unused_mappings(placed.proposals)
    return placed


def _plan(proposal: Proposal) -> dict[str, Any]:
    return {
        "domain": proposal.guest.name,
        "host": proposal.options.host,
        "mode": proposal.mode,
        "state": proposal.guest.state,
        "disk_bytes": proposal.used,
        "memory_bytes": proposal.guest.memory,
        "volumes": _volumes(proposal),
        "images": [
            {"source": each.source, "target": each.target, "method": each.method}
            for each in proposal.images
        ],
        "policy": _policy_origin(proposal),
        "steps": decision.route(proposal.mode, proposal.uses_copier, proposal.is_mirrored),
        "warnings": proposal.warnings,
        "reasons": list(dict.fromkeys(proposal.reasons)),
    }


def _volumes(proposal: Proposal) -> dict[str, str]:
    """Return the new VG/LV for the old one of each LV that is copied."""
    if not proposal.uses_copier:
        return dict(zip(proposal.source_volumes, proposal.destination_volumes, strict=True))
    return {i.volume: i.target_volume for i in proposal.images if i.volume and i.target_volume}


def _policy_origin(proposal: Proposal) -> str:
    if proposal.reply.get("own_policy"):
        return "the destination's own"
    return "travels with the guest" if proposal.policy else "none"


def _lines(proposal: Proposal) -> list[str]:
    warnings = [f"  warning: {warning}" for warning in proposal.warnings]
    if proposal.reasons:
        return [str(proposal.refusal()), *warnings]
    plan, options = _plan(proposal), proposal.options
    fate = "zeroed and deleted last" if options.wipe_source else "deleted last"
    return [
        f"{plan['domain']}, which is {plan['state']}, can move to {plan['host']} "
        f"({proposal.reply['address']}):",
        *(f"  {line}" for line in _disk_lines(proposal)),
        f"  its policy: {plan['policy']}",
        f"  the old copy is {'kept' if options.keep_source else fate}",
        *(f"  {n}. {migration_progress.describe(step)}" for n, step in enumerate(plan["steps"], 1)),
        *warnings,
    ]


def _disk_lines(proposal: Proposal) -> Iterator[str]:
    if not proposal.uses_copier:
        yield from (f"{old} becomes {new}" for old, new in _volumes(proposal).items())
        if proposal.mode == PLAIN:
            yield f"QEMU copies, with no comparison, {round_size(proposal.used)} of disks"
        else:
            yield f"LVM copies every extent, used or not, of {round_size(proposal.used)} of disks"
        return
    for each in proposal.images:
        stays = "; it also stays here" if each.method == image.COPIED and not each.is_own else ""
        yield f"{each.source} {METHODS[each.method].format(target=each.target)}{stays}"
    yield "everything is encrypted" if proposal.options.encrypt else "nothing is encrypted"
