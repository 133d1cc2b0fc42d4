"""Values that are each valid and cannot hold together."""

from __future__ import annotations

from vm_iopolicy.policy import spelling
from vm_iopolicy.policy.problems import Fault

TYPE_CHECKING = False
if TYPE_CHECKING:
    from vm_iopolicy.policy.layering import Entry

# QEMU's THROTTLE_VALUE_MAX, which also bounds a burst's rate times its length.
QEMU_MAXIMUM = 10**15


def refuse(entries: dict[str, Entry], complete: bool = True) -> None:
    """`entries` are a domain's or a disk's. Unless `complete`, a lower file may add to them."""
    io_class, priority = entries.get("io.class"), entries.get("io.priority")
    if io_class and priority and io_class.value == "idle":
        raise _fault(
            "io.priority has no meaning with io.class idle",
            "write priority: null, or choose best-effort",
            priority,
            io_class,
        )
    aio, cache = entries.get("aio"), entries.get("cache")
    if aio and cache and aio.value == "native" and cache.value not in ("none", "directsync"):
        raise _fault(
            f"aio native needs direct I/O, and cache {cache.value} uses the host's page cache",
            "choose cache none or directsync, or aio threads or io_uring",
            aio,
            cache,
        )
    limit, burst = entries.get("limit"), entries.get("burst")
    if limit:
        _refuse_mixed_forms("limit", limit)
    if burst:
        _refuse_mixed_forms("burst", burst)
        _refuse_bad_burst(burst, limit, complete)


def _refuse_mixed_forms(name: str, entry: Entry) -> None:
    for key in entry.value:
        total = key.partition("_")[2]
        if total in entry.value:
            raise _fault(
                f"a {name} cannot have both {total} and {key}",
                f"QEMU takes either {total}, or read_{total} and write_{total}",
                entry,
            )


def _refuse_bad_burst(burst: Entry, limit: Entry | None, complete: bool) -> None:
    rates = {key: value for key, value in burst.value.items() if key != "for"}
    if not rates:
        raise _fault("the burst names no rate", "add iops or bandwidth, or write null", burst)
    for key, value in rates.items():
        shown = f"the burst's {key}, {spelling.setting(key, value)},"
        if value * burst.value["for"] > QEMU_MAXIMUM:
            cause = f"{shown} times its length is above QEMU's maximum of 10^15"
            raise _fault(cause, "lower the rate, or shorten the burst", burst)
        if limit is None and not complete:
            continue
        if limit is None or key not in limit.value:
            cause = f"{shown} has no limit on {key} to rise above"
            raise _fault(cause, f"add {key} to the limit", burst, limit)
        if value < limit.value[key]:
            cause = f"{shown} is under its limit of {spelling.setting(key, limit.value[key])}"
            raise _fault(cause, "a burst is a higher rate, allowed for a while", burst, limit)


def _fault(cause: str, hint: str, *involved: Entry | None) -> Fault:
    entries = sorted((entry for entry in involved if entry), key=lambda entry: -entry.depth)
    highest = entries[0]
    for other in entries[1:]:
        if other.origin != highest.origin:
            cause += f" (see also {other.origin})"
    culprits = [entry.file["path"] for entry in entries]
    return Fault(Fault.CONTRADICTION, highest.problem(cause, hint), culprits)
