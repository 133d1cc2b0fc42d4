"""How long a domain's start stays inhibited."""

import os
from pathlib import Path

import pytest

from tests.fakes.host import FakeHost
from vm_iopolicy.state import inhibit
from vm_iopolicy.util.errors import Busy

STAT = f"proc/{os.getpid()}/stat"
ENDINGS = {
    "a reboot": ("proc/sys/kernel/random/boot_id", "second-boot"),
    "a kill": (STAT, f"1 (python) Z {'0 ' * 18}55 0"),
    "another process with its id": (STAT, f"1 (sh) S {'0 ' * 18}99 0"),
}


@pytest.fixture(autouse=True)
def host(root, monkeypatch):
    host = FakeHost(root, monkeypatch)
    host.write(STAT, f"1 (python) S {'0 ' * 18}55 0")
    return host


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_migrations_inhibit_outlasts_its_process_and_a_reboot(paths, host, ending):
    inhibit.add(paths, "db", "moving")
    inhibit.while_running(paths, "web", "copying")
    assert [inhibit.reason(paths, name) for name in ("db", "web", "x")] == [
        "moving",
        "copying",
        None,
    ]
    host.write(*ENDINGS[ending])
    assert [inhibit.reason(paths, name) for name in ("db", "web")] == ["moving", None]


def test_a_command_that_fails_removes_its_inhibit(paths):
    with pytest.raises(KeyboardInterrupt), inhibit.while_running(paths, "db", "copying"):
        raise KeyboardInterrupt
    assert inhibit.reason(paths, "db") is None


def test_a_command_cannot_replace_the_inhibit_of_a_migration(paths):
    inhibit.add(paths, "db", "moving")
    with pytest.raises(Busy, match="db: moving"):
        inhibit.while_running(paths, "db", "copying")
    assert inhibit.reason(paths, "db") == "moving"


@pytest.mark.parametrize(("text", "cause"), [("{", "damaged"), ('{"version": 2}', "version 2")])
def test_an_unreadable_inhibit_still_blocks_the_start(paths, text, cause):
    inhibit.add(paths, "db", "moving")
    Path(paths.in_state("barred/db.json")).write_text(text)
    assert cause in inhibit.reason(paths, "db")
