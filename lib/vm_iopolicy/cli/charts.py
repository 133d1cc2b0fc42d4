"""Draws values over time as bars of text, to fit a terminal."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

BLOCKS, ASCII_BLOCKS = " ▁▂▃▄▅▆▇█", " ...:::##"
LABEL_WIDTH = 7
MOST_COLUMNS, FEWEST_COLUMNS = 240, 10
HOUR, DAY = 3600, 86400
TICKS = (60, 300, 600, 1800, HOUR, 2 * HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR)
TICKS_IN_DAYS = (1, 2, 7, 14, 30, 60, 120)


class Chart(NamedTuple):
    """The charts of one report share their columns and their time axis."""

    since: int
    until: int
    step: int
    width: int  # Of the terminal.
    is_unicode: bool

    @property
    def columns(self) -> int:
        return max(FEWEST_COLUMNS, min(MOST_COLUMNS, self.width - LABEL_WIDTH - 2))

    def bars(
        self,
        values: Mapping[int, float],
        label: Callable[[float], str],
        height: int,
        top: float | None = None,
    ) -> list[str]:
        """A column shows the highest of its steps, so that no short peak is lost."""
        blocks, highest = BLOCKS if self.is_unicode else ASCII_BLOCKS, self._by_column(values)
        top = top or max(highest.values(), default=0)
        # The lowest bar tells a step with little or nothing from one that was not recorded.
        eighths = {
            n: max(1, round(8 * height * value / (top or 1))) for n, value in highest.items()
        }
        lines = []
        for row in reversed(range(height)):
            cells = (min(8, max(0, eighths.get(n, 0) - 8 * row)) for n in range(self.columns))
            text = label(top) if row == height - 1 else "" if row else "0"
            lines.append(
                f"{text:>{LABEL_WIDTH}} |{''.join(blocks[each] for each in cells)}".rstrip()
            )
        return lines

    def axis(self) -> str:
        """Return the local times of some columns. Each label begins with a mark beneath its own."""
        length = self.until - self.since
        spacings = [*TICKS, *(days * DAY for days in TICKS_IN_DAYS)]
        spacing = next((s for s in spacings if s * self.columns >= 9 * length), length)
        offset = time.localtime(self.since).tm_gmtoff
        line = ""
        for at in range(
            math.ceil((self.since + offset) / spacing) * spacing - offset, self.until, spacing
        ):
            moment = time.localtime(at)
            is_day = spacing >= DAY or not (moment.tm_hour or moment.tm_min)
            label = time.strftime("^%b %d" if is_day else "^%H:%M", moment)
            if len(line) <= (column := self._column(at)) <= self.columns - len(label):
                line = line.ljust(column) + label
        return (" " * (LABEL_WIDTH + 2) + line).rstrip()

    def _by_column(self, values: Mapping[int, float]) -> dict[int, float]:
        highest: dict[int, float] = {}
        for at, value in values.items():
            first = self._column(at)
            for column in range(first, max(first + 1, self._column(at + self.step))):
                highest[column] = max(value, highest.get(column, 0))
        return highest

    def _column(self, at: int) -> int:
        return (at - self.since) * self.columns // max(1, self.until - self.since)
