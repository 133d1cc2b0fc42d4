"""Finds the processes that do a guest's disk I/O in dom0: blkback's threads, and its QEMU.

blkback has one kernel thread for each ring, which is a request queue of one disk.
"""

from __future__ import annotations

from vm_iopolicy.host import kernel_files, processes
from vm_iopolicy.host.processes import Process

KTHREADD = 2
PF_KTHREAD = 0x00200000
LONGEST_PREFIX = 15

# A cache by pid. It has the prefix and process of a ring's thread, or None for another thread.
_known: dict[str, tuple[str, Process] | None] = {}


def prefix_of(domid: int, dev: str) -> str:
    """Return the prefix of a disk's threads. blkback names each of them PREFIX-RING."""
    before, found, after = dev.partition("/dev/")
    return f"{domid}.{after if found else before}"[:LONGEST_PREFIX]


def rings(rescan: bool = False) -> dict[str, list[Process]]:
    """Return blkback's threads by prefix.

    A pid that was not blkback's at the last call is skipped, although it may have been reused.
    With `rescan`, every process in /proc is read, which is slower but misses no thread.
    """
    global _known  # noqa: PLW0603
    children = (
        None if rescan else kernel_files.read_optional(f"/proc/{KTHREADD}/task/{KTHREADD}/children")
    )
    pids = children.split() if children else filter(str.isdigit, kernel_files.entries("/proc"))
    earlier = _known
    known: dict[str, tuple[str, Process] | None] = {}
    # The kernel's list can skip a thread while others end, so known rings are always looked up.
    for pid in {*pids, *(pid for pid, ring in earlier.items() if ring)}:
        if not rescan and earlier.get(pid, True) is None:
            known[pid] = None
        elif (thread := _kernel_thread(pid)) and thread[0] != "kthreadd":  # Not yet named.
            prefix, _, ring = thread[0].rpartition("-")
            is_ring = ring.isdigit() and prefix.partition(".")[0].isdigit()
            known[pid] = (prefix, thread[1]) if is_ring else None
    _known = known
    found: dict[str, list[Process]] = {}
    for prefix, process in sorted(filter(None, known.values())):
        found.setdefault(prefix, []).append(process)
    return found


def qemu_of(domid: int, pid: str | None) -> Process | None:
    """Return the domain's QEMU. `pid` comes from xenstore, which keeps it after QEMU has died."""
    process = processes.find(int(pid)) if pid and pid.isdigit() else None
    arguments = kernel_files.read_optional(f"/proc/{pid}/cmdline") if process else None
    return process if f"\0-xen-domid\0{domid}\0" in (arguments or "") else None


def _kernel_thread(pid: str) -> tuple[str, Process] | None:
    """Return the name and process of a kernel thread, or None for any other process.

    This checks the kernel thread flag, because any process can give itself any name.
    """
    name, _, rest = (kernel_files.read_optional(f"/proc/{pid}/stat") or "").rpartition(")")
    fields = rest.split()
    if not fields or fields[0] in "ZX" or int(fields[1]) != KTHREADD:
        return None
    if not int(fields[6]) & PF_KTHREAD:
        return None
    return name.partition("(")[2], Process(int(pid), int(fields[19]))
