"""Formats values in base units as a policy file would write them.

Nothing is rounded, so parsing the text gives the same value again.
"""

from __future__ import annotations

from vm_iopolicy.util import cpulist
from vm_iopolicy.util.units import bandwidth, rate, size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

__all__ = ["bandwidth", "limit", "rate", "setting", "size"]


def setting(key: str, value: Any) -> str:
    """Format the value of any key, such as io.weight or limit."""
    name = key.rpartition(".")[2]
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, dict):
        return "{" + ", ".join(f"{k}: {setting(k, v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return cpulist.to_text(value)
    if name.endswith("bandwidth"):
        return bandwidth(value)
    if name in ("egress", "ingress", "peak"):
        return rate(value)
    if name == "hugepages":
        return size(value) if value else "off"
    if name in ("read_ahead", "request_size", "burst"):
        return size(value)
    if name == "latency":
        return f"{value}us" if value % 1000 else f"{value // 1000}ms"
    return f"{value}s" if name == "for" else str(value)


def limit(rates: dict[str, Any]) -> str:
    """Format a limit for a column of a report, as in `iops=500 bandwidth=1MB/s`."""
    return " ".join(f"{key}={setting(key, value)}" for key, value in rates.items()) or "none"
