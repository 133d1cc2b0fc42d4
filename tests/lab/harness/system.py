"""The operating system of a running machine: files, the journal, waiting and rebooting."""

import json
import posixpath
import shutil
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from tests.lab.harness.errors import WaitError
from tests.lab.harness.machine import Command, Machine

T = TypeVar("T")

LOGS = {
    "journal.log": "journalctl --no-pager --output short-precise",
    "hypervisor.log": "tail -v -n 200 /var/log/libvirt/*/*.log /var/log/xen/*.log 2>/dev/null",
    "processes.log": "ps -eo pid,ppid,stat,wchan:20,time,args --forest",
}


class System(Machine):
    def read(self, path: str) -> str:
        return self.run(["cat", path]).stdout

    def write(self, path: str, data: str | bytes, mode: int | None = None) -> None:
        """Write in place, making any missing directories. Works for /sys and /proc too."""
        script = '[ -d "$2" ] || mkdir -p "$2"; cat >"$1"'
        if mode is not None:
            script += f' && chmod {mode:o} "$1"'
        self.run(["sh", "-c", script, "write", path, posixpath.dirname(path) or "."], stdin=data)

    def copy(self, source: Path | str, destination: str) -> None:
        """Copy a file, or the contents of a directory, from the lab machine."""
        source = Path(source)
        if source.is_dir():
            tar = ["tar", "--create", "--exclude=__pycache__", "--directory", source, "."]
            archive = subprocess.run(tar, capture_output=True, check=True).stdout
            script = 'mkdir -p "$1" && tar --extract --no-same-owner --directory "$1"'
            self.run(["sh", "-c", script, "copy", destination], stdin=archive)
        else:
            self.write(destination, source.read_bytes(), source.stat().st_mode & 0o777)

    def wait_until(
        self, condition: Callable[[], T | None] | Command, what: str = "", timeout: float = 120
    ) -> T:
        """Return a function's first true result, or wait until a command succeeds."""
        deadline = time.monotonic() + timeout

        def succeeds() -> bool:
            return not self.run(condition, check=False, timeout=timeout).returncode

        while not (result := condition() if callable(condition) else succeeds()):
            self.check_alive()
            if time.monotonic() > deadline:
                raise WaitError(f"{self.name}: waited {timeout} s for {what or condition}")
            # Polling takes the host's only CPU from whatever is being waited for.
            time.sleep(0.5)
        return result

    def journal_cursor(self) -> str:
        output = self.run(["journalctl", "--quiet", "--lines=1", "--output=json"]).stdout
        return json.loads(output)["__CURSOR"]

    def journal(self, *matches: str, after: str | None = None) -> list[dict[str, Any]]:
        """The entries that match all the FIELD=VALUE arguments, optionally after a cursor."""
        # With matches, --after-cursor skips the first matching entry on some versions of systemd.
        start = [f"--cursor={after}"] if after else []
        output = self.run(["journalctl", "--quiet", "--all", "--output=json", *start, *matches])
        entries = map(json.loads, filter(None, output.stdout.split("\n")))
        return [entry for entry in entries if entry["__CURSOR"] != after]

    def reboot(self, crash: bool = False) -> None:
        """Shut down, or with `crash` cut the power, and boot again."""
        if not crash:
            self.power_off()
        self.stop()
        self.power_on()

    def power_on(self) -> None:
        """Boot, unless the host is on."""
        if not self.alive():
            self.start()
            self.finish_boot()

    def finish_boot(self) -> None:
        self.connect()
        self.run(["systemctl", "is-system-running", "--wait"], check=False, timeout=900)

    def save_logs(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        for log in self.directory.glob("*.log"):
            shutil.copy(log, directory)
        for name, script in LOGS.items() if self.alive() else ():
            with open(directory / name, "wb") as file, suppress(subprocess.TimeoutExpired):
                command = self.ssh_command(script)
                subprocess.run(
                    command, input=b"", stdout=file, stderr=file, timeout=60, check=False
                )
