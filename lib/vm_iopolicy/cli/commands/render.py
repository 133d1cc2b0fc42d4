"""`vm-iopolicy render` prints a libvirt domain XML or an xl config with the policy applied."""

from __future__ import annotations

import argparse
import sys

from vm_iopolicy.cli.output import warn
from vm_iopolicy.engine.findings import UNENFORCEABLE
from vm_iopolicy.hypervisors.libvirt import guest_description
from vm_iopolicy.hypervisors.libvirt.settings import limits, render
from vm_iopolicy.hypervisors.libvirt.xml import tags, validation
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.policy import store
from vm_iopolicy.policy.runtime.domain_id import DomainId
from vm_iopolicy.policy.runtime.resolved import Policy
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths

LARGEST = 10 << 20  # The largest XML that libvirt accepts.


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", help="a domain's XML or xl config, or - for standard input"
    )


def run(args: argparse.Namespace, paths: Paths) -> int:
    origin = "standard input" if args.file == "-" else args.file
    with open(0 if args.file == "-" else args.file, "rb") as file:
        source = file.read(LARGEST + 1)
    if len(source) > LARGEST:
        raise Refused(f"{origin}: larger than {LARGEST >> 20} MiB")
    start = source.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1]
    if not start:
        raise Refused(f"{origin}: is empty", "expected a libvirt domain's XML, or an xl config")
    # XML that was pasted from a web page or a terminal may start with a line of other text.
    is_xml = start == b"<" or b"\n<domain" in source
    sys.stdout.buffer.write((_xml if is_xml else _xl_config)(source, origin, paths))
    return 0


def _xl_config(source: bytes, origin: str, paths: Paths) -> bytes:
    from vm_iopolicy.hypervisors.xen import render_config
    from vm_iopolicy.hypervisors.xen.xl import config, tags_comment

    found = config.Config(config.decode(source), origin)
    if not found.name:
        raise Refused(f"{origin}: the config has no name=")
    policies = store.preview(paths)
    policy = policies.resolve(DomainId(found.name, found.uuid, lambda: tags_comment.read(found)))
    revision = render_config.Revision(found, policy, here=False)
    if revision.obstacle:
        raise revision.obstacle
    unmet = [
        f"disks.{disk}.{requirement.key} is {requirement.state}: {requirement.reason}"
        for disk, required in revision.required.items()
        for requirement in required
        if requirement.state == UNENFORCEABLE
    ]
    unmet += [
        f"{found.place(found.starts[key])}: xl ignores {key}, which is not a [list]"
        for key in ("disk", "vif")
        if found.string(key) is not None
    ]
    if policy:
        disks, nics = revision.base.disks, revision.base.nics
        unmet += policy.device_warnings([d.name for d in disks], [nic.names for nic in nics])
    _warn(policies, unmet + revision.warnings, None if policy else found.name)
    return config.encode(revision.text)


def _xml(source: bytes, origin: str, paths: Paths) -> bytes:
    definition = Definition(source, origin)
    validation.check(definition)
    policies = store.preview(paths)
    policy = policies.resolve(
        DomainId(definition.name, definition.uuid, lambda: tags.in_domain(source))
    )
    revision = render.revise(definition, policy, policies.host, render.ANYWHERE)

    required = revision.required
    unmet = [
        f"{s.key} is {s.state}: {s.reason}" for s in required.settings if s.state == UNENFORCEABLE
    ]
    # The XML may be meant for another host, so what this host lacks causes only a warning.
    warnings = [*unmet, *required.refusals, *required.warnings]
    warnings += _left_out(definition, policy) if policy else []
    _warn(policies, warnings, None if policy else definition.name)
    if revision.alters(definition):
        revision.write_to(definition)
        return definition.xml().encode()
    return source


def _left_out(definition: Definition, policy: Policy) -> list[str]:
    nics = [guest_description.nic_names(*each) for each in definition.nics.items()]
    found = policy.device_warnings(list(definition.disks), nics)
    has_shared_limit = policy.settings.get("io", {}).get("limit")
    if has_shared_limit and not limits.qemu_enforces_io_limit(definition, policy):
        found.append(
            "io.limit is not in the XML, because the disks cannot share one throttle; "
            "the host's kernel enforces it instead, but only on local disks"
        )
    return found


def _warn(policies: store.PolicySet, warnings: list[str], unmatched: str | None) -> None:
    for problem in policies.problems:
        warn(str(problem))
    for warning in warnings:
        warn(f"warning: {warning}")
    if unmatched:
        shown = unmatched if unmatched == unmatched.strip() else repr(unmatched)
        warn(f"warning: no policy matches {shown}")
