"""The lab's command line: python3 -m tests.lab COMMAND."""

import argparse
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.devices.models import MODELS
from tests.lab import release_suite
from tests.lab.benchmarks import (
    backup_override,
    kvm_tuning,
    migration_speed,
    modelled_disks,
    stacks,
    steering,
    steering_runs,
    storage_qos,
    xen_overhead,
)
from tests.lab.benchmarks.demo import demo
from tests.lab.benchmarks.libvirt_overhead import overhead
from tests.lab.harness import bootstrap, cluster, debs, migration, process, product, workspace
from tests.lab.harness.container import container
from tests.lab.harness.datastore_rig import CPUS, Rig
from tests.lab.harness.datastores import BUCKET, KINDS, MODELLED, USUAL_KINDS, XEN_KINDS
from tests.lab.harness.errors import LabError
from tests.lab.harness.hardware import NUMBERS
from tests.lab.harness.image import image
from tests.lab.harness.lab import Lab
from tests.lab.harness.machine import Machine
from tests.lab.harness.storage import Storage

HARDWARE = ["cpus", "memory", "numa_nodes", "disk_iops", "disk_bps"]


def build_image(lab: Lab, options: argparse.Namespace) -> None:
    """Build the host image, unless it is cached."""
    print(image(lab.release, options.xen))


def shell(lab: Lab, options: argparse.Namespace) -> int:
    """Open a shell on a throwaway host, with the package if one is built."""
    process.progress("booting a host")
    host = (lab.xen_host if options.xen else lab.host)(**_hardware(options))
    if debs.built():
        process.progress("installing the package")
        host.install()
    return _interact(host, [])


def run_demo(lab: Lab, _: argparse.Namespace) -> None:
    """Show three guests' shares of a disk, before and after policy files."""
    demo(lab)


def bench(lab: Lab, options: argparse.Namespace) -> None:
    """Measure what the package costs: at a start and when idle, on Xen, or in a migration."""
    if options.cluster:
        hosts = lab.cluster()
        migration.on_each(hosts, lambda host: host.install())
        migration_speed.bench(lab, hosts)
    elif options.xen:
        host = lab.xen_host()
        host.install()
        xen_overhead.bench(host)
    else:
        overhead(lab)


def qos(lab: Lab, options: argparse.Namespace) -> None:
    """Measure shares, latency, tenants, minimums and density, beside an unmanaged host."""
    if options.kept:
        host = lab.kept_host(options.xen)
    else:
        host = (lab.xen_host if options.xen else lab.host)(cpus=options.cpus)
    host.reset()
    if not host.installed():
        host.install()
    try:
        storage_qos.bench(host, options.only or list(storage_qos.SECTIONS), options.runs)
    except LabError:
        host.save_logs(directory := product.LOGS / "qos")
        process.progress(f"the host's logs are in {directory}")
        raise


def devices(lab: Lab, options: argparse.Namespace) -> None:
    """Measure shares, latency and recovery on modelled disks, beside an unmanaged host."""
    # With one emulated CPU, the service and the benchmark's own polling would hold up the jobs.
    host = lab.host(cpus=2, modelled=options.disk or list(MODELS))
    host.install()
    modelled_disks.bench(host, options.runs, options.kernel)


def datastores(lab: Lab, options: argparse.Namespace) -> None:
    """Measure steering on NFS, NBD, RAID and other storage, beside an unmanaged host."""
    if options.two_hosts and options.xen:
        raise LabError("--two-hosts needs libvirt hosts; leave out --xen")
    kinds = options.storage or (XEN_KINDS if options.xen else USUAL_KINDS)
    if options.kept:
        first, second, *_ = lab.kept_cluster(options.xen)
    elif options.two_hosts:
        first, second = lab.cluster(modelled=[MODELLED])
    elif any(KINDS[kind].is_remote for kind in kinds):
        first, second = lab.cluster(1, options.xen, cpus=CPUS, modelled=[MODELLED])
    else:
        boot = lab.xen_host if options.xen else lab.host
        first, second = boot(cpus=CPUS, modelled=[MODELLED]), None
    for host in (first, second) if options.two_hosts else (first,):
        if not host.installed():
            host.install()
    if options.two_hosts:
        rig, kinds, cases = Rig.on_two_hosts(first, second), ["nfs"], [steering.two_hosts]
    else:
        rig = Rig([first] * 3, server=second)
        cases = [steering.CASES[name] for name in options.only or steering.CASES]
    rig.depth = options.depth
    try:
        steering_runs.bench(rig, kinds, options.device or [BUCKET, MODELLED], cases, options.runs)
    except LabError:
        lab.save_logs(product.LOGS, "datastores")
        process.progress(f"the hosts' logs are in {product.LOGS}")
        raise
    rig.close()


def compare_stacks(lab: Lab, options: argparse.Namespace) -> None:
    """Compare iocost with steering on LUKS, a thin pool and other stacks that mislead iocost."""
    host = lab.kept_host(False) if options.kept else lab.host()
    if not host.installed():
        host.install()
    rig = Rig([host] * 3)
    stacks.bench(rig, options.only or list(stacks.STACKS), ["iocost", "throttle"], options.runs)
    rig.close()


def tuning(lab: Lab, options: argparse.Namespace) -> None:
    """Measure the published KVM tuning, one setting at a time."""
    if options.here:
        kvm_tuning.here(lab.release, options.here)
    else:
        host = lab.kept_host(False) if options.kept else lab.host()
        if not host.installed():
            host.install()
        kvm_tuning.in_lab(host)


def backup(lab: Lab, _: argparse.Namespace) -> int:
    """Measure how soon an override limits a guest during a backup, without an emulated host."""
    with container(lab.release) as host:
        return backup_override.bench(host)


def run_release_tests(_: Lab, options: argparse.Namespace) -> int:
    """Run the release tests on both Debian releases, and skip those that this commit has passed."""
    return release_suite.run(options.shard)


def up(lab: Lab, options: argparse.Namespace) -> None:
    """Boot a host or a cluster that stays until `down`, in place of any earlier one."""
    down(lab, options)
    process.progress(f"booting a {'cluster' if options.cluster else 'host'}")
    try:
        if options.cluster:
            lab.keep_cluster(options.cluster, options.xen, **_hardware(options))
        else:
            lab.keep_host(options.xen, **_hardware(options))
    except BaseException:
        down(lab, options)
        raise


def ssh(lab: Lab, options: argparse.Namespace) -> int:
    """Open a shell, or run a shell command, on a kept host."""
    return _interact(_kept(lab, options)[0], options.words)


def install(lab: Lab, options: argparse.Namespace) -> None:
    """Install a package, by default the newest in build/, on the kept hypervisors."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda host: host.install(options.package), _kept(lab, options)))


def down(lab: Lab, options: argparse.Namespace) -> None:
    """End the kept host or cluster and delete its disks."""
    find = workspace.kept_cluster if options.cluster else workspace.kept
    directory = find(lab.release, options.xen)
    for host in cluster.existing(directory, options.xen):
        host.stop()
    shutil.rmtree(directory, ignore_errors=True)


def _kept(lab: Lab, options: argparse.Namespace) -> list[Storage]:
    """The hosts that the options mean, booted if they belong to a cluster and are off."""
    if not (options.cluster or options.host):
        return [lab.kept_host(options.xen)]
    lab.kept_cluster(options.xen)
    hypervisors = [number for number in cluster.SIZES[options.cluster or 2] if number != 3]
    numbers = [options.host] if options.host else hypervisors
    hosts = [host for host in lab.hosts if host.hardware.number in numbers]
    cluster.power_on(hosts)
    return hosts


def _hardware(options: argparse.Namespace) -> dict[str, int]:
    keys = [*HARDWARE, "modelled"]
    return {key: value for key in keys if (value := getattr(options, key)) is not None}


def _interact(host: Machine, words: list[str]) -> int:
    command = host.ssh_command(" ".join(words) or "exec bash --login", terminal=not words)
    return subprocess.call(command)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python3 -m tests.lab")
    parser.add_argument("--release", type=int, choices=bootstrap.SUITES, default=13)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    actions = {"image": build_image, "shell": shell, "demo": run_demo, "up": up}
    actions |= {"ssh": ssh, "install": install, "down": down, "bench": bench}
    actions |= {"qos": qos, "devices": devices, "datastores": datastores, "tuning": tuning}
    actions |= {"stacks": compare_stacks, "backup": backup}
    for name, action in actions.items():
        command = commands.add_parser(name, help=action.__doc__, description=action.__doc__)
        command.set_defaults(action=action)
        command.add_argument(
            "--release", type=int, choices=bootstrap.SUITES, default=argparse.SUPPRESS
        )
        if action not in (run_demo, devices, tuning, compare_stacks, backup):
            command.add_argument("--xen", action="store_true", help="a Xen host, not a libvirt one")
        if action in (up, ssh, install, down, bench):
            command.add_argument(
                "--cluster", type=int, choices=cluster.SIZES, nargs="?", const=2, help="its size"
            )
        if action in (ssh, install):
            command.add_argument("--host", type=int, choices=NUMBERS, help="one host of a cluster")
        if action in (qos, tuning, datastores, compare_stacks):
            command.add_argument("--kept", action="store_true", help="on the host from `up`")
        if action in (qos, devices, datastores, compare_stacks):
            command.add_argument("--runs", type=int, default=3)
        if action is qos:
            command.add_argument("--only", action="append", choices=storage_qos.SECTIONS)
            command.add_argument("--cpus", type=int, default=1, help="the emulated host's")
        elif action is devices:
            command.add_argument("--disk", action="append", choices=MODELS, help="default: all")
            command.add_argument("--kernel", action="store_true", help="also iocost's own control")
        elif action is datastores:
            command.add_argument(
                "--storage", action="append", choices=KINDS, help="default: all but ZFS and RBD"
            )
            command.add_argument("--device", action="append", choices=(BUCKET, MODELLED))
            command.add_argument("--only", action="append", choices=steering.CASES)
            command.add_argument("--two-hosts", action="store_true", help="on one NFS server")
            command.add_argument("--depth", type=int, default=0, help="each guest's queue depth")
        elif action is compare_stacks:
            command.add_argument("--only", action="append", choices=stacks.STACKS)
        elif action is tuning:
            command.add_argument("--here", metavar="VG", help="on this machine's own libvirt")
        elif action in (shell, up):
            command.add_argument(
                "--modelled", action="append", choices=MODELS, help="a further disk"
            )
            for key in HARDWARE:
                command.add_argument(f"--{key.replace('_', '-')}", type=int, metavar="N")
        elif action is ssh:
            command.add_argument("words", nargs=argparse.REMAINDER)
        elif action is install:
            command.add_argument("package", nargs="?")
    command = commands.add_parser("release-tests", help=run_release_tests.__doc__)
    command.set_defaults(action=run_release_tests)
    command.add_argument("--shard", metavar="K/N", help="run only the Kth of N shards")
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
