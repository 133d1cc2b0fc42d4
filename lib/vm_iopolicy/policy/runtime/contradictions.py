"""Finds values that are valid on their own but contradict each other."""

from __future__ import annotations

from vm_iopolicy.policy import spelling
from vm_iopolicy.policy.runtime import limit_rates
from vm_iopolicy.policy.runtime.limit_rates import QEMU_MAXIMUM
from vm_iopolicy.policy.runtime.problems import InvalidCombination

TYPE_CHECKING = False
if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.entry import Entry

# Seconds. The kernel stores a burst as a time, which overflows at about 275.
LONGEST_NETWORK_BURST = 240


def check(entries: dict[str, Entry], complete: bool = True) -> None:
    """Raise InvalidCombination if the entries of one scope contradict each other.

    If not `complete`, a file with lower precedence may still add entries.
    """
    io_class, priority = entries.get("io.class"), entries.get("io.priority")
    if io_class and priority and io_class.value == "idle":
        raise _contradiction(
            "io.priority has no meaning with io.class idle",
            "write priority: null, or choose best-effort",
            priority,
            io_class,
        )
    aio, cache = entries.get("aio"), entries.get("cache")
    if aio and cache and aio.value == "native" and cache.value not in ("none", "directsync"):
        raise _contradiction(
            f"aio native needs direct I/O, and cache {cache.value} uses the host's page cache",
            "choose cache none or directsync, or aio threads or io_uring",
            aio,
            cache,
        )
    limit, burst = (entries.get(key) or entries.get(f"io.{key}") for key in ("limit", "burst"))
    if limit:
        _check_total_or_directions("limit", limit)
        _check_limit(limit)
    if burst and isinstance(burst.value, dict):  # An interface's burst is a size.
        _check_total_or_directions("burst", burst)
        _check_burst(burst, limit, complete)
    elif burst:
        for rate in filter(None, map(entries.get, ("egress", "ingress"))):
            if 8 * burst.value > LONGEST_NETWORK_BURST * rate.value:
                cause = f"the burst is more than {LONGEST_NETWORK_BURST} seconds of the rate"
                raise _contradiction(cause, "lower the burst, or raise the rate", burst, rate)
    if limit and (minimum := entries.get("io.minimum")):
        check_minimum(minimum, limit)


def check_minimum(minimum: Entry, limit: Entry) -> None:
    minimum_iops = minimum.value.get("iops", 0)
    for key, requests in limit_rates.as_iops(limit.value).items():
        if requests < minimum_iops:
            shown = f"{spelling.setting(key, limit.value[key])} {key}"
            cause = f"the minimum of {minimum_iops} iops is above the limit of {shown}"
            raise _contradiction(cause, "lower the minimum, or raise the limit", minimum, limit)


def _rate_keys(entry: Entry) -> list[str]:
    """Return the rates that a limit or burst has, whether fixed or per GiB."""
    return [*limit_rates.ceilings(entry.value), *entry.value.get("per_gib", ())]


def _check_limit(limit: Entry) -> None:
    if "request_size" in limit.value and not any("iops" in key for key in _rate_keys(limit)):
        raise _contradiction(
            "request_size has no effect without a limit on iops", "add iops", limit
        )
    for key, floor in limit.value.get("floor", {}).items():
        shown = f"the floor's {key}, {spelling.setting(key, floor)},"
        if key not in limit.value.get("per_gib", ()):
            hint = f"add {key} to per_gib; to reserve a rate for the guest, use io.minimum"
            raise _contradiction(f"{shown} has no effect without a rate per GiB", hint, limit)
        if floor > limit.value.get(key, floor):
            cause = f"{shown} is above its ceiling of {spelling.setting(key, limit.value[key])}"
            raise _contradiction(cause, "lower the floor, or raise the limit", limit)


def _check_total_or_directions(name: str, entry: Entry) -> None:
    for key in _rate_keys(entry):
        total = key.partition("_")[2]
        if total in _rate_keys(entry):
            raise _contradiction(
                f"a {name} cannot have both {total} and {key}",
                f"QEMU takes either {total}, or read_{total} and write_{total}",
                entry,
            )


def _check_burst(burst: Entry, limit: Entry | None, complete: bool) -> None:
    rates = {key: value for key, value in burst.value.items() if key != "for"}
    if not rates:
        raise _contradiction(
            "the burst names no rate", "add iops or bandwidth, or write null", burst
        )
    for key, value in rates.items():
        shown = f"the burst's {key}, {spelling.setting(key, value)},"
        if value * burst.value["for"] > QEMU_MAXIMUM:
            cause = f"{shown} times its length is above QEMU's maximum of 10^15"
            raise _contradiction(cause, "lower the rate, or shorten the burst", burst)
        if limit is None and not complete:
            continue
        if limit is None or key not in _rate_keys(limit):
            cause = f"{shown} has no limit on {key} to exceed"
            raise _contradiction(cause, f"add {key} to the limit", burst, limit)
        if key not in limit.value.get("per_gib", ()) and value < limit.value[key]:
            cause = f"{shown} is under its limit of {spelling.setting(key, limit.value[key])}"
            raise _contradiction(
                cause, "a burst is a higher rate, allowed for a while", burst, limit
            )


def _contradiction(cause: str, hint: str, *involved: Entry | None) -> InvalidCombination:
    entries = sorted((entry for entry in involved if entry), key=lambda entry: -entry.depth)
    highest = entries[0]
    for other in entries[1:]:
        if other.origin != highest.origin:
            cause += f" (see also {other.origin})"
    suspects = [entry.file["path"] for entry in entries]
    return InvalidCombination(
        InvalidCombination.CONTRADICTION, highest.problem(cause, hint), suspects
    )
