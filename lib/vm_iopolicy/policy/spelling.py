"""Base units back to the forms that the files use. Exact, so that the text reads back the same."""

from __future__ import annotations

from vm_iopolicy import cpulist

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_DECIMAL = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_BINARY = {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}


def rate(bits_per_second: int) -> str:
    return _scaled(bits_per_second, _DECIMAL) + "bit/s"


def bandwidth(bytes_per_second: int) -> str:
    forms = _scaled(bytes_per_second, _DECIMAL), _scaled(bytes_per_second, {"": 1, **_BINARY})
    return min(forms, key=len) + "B/s"


def size(count: int) -> str:
    for unit, factor in (("G", 2**30), ("M", 2**20), ("K", 2**10), ("B", 1)):
        if count and count % factor == 0:
            return f"{count // factor}{unit}"
    return "0"


def setting(key: str, value: Any) -> str:
    """The value of any key, such as io.weight or limit, as a file would spell it."""
    name = key.rpartition(".")[2]
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, dict):
        return "{" + ", ".join(f"{k}: {setting(k, v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return cpulist.spell(value)
    if name.endswith("bandwidth"):
        return bandwidth(value)
    if name in ("egress", "ingress"):
        return rate(value)
    if name == "hugepages":
        return size(value) if value else "off"
    if name in ("read_ahead", "request_size"):
        return size(value)
    if name == "latency":
        return f"{value}us" if value % 1000 else f"{value // 1000}ms"
    return f"{value}s" if name == "for" else str(value)


def limit(rates: dict[str, Any]) -> str:
    """For a column of a report."""
    return " ".join(f"{key}={setting(key, value)}" for key, value in rates.items()) or "none"


def _scaled(number: int, prefixes: dict[str, int]) -> str:
    """With the largest prefix that needs no more than two decimals."""
    for prefix, factor in reversed(prefixes.items()):
        if number >= factor and number * 100 % factor == 0:
            whole, hundredths = divmod(number * 100 // factor, 100)
            return f"{whole}.{hundredths:02}".rstrip("0").rstrip(".") + prefix
    return str(number)
