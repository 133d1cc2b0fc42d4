"""Changes one rate inside a limit for an override, without loosening any of the other rates."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Limit = dict[str, Any]

# Separates a limit or burst from the keys inside it in an assignment: io.limit/per_gib/iops.
INSIDE = "/"
DIRECTIONS = {total: (f"read_{total}", f"write_{total}") for total in ("iops", "bandwidth")}


def with_value(limit: Limit, route: list[str], value: Any) -> Limit:
    """Return a copy of the limit with the value at `route` set. A value of None removes it."""
    key, *deeper = route
    inner = (with_value(limit.get(key, {}), deeper, value) or None) if deeper else value
    return {name: item for name, item in sorted({**limit, key: inner}.items()) if item is not None}


def with_rate(limit: Limit, key: str, rate: int, may_raise: bool) -> Limit:
    """Return a copy of the limit in which `key` is at most `rate`.

    A limit has either a total, such as iops, or a rate for each direction, such as read_iops. So
    the limit may have to be converted from one form to the other.
    """
    total = total_of(key)
    directions = DIRECTIONS[total]
    if key == total:
        if any(_is_tighter(limit, direction, rate) for direction in directions):
            for direction in directions:
                limit = _lower(limit, direction, rate, may_raise=False)
            return limit
        limit = {name: value for name, value in limit.items() if name not in directions}
    elif limit.get(total, rate + 1) <= rate:
        return limit
    else:
        limit = _by_direction(limit, total)
    return _lower(limit, key, rate, may_raise)


def burst_without(burst: dict[str, int], key: str) -> dict[str, int] | None:
    """Return the burst without the rates that could exceed a limit on `key`, or None if empty."""
    kept = {name: value for name, value in burst.items() if total_of(name) != total_of(key)}
    return kept if kept.keys() - {"for"} else None


def is_rate(key: str) -> bool:
    return total_of(key) in DIRECTIONS


def total_of(key: str) -> str:
    """Return the key for both directions: iops for read_iops."""
    return key.rpartition("_")[2]


def _is_tighter(limit: Limit, key: str, rate: int) -> bool:
    return key in limit.get("per_gib", ()) or limit.get(key, rate) < rate


def _lower(limit: Limit, key: str, rate: int, may_raise: bool) -> Limit:
    ceiling = rate if may_raise else min(rate, limit.get(key, rate))
    if limit.get("floor", {}).get(key, 0) > ceiling:
        limit = with_value(limit, ["floor", key], ceiling)
    return with_value(limit, [key], ceiling)


def _by_direction(limit: Limit, total: str) -> Limit:
    return {
        name: _by_direction(value, total) if isinstance(value, dict) else value
        for key, value in limit.items()
        for name in (DIRECTIONS[total] if key == total else [key])
    }
