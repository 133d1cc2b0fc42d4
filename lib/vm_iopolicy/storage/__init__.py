"""Two-tier volumes, iSCSI, and moving guests with their disks."""

from vm_iopolicy.units import MIB, spell_size

__all__ = ["MIB", "round_up", "spell_size"]


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
