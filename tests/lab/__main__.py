"""The lab's command line: python3 -m tests.lab COMMAND."""

import argparse
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

from tests.lab import bootstrap, process, product, workspace, xen_bench
from tests.lab.demo import demo
from tests.lab.errors import LabError
from tests.lab.image import image
from tests.lab.lab import Lab
from tests.lab.machine import Machine
from tests.lab.overhead import overhead

HARDWARE = ["cpus", "memory", "numa_nodes", "disk_iops", "disk_bps"]


def build_image(lab: Lab, options: argparse.Namespace) -> None:
    """Build the host image, unless it is cached."""
    print(image(lab.release, options.xen))


def shell(lab: Lab, options: argparse.Namespace) -> int:
    """Open a shell on a throwaway host, with the package if one is built."""
    process.progress("booting a host")
    host = (lab.xen_host if options.xen else lab.host)(**_hardware(options))
    if product.built_packages():
        process.progress("installing the package")
        host.install()
    return _interact(host, [])


def run_demo(lab: Lab, _: argparse.Namespace) -> None:
    """Show three guests' shares of a disk, before and after policy files."""
    demo(lab)


def bench(lab: Lab, options: argparse.Namespace) -> None:
    """Measure what the package costs: at a start and when idle, or on Xen."""
    if options.xen:
        host = lab.xen_host()
        host.install()
        xen_bench.bench(host)
    else:
        overhead(lab)


def up(lab: Lab, options: argparse.Namespace) -> None:
    """Boot a host that stays until `down`, in place of any earlier one."""
    down(lab, options)
    process.progress("booting a host")
    try:
        lab.keep_host(options.xen, **_hardware(options))
    except BaseException:
        down(lab, options)
        raise


def ssh(lab: Lab, options: argparse.Namespace) -> int:
    """Open a shell, or run a shell command, on the kept host."""
    return _interact(lab.kept_host(options.xen), options.words)


def install(lab: Lab, options: argparse.Namespace) -> None:
    """Install a package, by default the newest in build/, on the kept host."""
    lab.kept_host(options.xen).install(options.package)


def down(lab: Lab, options: argparse.Namespace) -> None:
    """End the kept host and delete its disks."""
    with suppress(LabError):
        lab.kept_host(options.xen).stop()
    shutil.rmtree(workspace.kept(lab.release, options.xen), ignore_errors=True)


def _hardware(options: argparse.Namespace) -> dict[str, int]:
    return {key: value for key in HARDWARE if (value := getattr(options, key)) is not None}


def _interact(host: Machine, words: list[str]) -> int:
    command = host.ssh_command(" ".join(words) or "exec bash --login", terminal=not words)
    return subprocess.call(command)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python3 -m tests.lab")
    parser.add_argument("--release", type=int, choices=bootstrap.SUITES, default=13)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    actions = {"image": build_image, "shell": shell, "demo": run_demo, "up": up}
    actions |= {"ssh": ssh, "install": install, "down": down, "bench": bench}
    for name, action in actions.items():
        command = commands.add_parser(name, help=action.__doc__, description=action.__doc__)
        command.set_defaults(action=action)
        command.add_argument(
            "--release", type=int, choices=bootstrap.SUITES, default=argparse.SUPPRESS
        )
        if action is not run_demo:
            command.add_argument("--xen", action="store_true", help="a Xen host, not a libvirt one")
        if action in (shell, up):
            for key in HARDWARE:
                command.add_argument(f"--{key.replace('_', '-')}", type=int, metavar="N")
        elif action is ssh:
            command.add_argument("words", nargs=argparse.REMAINDER)
        elif action is install:
            command.add_argument("package", nargs="?")
    return parser


def main() -> int:
    options = _parser().parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with Lab(options.release) as lab:
            return options.action(lab, options) or 0
    except LabError as error:
        process.progress(str(error))
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
