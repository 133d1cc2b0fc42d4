"""Finds LVM's thin pools, and tells how full they and their volumes are."""

from __future__ import annotations

from vm_iopolicy.storage.lvm import HOST, Volume


def find(full_name: str, present: list[Volume]) -> Volume | None:
    return next((v for v in present if (v.full_name, v.attributes[0]) == (full_name, "t")), None)


def zeroing_problem(pool: Volume) -> str | None:
    if pool.zeroes_new_blocks:
        return None
    return (
        f"the thin pool {pool.full_name} does not zero new blocks, so the guest may read old data "
        f"in place of zeros; run: lvchange --zero y {pool.full_name}"
    )


def free(full_name: str) -> int:
    size, used = _usage(full_name)
    return size - used


def allocated(volume: Volume) -> int:
    """Return the bytes that the volume takes up. Only a thin one can take less than its size."""
    return _usage(volume.full_name)[1] if volume.pool else volume.size


def _usage(full_name: str) -> tuple[int, int]:
    """Return the size of a thin pool or volume, and the bytes that are in use."""
    (row,) = HOST.report("lv", "lv_size,data_percent", full_name)
    if not row["data_percent"]:
        HOST.run("lvchange", "--activate=y", full_name)
        (row,) = HOST.report("lv", "lv_size,data_percent", full_name)
    size = int(row["lv_size"])
    return size, round(size * float(row["data_percent"].replace(",", ".") or 0) / 100)
