"""Values that are each valid and cannot hold together."""

from __future__ import annotations

from vm_iopolicy.policy import spelling
from vm_iopolicy.policy.runtime import tiers
from vm_iopolicy.policy.runtime.problems import Fault
from vm_iopolicy.policy.runtime.tiers import QEMU_MAXIMUM

TYPE_CHECKING = False
if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.entry import Entry


def refuse(entries: dict[str, Entry], complete: bool = True) -> None:
    """`entries` are those of one scope. Unless `complete`, a lower file may add to them."""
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
    limit, burst = (entries.get(key) or entries.get(f"io.{key}") for key in ("limit", "burst"))
    if limit:
        _refuse_mixed_forms("limit", limit)
        _refuse_bad_tier(limit)
    if burst:
        _refuse_mixed_forms("burst", burst)
        _refuse_bad_burst(burst, limit, complete)
    if limit and (minimum := entries.get("io.minimum")):
        refuse_minimum_above(minimum, limit)


def refuse_minimum_above(minimum: Entry, limit: Entry) -> None:
    promised = minimum.value.get("iops", 0)
    for key, requests in tiers.small_requests(limit.value).items():
        if requests < promised:
            shown = f"{spelling.setting(key, limit.value[key])} {key}"
            cause = f"the minimum of {promised} iops is above the limit of {shown}"
            raise _fault(cause, "lower the minimum, or raise the limit", minimum, limit)


def _limited(entry: Entry) -> list[str]:
    return [*tiers.ceilings(entry.value), *entry.value.get("per_gib", ())]


def _refuse_bad_tier(limit: Entry) -> None:
    if "request_size" in limit.value and not any("iops" in key for key in _limited(limit)):
        raise _fault("request_size has no limit on requests to count for", "add iops", limit)
    for key, floor in limit.value.get("floor", {}).items():
        shown = f"the floor's {key}, {spelling.setting(key, floor)},"
        if key not in limit.value.get("per_gib", ()):
            hint = f"add {key} to per_gib; what a guest is sure to get is io.minimum"
            raise _fault(f"{shown} has no rate per GiB to hold up", hint, limit)
        if floor > limit.value.get(key, floor):
            cause = f"{shown} is above its ceiling of {spelling.setting(key, limit.value[key])}"
            raise _fault(cause, "lower the floor, or raise the limit", limit)


def _refuse_mixed_forms(name: str, entry: Entry) -> None:
    for key in _limited(entry):
        total = key.partition("_")[2]
        if total in _limited(entry):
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
        if limit is None or key not in _limited(limit):
            cause = f"{shown} has no limit on {key} to rise above"
            raise _fault(cause, f"add {key} to the limit", burst, limit)
        if key not in limit.value.get("per_gib", ()) and value < limit.value[key]:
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
