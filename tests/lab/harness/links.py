"""Cuts and restores the network links between hosts. A link stays cut when a host reboots."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.lab.harness import emulator
from tests.lab.harness.machine import Machine
from tests.lab.harness.system import System


class Links(System):
    def cut_link(self, other: Machine) -> None:
        """Cut the link to another host, so that both ends lose their carrier."""
        self._cut_marker(other.hardware.number).touch()
        self._set_link(other, up=False)

    def restore_link(self, other: Machine) -> None:
        self._cut_marker(other.hardware.number).unlink(missing_ok=True)
        self._set_link(other, up=True)

    @contextmanager
    def link_cut(self, other: Machine) -> Iterator[None]:
        self.cut_link(other)
        try:
            yield
        finally:
            self.restore_link(other)

    def restore_links(self) -> None:
        for peer in self._cut_peers():
            self.restore_link(Machine(self.directory.with_name(f"host{peer}")))

    def start(self) -> None:
        super().start()
        for peer in self._cut_peers():
            # The monitor is listening by the time that the host says anything.
            self.wait_until((self.directory / "console.log").read_bytes, "the emulator to start")
            self.qmp("set_link", name=emulator.link_name(peer), up=False)

    def _set_link(self, other: Machine, up: bool) -> None:
        for near, far in ((self, other), (other, self)):
            if near.alive():
                near.qmp("set_link", name=emulator.link_name(far.hardware.number), up=up)

    def _cut_peers(self) -> list[int]:
        return [peer for peer in self.hardware.peers if self._cut_marker(peer).exists()]

    def _cut_marker(self, peer: int) -> Path:
        low, high = sorted([self.hardware.number, peer])
        return self.directory.with_name(f"cut{low}{high}")
