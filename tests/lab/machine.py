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
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tests.lab import process
from tests.lab.errors import CommandError, EmulatorError

BOOT_TIMEOUT = 400
DISK_SIZE = 16 << 30

Command = str | process.Arguments


@dataclass(frozen=True)
class Hardware:
    cpus: int = 1
    memory: int = 4096
    numa_nodes: int = 1
    disk_iops: int = 100
    disk_bps: int = 0
    number: int = 1
    uuid: str = field(default_factory=lambda: str(uuid.uuid4()))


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
        """Machines whose directories are siblings share their second disk and a link."""
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "hardware.json").write_text(json.dumps(asdict(hardware)))
        (directory / "image").symlink_to(image)
        backing = ["-F", "raw", "-b", image / "root.img"]
        process.run(["qemu-img", "create", "-f", "qcow2", *backing, directory / "root.qcow2"])
        with open(directory.parent / "disk.img", "ab") as disk:
            disk.truncate(DISK_SIZE)
        if kept:
            (directory / "kept").touch()
        return cls(directory)

    def start(self) -> None:
        console = self.directory / "console.log"
        if console.exists():
            console.rename(self.directory / f"console-{time.time_ns()}.log")
        console.touch()
        isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        emulator = self._spawn([*isolated, *self._emulator_command()], "emulator.log")
        (self.directory / "pid").write_text(str(emulator.pid))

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
        """Pull the plug."""
        with suppress(ProcessLookupError):
            if self.alive():
                with open(os.pidfd_open(self._pid()), "rb", buffering=0) as emulator:
                    signal.pidfd_send_signal(emulator.fileno(), signal.SIGKILL)
                    select.select([emulator], [], [])
        while self._children:
            child = self._children.pop()
            child.kill()
            child.wait()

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

    def _boot_options(self) -> list[tuple[str, str]]:
        hardware = self.hardware
        kernel_arguments = [
            "quiet panic=-1 oops=panic mitigations=off net.ifnames=0 ipv6.disable=1",
            "cryptomgr.notests init_on_alloc=0 tsc=reliable no_timer_check nowatchdog pci=noearly",
            "kvm.halt_poll_ns=0",
            # The emulator's translated code is only reused at the same virtual address.
            "norandmaps",
            f"systemd.hostname={self.name} systemd.machine_id={hardware.uuid.replace('-', '')}",
        ]
        if not (self.directory / "image/xen").exists():
            return [
                ("-kernel", "image/kernel"),
                ("-initrd", "image/initrd"),
                ("-append", " ".join(["console=ttyS0", *kernel_arguments])),
            ]
        dom0 = hardware.memory // 2
        xen_arguments = [
            f"console=com1 com1=115200,8n1 loglvl=warning dom0_mem={dom0}M,max:{dom0}M",
            "spec-ctrl=no xpti=no pv-l1tf=no bootscrub=no",
        ]
        # Multiboot: dom0's kernel, with its arguments, and its initramfs are modules.
        return [
            ("-kernel", "image/xen"),
            ("-initrd", f"image/kernel console=hvc0 {' '.join(kernel_arguments)},image/initrd"),
            ("-append", " ".join(xen_arguments)),
        ]

    def _emulator_command(self) -> list[str]:
        hardware = self.hardware
        limits = f"throttling.iops-total={hardware.disk_iops}"
        limits += f",throttling.bps-total={hardware.disk_bps}"
        link = "local.type=unix,local.path=../link{},remote.type=unix,remote.path=../link{}"
        options = [
            ("-accel", "tcg,tb-size=1024"),
            ("-cpu", "qemu64,+svm,+npt,+pdpe1gb,+rdrand"),
            ("-smp", f"{hardware.cpus},sockets={hardware.cpus}"),
            ("-m", hardware.memory),
            ("-uuid", hardware.uuid),
            ("-display", "none"),
            ("-serial", "file:console.log"),
            ("-qmp", "unix:qmp,server=on,wait=off"),
            *self._boot_options(),
            ("-drive", "if=none,id=root,file=root.qcow2,cache=unsafe"),
            ("-device", "virtio-blk-pci,drive=root"),
            (
                "-drive",
                f"if=none,id=disk,file=../disk.img,format=raw,cache=unsafe,file.locking=off,{limits}",
            ),
            (
                "-device",
                "virtio-blk-pci,drive=disk,serial=lab-disk,request-merging=off,num-queues=1",
            ),
            ("-netdev", "user,id=ssh,restrict=on,hostfwd=tcp:127.0.0.1:22-:22"),
            ("-device", "virtio-net-pci,netdev=ssh,romfile="),
            ("-netdev", f"dgram,id=link,{link.format(hardware.number, 3 - hardware.number)}"),
            (
                "-device",
                f"virtio-net-pci,netdev=link,romfile=,mac=02:00:00:00:01:0{hardware.number}",
            ),
        ]
        for node in range(hardware.numa_nodes if hardware.numa_nodes > 1 else 0):
            size = hardware.memory // hardware.numa_nodes
            cpus = "".join(f",cpus={n}" for n in range(node, hardware.cpus, hardware.numa_nodes))
            options += [
                ("-object", f"memory-backend-ram,id=node{node},size={size}M"),
                ("-numa", f"node,nodeid={node},memdev=node{node}{cpus}"),
            ]
        words = [str(word) for option in options for word in option]
        return ["qemu-system-x86_64", "-nodefaults", "-no-reboot", *words]
