"""Reports the keys of a policy that a hypervisor's driver does not act on.

Without these findings such a key would be ignored silently, even in a strict policy.
"""

from __future__ import annotations

from vm_iopolicy.engine.findings import NOT_APPLICABLE, UNENFORCEABLE, Finding
from vm_iopolicy.policy import spelling
from vm_iopolicy.policy.runtime.setting_table import CONTROL_KEYS, ROWS, Hypervisor, NotApplicable
from vm_iopolicy.util.light_typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping

    from vm_iopolicy.policy.runtime.resolved import Policy

UNSUPPORTED = {
    "libvirt": "vm-iopolicy does not support this key under libvirt",
    "xen": "vm-iopolicy does not support this key on Xen",
}


def of_domain(hypervisor: Hypervisor, policy: Policy, nics: list[list[str]]) -> Iterator[Finding]:
    """Check every key but those of the disks. `nics` has all the names of each interface."""
    for (section, selector), entries in policy.scopes.items():
        if section not in ("disks", "network"):
            prefix = f"{section}.{selector}." if section else ""
            values = {key: e.value for key, e in entries.items() if key not in CONTROL_KEYS}
            yield from _check(hypervisor, prefix, prefix, values)
    if group := policy.settings.get("group"):
        values = {
            key.removeprefix("io."): value
            for _, _, key, value, _ in policy.group_layers(group)[0]["assignments"]
            if value is not None
        }
        yield from _check(hypervisor, "group.", "group.", values)
    for names in nics:
        yield from _check(hypervisor, "network.NIC.", f"network.{names[0]}.", policy.nic(names))


def of_disk(hypervisor: Hypervisor, disk: str, settings: Mapping[str, Any]) -> Iterator[Finding]:
    return _check(hypervisor, "disks.DISK.", f"disks.{disk}.", settings)


def _check(
    hypervisor: Hypervisor, table_prefix: str, prefix: str, values: Mapping[str, Any]
) -> Iterator[Finding]:
    """A key has `table_prefix` before its name in the table, and `prefix` in its finding."""

    def unsupported(name: str, value: Any) -> Finding:
        wanted = spelling.setting(name, value)
        return Finding(prefix + name, wanted, UNENFORCEABLE, UNSUPPORTED[hypervisor])

    for name, value in values.items():
        row = ROWS.get(table_prefix + name)
        if not (row and (support := row.on(hypervisor))):
            yield unsupported(name, value)
        elif isinstance(support, NotApplicable):
            wanted = spelling.setting(name, value)
            yield Finding(prefix + name, wanted, NOT_APPLICABLE, support.reason)
        elif isinstance(value, dict):
            for member, member_value in _members(value):
                if member not in row.members:
                    yield unsupported(f"{name}.{member}", member_value)


def _members(mapping: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the values at any depth, with names such as per_gib.iops."""
    for name, value in mapping.items():
        if isinstance(value, dict):
            yield from ((f"{name}.{inner}", leaf) for inner, leaf in _members(value))
        else:
            yield name, value
