"""Formats rates, times and percentages in few characters, and picks the rates to show for a cap."""

from __future__ import annotations

ABSENT = "-"


def highest_rates(cap: dict[str, int]) -> tuple[int | None, int | None]:
    """Return a cap's IOPS and bandwidth. The kernel has one of each for reads and for writes."""
    iops = [rate for key, rate in cap.items() if key.endswith("iops")]
    bandwidths = [rate for key, rate in cap.items() if key.endswith("bandwidth")]
    return max(iops, default=None), max(bandwidths, default=None)


def amount(value: float | None, unit: str = "") -> str:
    """Format with a decimal prefix, such as 12k. A count of requests has none below 10,000."""
    if value is None:
        return ABSENT
    if value < (999.5 if unit else 9999.5):
        return f"{value:.1f}" if 0 < value < 9.95 and not unit else f"{value:.0f}{unit}"
    power = next((n for n in range(1, 4) if value < 999.5 * 1000**n), 4)
    return _short(value / 1000**power) + "kMGT"[power - 1] + unit


def duration(milliseconds: float | None) -> str:
    if milliseconds is None:
        return ABSENT
    if milliseconds < 0.9995:
        return f"{1000 * milliseconds:.0f}us"
    return (
        f"{_short(milliseconds)}ms" if milliseconds < 999.5 else f"{_short(milliseconds / 1000)}s"
    )


def _short(value: float) -> str:
    return f"{value:.1f}" if value < 9.95 else f"{value:.0f}"


def percent(value: float | None) -> str:
    return ABSENT if value is None else f"{value:.0f}%"
