"""Base units back to the forms that the files use. Exact, so that the text reads back the same."""

from __future__ import annotations

from vm_iopolicy.util import cpulist
from vm_iopolicy.util.units import bandwidth, rate, size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

__all__ = ["bandwidth", "limit", "rate", "setting", "size"]


def setting(key: str, value: Any) -> str:
    """The value of any key, such as io.weight or limit, as a file would spell it."""
    name = key.rpartition(".")[2]
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, dict):
        return "{" + ", ".join(f"{k}: {setting(k, v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return cpulist.to_text(value)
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
