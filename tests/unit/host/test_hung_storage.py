"""Real child processes. A FIFO stands for a kernel file that blocks."""

import os
import signal

import pytest

from vm_iopolicy.host import hung_storage, kernel_files
from vm_iopolicy.util import files

NUMBER = "8:0"


@pytest.fixture
def disk(tmp_path, monkeypatch):
    disk = tmp_path / "sys/devices/sda"
    (disk / "mq").mkdir(parents=True)
    (tmp_path / "sys/dev/block").mkdir(parents=True)
    (tmp_path / "sys/dev/block" / NUMBER).symlink_to(disk)
    (tmp_path / "proc").symlink_to("/proc")
    monkeypatch.setattr(kernel_files, "ROOT", str(tmp_path))
    monkeypatch.setattr(hung_storage, "_answered", {})
    monkeypatch.setattr(hung_storage, "_left_behind", {})
    yield disk
    for child in hung_storage._left_behind.values():
        os.kill(child.pid, signal.SIGKILL)
        os.waitpid(child.pid, 0)


def test_a_write_takes_effect_or_fails_with_the_kernels_error(disk):
    (disk / "knob").touch()
    hung_storage.write(NUMBER, "/sys/devices/sda/knob", "4")
    assert (disk / "knob").read_text() == "4"
    with pytest.raises(FileNotFoundError, match="sda/other"):
        hung_storage.write(NUMBER, "/sys/devices/sda/other", "4")


def test_a_hung_disk_holds_no_lock_and_fails_fast_until_it_answers(disk, monkeypatch):
    os.mkfifo(disk / "serial")
    monkeypatch.setattr(hung_storage, "IDLE_TIMEOUT", 0.02)
    with files.Lock(f"{disk}/lock"), pytest.raises(hung_storage.Hung, match="sda does not answer"):
        hung_storage.check(NUMBER)
    monkeypatch.setattr(hung_storage, "IDLE_TIMEOUT", 600)
    with files.Lock(f"{disk}/lock"), monkeypatch.context() as as_another_process:
        as_another_process.setattr(hung_storage, "_left_behind", {})
        assert (hung_storage.answers(NUMBER), hung_storage.hung()) == (False, ["sda"])

    (disk / "serial").write_text("")
    (disk / "serial").unlink()
    os.waitid(os.P_PID, hung_storage._left_behind[NUMBER].pid, os.WEXITED | os.WNOWAIT)
    assert (hung_storage.answers(NUMBER), hung_storage.hung()) == (True, [])


def test_a_slow_disk_that_completes_requests_is_waited_for(disk, monkeypatch):
    os.mkfifo(disk / "serial")
    looks = iter(range(10**6))

    def completed(_):
        # This is three times as long as the idle timeout.
        if (look := next(looks)) == 60:
            (disk / "serial").write_text("")
        return [look]

    monkeypatch.setattr(hung_storage, "IDLE_TIMEOUT", 0.02)
    monkeypatch.setattr(hung_storage, "_completed", completed)
    assert hung_storage.answers(NUMBER)
