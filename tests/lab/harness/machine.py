"""One emulator process, and commands run inside it.

All of a machine's state is in its directory, so that another process can take over a kept one.
"""

import json
import os
import select
import shlex
import signal
import socket
import subprocess
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tests.lab.harness import emulator, process
from tests.lab.harness.errors import CommandError, EmulatorError
from tests.lab.harness.hardware import Hardware

BOOT_TIMEOUT = 400
DISK_SIZE = 16 << 30

# An emulator spins while its peer's queue of datagrams is full, but sleeps on its own send buffer.
PREPARE_NAMESPACE = """
echo 1024 >/proc/sys/net/unix/max_dgram_qlen
ip link set lo up && exec "$@"
"""

# An emulated host's timers sometimes fire a minute late. These packets give it an interrupt in the
# meantime. The count is so high that they never close the connection.
KEEPALIVE = ["-o", "ServerAliveInterval=5", "-o", "ServerAliveCountMax=100000"]

Command = str | process.Arguments


@dataclass(frozen=True)
class Result:
    returncode: int
    stdout: str
    stderr: str


class Machine:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.hardware = Hardware(**json.loads((directory / "hardware.json").read_text()))
        self.name = f"host{self.hardware.number}"
        self.kept = (directory / "kept").exists()
        self._children: list[subprocess.Popen[bytes]] = []

    @classmethod
    def create(cls, directory: Path, image: Path, hardware: Hardware, kept: bool = False):
        """Machines whose directories are siblings have links to each other."""
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "hardware.json").write_text(json.dumps(asdict(hardware)))
        (directory / "image").symlink_to(image)
        backing = ["-F", "raw", "-b", image / "root.img"]
        process.run(["qemu-img", "create", "-f", "qcow2", *backing, directory / "root.qcow2"])
        with open(directory / hardware.disk, "ab") as disk:
            disk.truncate(DISK_SIZE)
        if kept:
            (directory / "kept").touch()
        return cls(directory)

    def start(self) -> None:
        self.stop()
        console = self.directory / "console.log"
        if console.exists():
            console.rename(self.directory / f"console-{time.time_ns()}.log")
        console.touch()
        for name in self.hardware.modelled:
            self._serve_disk(name)
        isolated = ["unshare", "--net", "sh", "-c", PREPARE_NAMESPACE, "sh"]
        command = emulator.command(self.hardware, xen=(self.directory / "image/xen").exists())
        child = self._spawn([*isolated, *command], "emulator.log")
        (self.directory / "pid").write_text(str(child.pid))

    def connect(self) -> None:
        """Wait for the boot, then open the ssh connection that all commands share."""
        deadline = time.monotonic() + BOOT_TIMEOUT

        def pause() -> None:
            self.check_alive()
            if time.monotonic() > deadline:
                raise EmulatorError(f"{self.name} did not boot\n{self._last_words()}")
            time.sleep(0.1)

        while b"lab: ready" not in (self.directory / "console.log").read_bytes():
            pause()
        (self.directory / "ssh").unlink(missing_ok=True)
        ssh = ["ssh", "-F", Path(__file__).resolve().parent / "overlay/etc/ssh/ssh_config"]
        ssh += ["-o", "StrictHostKeyChecking=no", "-o", "UserKnownHostsFile=/dev/null"]
        ssh += KEEPALIVE
        ssh += ["-i", "image/key", "-o", "BatchMode=yes", "-M", "-N", "-S", "ssh", "root@127.0.0.1"]
        self._spawn(["nsenter", "--net", "--target", self._pid(), *ssh], "ssh.log")
        while not (self.directory / "ssh").exists():
            pause()

    def ssh_command(self, command: Command, terminal: bool = False) -> list[str]:
        script = command if isinstance(command, str) else shlex.join(map(str, command))
        # Without the shared connection, ssh would otherwise try the lab machine's own network.
        options = ["-F", "none", "-o", "ProxyCommand=false", "-o", "LogLevel=ERROR"]
        options += ["-S", str(self.directory / "ssh"), "-t" if terminal else "-T"]
        return process.tethered(["ssh", *options, self.name, "--", script])

    def run(
        self, command: Command, *, check: bool = True, timeout: float = 300, stdin: str | bytes = ""
    ) -> Result:
        """Run an argument list, or a string as a script for `sh -e`, as root."""
        arguments = self.ssh_command(f"set -e\n{command}" if isinstance(command, str) else command)
        shown = f"{self.name}: {arguments[-1].removeprefix('set -e').strip()}"
        data = stdin.encode() if isinstance(stdin, str) else stdin
        start = time.monotonic()
        try:
            done = subprocess.run(
                arguments, input=data, capture_output=True, timeout=timeout, check=False
            )
        except subprocess.TimeoutExpired:
            self._record(shown, "timed out", start)
            self.check_alive()
            raise CommandError(f"no end after {timeout} s on {shown}") from None
        self._record(shown, f"exit {done.returncode}", start)
        stdout, stderr = (text.decode(errors="replace") for text in (done.stdout, done.stderr))
        if done.returncode == 255:
            # ssh can notice the end of the emulator before the process has gone.
            time.sleep(0.2)
            self.check_alive()
        if check and done.returncode:
            raise CommandError(f"exit status {done.returncode} on {shown}\n{stdout}{stderr}")
        return Result(done.returncode, stdout, stderr)

    def qmp(self, command: str, **arguments: Any) -> Any:
        with socket.socket(socket.AF_UNIX) as monitor, monitor.makefile("rw") as stream:
            monitor.settimeout(60)
            monitor.connect(str(self.directory / "qmp"))
            for name, values in (("qmp_capabilities", {}), (command, arguments)):
                print(json.dumps({"execute": name, "arguments": values}), file=stream, flush=True)
                replies = map(json.loads, stream)
                reply = next(each for each in replies if each.keys() & {"return", "error"})
                if "error" in reply:
                    raise CommandError(f"{name}: {reply['error']['desc']}")
            return reply["return"]

    def alive(self) -> bool:
        # The working directory tells our emulator from a later process with the same id.
        try:
            return Path(f"/proc/{self._pid()}/cwd").samefile(self.directory)
        except OSError:
            return False

    def check_alive(self) -> None:
        """A panic or a triple fault ends the emulator, thanks to panic=-1 and -no-reboot."""
        if not self.alive():
            raise EmulatorError(f"the emulator of {self.name} has ended\n{self._last_words()}")

    def power_off(self) -> None:
        # The connection may close before the command returns, which `run` would call a crash.
        command = self.ssh_command(["systemctl", "poweroff"])
        subprocess.run(command, input=b"", capture_output=True, timeout=60, check=False)
        deadline = time.monotonic() + BOOT_TIMEOUT
        while self.alive():
            if time.monotonic() > deadline:
                raise CommandError(f"{self.name} did not shut down\n{self._last_words()}")
            time.sleep(0.1)

    def stop(self) -> None:
        """Kill the emulator, which the host experiences as a power cut."""
        with suppress(ProcessLookupError):
            if self.alive():
                with open(os.pidfd_open(self._pid()), "rb", buffering=0) as handle:
                    signal.pidfd_send_signal(handle.fileno(), signal.SIGKILL)
                    select.select([handle], [], [])
        while self._children:
            child = self._children.pop()
            child.kill()
            child.wait()

    def _serve_disk(self, name: str) -> None:
        for suffix in ("nbd", "pid"):
            (self.directory / f"{name}.{suffix}").unlink(missing_ok=True)
        server = self._spawn(emulator.disk_server(name), "emulator.log")
        # nbdkit writes this file once it is listening.
        while not (self.directory / f"{name}.pid").exists():
            if server.poll() is not None:
                raise EmulatorError(f"nbdkit did not start\n{self._last_words()}")
            time.sleep(0.05)

    def _pid(self) -> int:
        return int((self.directory / "pid").read_text())

    def _spawn(self, arguments: process.Arguments, log: str) -> subprocess.Popen[bytes]:
        command = list(map(str, arguments)) if self.kept else process.tethered(arguments)
        with open(self.directory / log, "ab") as output:
            # In a session of its own, it survives Ctrl-C for long enough to give up its logs.
            child = subprocess.Popen(
                command,
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        if not self.kept:
            self._children.append(child)
        return child

    def _record(self, command: str, outcome: str, start: float) -> None:
        with open(self.directory / "commands.log", "a") as log:
            elapsed = time.monotonic() - start
            print(f"{time.strftime('%T')} {elapsed:6.2f} s, {outcome}, {command}", file=log)

    def _last_words(self) -> str:
        logs = (self.directory / f"{name}.log" for name in ("console", "emulator", "ssh"))
        return "".join(log.read_text(errors="replace")[-3000:] for log in logs if log.exists())
