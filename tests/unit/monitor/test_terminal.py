"""`top` on a pseudo-terminal, as an emulator shows it."""

import os
import pty
import re
import select
import signal
import subprocess
import sys
import termios
import time

import pytest

from tests.unit.monitor.monitor_bench import TOP

pyte = pytest.importorskip("pyte")
ALTERNATE, NORMAL, CURSOR = b"\x1b[?1049h", b"\x1b[?1049l", b"\x1b[?25h"


class Terminal:
    def __init__(self, columns, *flags, lines=24, **environment):
        self.ours, self.theirs = pty.openpty()
        self.screen, self.raw = pyte.Screen(columns, lines), b""
        self._stream = pyte.ByteStream(self.screen)
        self.resize(columns, lines)
        self.settings = termios.tcgetattr(self.theirs)
        # A script's background job ignores SIGINT, and passes that on. A user's shell does not.
        as_from_a_shell = ["/usr/bin/env", "--default-signal=INT"]
        self.process = subprocess.Popen(
            [
                *as_from_a_shell,
                sys.executable,
                "-m",
                "tests.unit.monitor.top_with_many_guests",
                *flags,
            ],
            cwd=TOP,
            env={"PYTHONPATH": "lib", "TERM": "xterm", "LANG": "C.UTF-8", **environment},
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.theirs),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.ours)
        os.close(self.theirs)

    def resize(self, columns, lines):
        termios.tcsetwinsize(self.theirs, (lines, columns))
        self.screen.resize(lines, columns)

    def press(self, keys):
        os.write(self.ours, keys.encode())

    def until(self, condition):
        give_up = time.monotonic() + 60
        while True:
            while select.select([self.ours], [], [], 0.05)[0]:
                self.raw += (data := os.read(self.ours, 1 << 16))
                self._stream.feed(data)
            if condition():
                return
            assert time.monotonic() < give_up, self.text

    def shows(self, pattern):
        self.until(lambda: re.search(pattern, self.text, re.DOTALL))
        return self.text

    def ends(self):
        self.until(lambda: self.process.poll() is not None)
        self.until(lambda: True)
        return self.process.returncode

    @property
    def text(self):
        rows = (self.screen.buffer[y] for y in range(self.screen.lines))
        lines = ("".join(row[x].data for x in range(self.screen.columns)) for row in rows)
        return "\n".join(map(str.rstrip, lines))

    def is_as_it_was(self):
        last = self.raw.rpartition(ALTERNATE)[2]
        return NORMAL in last and CURSOR in last and termios.tcgetattr(self.theirs) == self.settings


def test_every_width_has_the_noisy_guest_first_and_q_quits():
    headings = {
        80: "GUEST +DISK ON +IOPS BYTES/S LATENCY SHARE WANTED +THROTTLED",
        40: "GUEST +IOPS +B/S +LAT SHARE +THR",
        200: "GUEST +DISK +ON +IOPS +R-IOPS .* THROTTLED +STALLED +WEIGHT +GROUP +LIMIT",
    }
    with Terminal(80) as terminal:
        for columns, heading in headings.items():
            terminal.resize(columns, 24)
            terminal.shows(
                rf"^\S+  q quits[^\n]*\n.*\n{heading}\nnoisy [^\n]* 81%.*\nguest14 [^\n]*$"
            )
            assert re.search(r"\ncust\S*17 .* 100%", terminal.text)
        assert terminal.raw.rpartition(b"\x1b[H")[2].count(b"q quits") <= 1
        terminal.resize(3, 2)
        terminal.shows(r"^\d\d:\n")
        terminal.press("q")
        assert terminal.ends() == 0
        assert terminal.is_as_it_was()


def test_names_are_only_text():
    with Terminal(200) as terminal:
        text = terminal.shows("guest01")
        for name in (r"\x1b[2J\x1b]0;x\x07\nevil", "[bold]:smile:[/x]", "数据库服务器第一号主机"):
            assert f"\n{name} " in text
        assert terminal.screen.title == ""
        starts = {
            next(x for x in range(200) if terminal.screen.buffer[y][x].data == "%") for y in (8, 9)
        }
        assert len(starts) == 1


def test_more_guests_than_lines_can_be_scrolled():
    with Terminal(80) as terminal:
        terminal.shows("1-19 of 65")
        for keys, shown in (
            ("j\x1b[B", "3-21"),
            (" ", "22-40"),
            ("G", "47-65.*guest60"),
            ("k", "46-64"),
        ):
            terminal.press(keys)
            terminal.shows(shown)
        terminal.press("g")
        terminal.shows("1-19 of 65.*noisy")


@pytest.mark.parametrize(("environment", "colours"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_honours_no_color(environment, colours):
    with Terminal(80, **environment) as terminal:
        terminal.shows("guest01")
        cells = (cell for row in terminal.screen.buffer.values() for cell in row.values())
        assert any(cell.fg != "default" for cell in cells) == colours


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_terminal_as_it_was(number):
    with Terminal(80) as terminal:
        terminal.shows("noisy")
        terminal.process.send_signal(signal.SIGTSTP)
        os.waitpid(terminal.process.pid, os.WUNTRACED)
        terminal.until(terminal.is_as_it_was)
        terminal.process.send_signal(signal.SIGCONT)
        terminal.until(lambda: terminal.raw.count(ALTERNATE) == 2)
        terminal.until(lambda: b"noisy" in terminal.raw.rpartition(ALTERNATE)[2])
        terminal.process.send_signal(number)
        assert terminal.ends() == 128 + number
        assert terminal.is_as_it_was()


def test_once_fits_the_width_and_stays_on_the_screen():
    with Terminal(60, "--once", lines=80, PYTHONIOENCODING="ascii") as terminal:
        assert terminal.ends() == 0
        assert ALTERNATE not in terminal.raw
        assert len(terminal.text.strip().splitlines()) == 5 + 65
