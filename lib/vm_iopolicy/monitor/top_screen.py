"""Shows `top` full-screen. A thread takes the samples, so a stuck guest never delays a key."""

from __future__ import annotations

import os
import re
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from rich.console import Console
from rich.control import Control
from rich.text import Text

from vm_iopolicy.monitor import top_tables
from vm_iopolicy.monitor.top_tables import Tables
from vm_iopolicy.util.threads import in_background

TICK = 0.1
KEY = re.compile(r"\x1b[\[O][0-9;]*.|.", re.DOTALL)
TO_THE_END = 1 << 20
# How far each key scrolls, in lines or in pages.
LINES = {"j": 1, "\x1b[B": 1, "\x1bOB": 1, "k": -1, "\x1b[A": -1, "\x1bOA": -1}
LINES |= dict.fromkeys(("g", "\x1b[H", "\x1bOH", "\x1b[1~"), -TO_THE_END)
LINES |= dict.fromkeys(("G", "\x1b[F", "\x1bOF", "\x1b[4~"), TO_THE_END)
PAGES = {" ": 1, "\x1b[6~": 1, "b": -1, "\x1b[5~": -1}
SIGNALS = (signal.SIGTSTP, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class ScrollView:
    """The latest tables, and how far they are scrolled."""

    def __init__(self) -> None:
        self.tables: Tables | None = None
        self.time = ""
        self._first = 0
        self._page = 1

    def press(self, key: str) -> None:
        self._first = max(0, self._first + LINES.get(key, 0) + PAGES.get(key, 0) * self._page)

    def lines(self, width: int, height: int) -> list[Text]:
        if not self.tables:
            return [Text("measuring; q quits")]
        disks, datastores, guests, notes, titles = self.tables
        # In a terminal with few lines, the guests get at least half of them.
        quarter = height // 4
        above: list[Text] = []
        room = height // 6 - 1 if disks and datastores else quarter - 1
        for heads, listed in ((top_tables.DISKS, disks), (top_tables.DATASTORES, datastores)):
            if listed and room > 0:
                above += [*top_tables.fitted(heads, listed[:room], width), Text()]
        if len(notes) > (most := max(1, quarter - 1)):
            notes = [*notes[: most - 1], f"({len(notes) - most} more) {notes[most - 1]}"]
        heading, *rows = top_tables.fitted(titles, guests, width) or [Text()]
        self._page = max(1, height - len(above) - len(notes) - 2)
        self._first = max(0, min(self._first, len(rows) - self._page))
        shown = rows[self._first : self._first + self._page]
        status = f"{self.time}  q quits"
        if len(shown) < len(rows):
            status += f"  {self._first + 1}-{self._first + len(shown)} of {len(rows)}, j/k scroll"
        below = [Text(note, "yellow") for note in notes]
        return [Text(status, "bold"), *above, heading, *shown, *below][:height]


def show(console: Console, reports: Iterator[Tables]) -> int:
    """Display the reports until the user quits or a signal arrives. Return the exit status."""
    view, caught = ScrollView(), list[int]()
    earlier = {n: signal.signal(n, lambda number, _: caught.append(number)) for n in SIGNALS}
    try:
        next_report = in_background(next, reports)
        while True:
            with ExitStack() as stack:
                keyboard = _take_keyboard(stack)
                screen, drawn = stack.enter_context(console.screen()), None
                while not caught:
                    if next_report.done():
                        view.tables, view.time = next_report.result(), time.strftime("%H:%M:%S")
                        next_report, drawn = in_background(next, reports), None
                    if drawn != (size := console.size):
                        text = Text("\n", no_wrap=True, overflow="crop", end="")
                        console.control(Control.home())
                        screen.update(text.join(view.lines(*size)))
                        drawn = size
                    for key in _keys(keyboard):
                        if key in "qQ":
                            return 0
                        view.press(key)
                        drawn = None
            if (number := caught.pop()) != signal.SIGTSTP:
                return 128 + number
            # After Ctrl-Z the terminal has been restored. Stop until the shell resumes us.
            os.kill(os.getpid(), signal.SIGSTOP)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _take_keyboard(stack: ExitStack) -> int | None:
    if not (sys.stdin and sys.stdin.isatty()):
        return None
    keyboard = sys.stdin.fileno()
    settings = termios.tcgetattr(keyboard)

    def restore() -> None:
        with suppress(termios.error):
            termios.tcsetattr(keyboard, termios.TCSAFLUSH, settings)

    stack.callback(restore)
    tty.setcbreak(keyboard, termios.TCSANOW)
    return keyboard


def _keys(keyboard: int | None) -> list[str]:
    if keyboard is None or not select.select([keyboard], [], [], TICK)[0]:
        time.sleep(TICK if keyboard is None else 0)
        return []
    # An empty read means that the terminal has hung up, which counts as quitting.
    return KEY.findall(os.read(keyboard, 1024).decode("latin-1")) or ["q"]
