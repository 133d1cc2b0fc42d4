"""Two-tier volumes, iSCSI, and moving guests with their disks."""

MIB = 1 << 20


def spell_size(size: float) -> str:
    for shift, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB")):
        if size >= 1 << shift:
            return f"{size / (1 << shift):.1f}".removesuffix(".0") + f" {unit}"
    return f"{size / 1024:.0f} KiB"


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
