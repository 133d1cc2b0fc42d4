"""Two hosts in one thread, which run the product's own migration code for the guest `db`.

Each change to a host is an event. Before every event the guest writes to its disks, the safety
rules are checked, and a test's fault can strike. Time passes only while the product waits.
"""

import io
import json
import math
import shutil
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.fakes import block_stack
from tests.fakes.block_stack import (
    BLOCK,
    Blocked,
    BlockStack,
    Disk,
    Export,
    Failed,
    FileDisk,
    Volume,
)
from tests.unit.storage.metadata import OLD, linear
from vm_iopolicy.host import kernel_files, log
from vm_iopolicy.hypervisors import detect
from vm_iopolicy.hypervisors.migration_driver import (
    IN_TRANSIT,
    OFF,
    PAUSED,
    RUNNING,
    Drive,
    Manifest,
    SendResult,
    Traffic,
)
from vm_iopolicy.migration import (
    DIRECT,
    PLAIN,
    VIA,
    channel,
    decision,
    disk_copy,
    endpoint,
    guest_transfer,
    handover,
    journal,
    locks,
    peer_lost,
    peer_server,
    preflight_destination,
    runner,
    steps,
    summary,
    transport,
)
from vm_iopolicy.migration.copier import copier, receiver, session, stream
from vm_iopolicy.migration.copier.disks import Disk as CopiedDisk
from vm_iopolicy.migration.options import Options
from vm_iopolicy.policy import store
from vm_iopolicy.state import inhibit
from vm_iopolicy.storage import volumes
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Error, Gone, Refused
from vm_iopolicy.util.paths import RUN_DIR, Paths

NAME, DISKS = "db", ("vda", "vdb")
BLOCKS = [(disk, at) for at in (0, BLOCK) for disk in DISKS]
LUN = ["192.0.2.9", 3260, "iqn.2026-12.invalid.test:lun", 0, {}]
# DIRECT and PLAIN are the routes to a destination with release 0.4.0. These three use the copier.
TWO_TIER, VOLUMES, FILES = "two-tier", "volumes", "files"
MODES = {TWO_TIER: DIRECT, VOLUMES: PLAIN, FILES: PLAIN}
OUTAGE = 35  # Seconds for which a link or a host stays down.
LONGEST = 300  # A worker that needs more seconds than this is stuck.


class Killed(BaseException):
    """The process has died. Every later event raises this again, so `finally` changes nothing."""


class Host:
    """A host, and its migration driver. The driver behaves as libvirt and QEMU do."""

    hypervisor = "qemu"

    def __init__(self, cluster, name, folder):
        self.cluster, self.name, self.root = cluster, name, str(folder / name)
        self.paths = Paths(f"{self.root}/etc", f"{self.root}/state")
        self.stack = BlockStack(cluster, self._open_devices)
        self.boots, self.is_on = 0, True
        self.is_defined, self.guest, self.memory = False, OFF, None
        self.has_migrated = False
        self.folder = Path(self.root, "images")
        self.folder.mkdir(parents=True)

    def disks(self):
        files = map(FileDisk, self.folder.iterdir())
        return [*(volume.disk for volume in self.stack.volumes.values()), *files]

    def lose_power(self):
        self.is_on, self.guest, self.has_migrated = False, OFF, False
        self.stack.lose_power()
        shutil.rmtree(self.root + RUN_DIR, ignore_errors=True)

    def boot(self):
        """The guest is marked for autostart."""
        self.is_on, self.boots = True, self.boots + 1
        with self.cluster.running_on(self):
            self.stack.boot()
            with suppress(Error):
                self.start()

    def leftovers(self):
        found = self.stack.leftovers() + kernel_files.entries(RUN_DIR)
        found += [*self.paths.records(journal.FOLDER), *self.paths.records(inhibit.FOLDER)]
        found += self.folder.glob(".*")
        return [each for each in found if each != "claims"]

    def device(self, disk):
        if self.cluster.route == FILES:
            return f"{self.folder}/db-{disk}"
        if self.cluster.mode == PLAIN:
            return self.stack.number_of(f"/dev/vg0/db-{disk}")
        return f"vm--db-{disk}"

    def _open_devices(self):
        return [] if self.guest == OFF else [self.device(disk) for disk in DISKS]

    def _check_start(self):
        """The hook refuses an inhibited guest, and QEMU needs its disks."""
        if why := inhibit.reason(self.paths, NAME):
            raise Refused(why)
        present = {*self.stack.mappings, *(each.uuid for each in self.stack.volumes.values())}
        present.update(map(str, self.folder.iterdir()))
        if not present.issuperset(map(self.device, DISKS)):
            raise Error("a disk is missing")

    # The migration driver.

    def describe_guest(self, name):
        if not self.is_defined and self.guest == OFF:
            raise Gone(f"there is no domain {name}")
        prefix = "/dev/vg0/db-" if self.cluster.mode == PLAIN else "/dev/vm-db/"
        prefix = f"{self.folder}/db-" if self.cluster.route == FILES else prefix
        drives = [Drive(disk, prefix + disk, is_live=self.guest != OFF) for disk in DISKS]
        return Manifest(self.hypervisor, NAME, None, self.guest, 1 << 30, drives, [], {})

    def state(self, name):
        self.cluster.check_process()
        return self.guest

    def send(self, guest, options, watch):
        cluster, peer = self.cluster, self.cluster.destination

        def phase(name):
            cluster.event(name)
            if not cluster.is_connected() or peer.boots != boots:
                raise Error("the connection to the destination has failed")

        def copy_disks():
            for disk in options.copied:
                theirs = peer.stack.disks_for(peer.device(disk), 0, "write")[0][0]
                theirs.blocks = dict(
                    self.stack.disks_for(self.device(disk), 0, "read")[0][0].blocks
                )
                theirs.flush()

        boots = peer.boots
        phase("prepare the guest")
        peer._check_start()
        peer.guest = IN_TRANSIT
        try:
            copy_disks()
            for second in range(cluster.disk_seconds):
                cluster.sleep(1)
                if not watch(Traffic((1 << 30) + second * cluster.disk_gain, 1 << 31, False)):
                    raise Error("the job was cancelled")
            if options.handover:
                options.handover.before_memory()
            phase("send the memory")
            if cluster.memory_seconds:
                cluster.sleep(cluster.memory_seconds)
            if not watch(None):
                raise Error("the job was cancelled")
            # QEMU stops a guest only when its requests have ended.
            while cluster.is_guest_waiting and options.handover:
                cluster.sleep(1)
            self.guest = IN_TRANSIT
            phase("send the last pages")
            copy_disks()
            if options.handover:
                options.handover.when_stopped()
                phase("ask the destination to finish")
            peer.guest, peer.memory = PAUSED, self.memory
            phase("receive the destination's answer")
        except Error:
            # libvirt resumes the guest, without knowing what the destination has.
            self.guest = RUNNING
            raise
        finally:
            if peer.guest == IN_TRANSIT and cluster.is_connected():
                peer.guest = OFF
        if options.handover:
            options.handover.when_released()
        cluster.run_background_calls()
        cluster.event("confirm")
        self.guest, self.has_migrated = OFF, True
        return SendResult(1 << 30, None)

    def has_left(self, name):
        return self.has_migrated

    def wake(self, guest):
        self.cluster.event("wake")
        if self.guest == IN_TRANSIT:
            self.guest = RUNNING

    def resume(self, name):
        self.cluster.event("resume")
        self.guest = RUNNING

    def start(self, guest=None):
        self.cluster.event("start")
        if not self.is_defined or self.guest != OFF:
            raise Error("the domain is not defined, or is already running")
        self._check_start()
        self.cluster.starts += 1
        self.guest, self.memory, self.has_migrated = RUNNING, self.cluster.writes, False

    def destroy(self, name):
        self.cluster.event("destroy")
        self.guest = OFF

    def install(self, guest):
        self.cluster.event("define")
        self.is_defined = True

    def remove(self, guest):
        self.cluster.event("undefine")
        self.is_defined = False

    def spare_memory(self):
        return 1 << 40

    def renamed(self, guest, renames):
        return guest

    def _nothing(self, *_):
        return []

    named_disks = obstacles = incompatibilities = may_have_resumed = _nothing
    hide_config = unhide_config = prepare_to_receive = stop_receiving = _nothing
    names_on_host = pool_folder = _nothing


class Ssh:
    """Replaces the ssh process. The product's peer answers each line that is written to it."""

    def __init__(self, cluster):
        self._cluster, self._boots = cluster, cluster.destination.boots
        self.stdin = self.stdout = self
        self._answer = b""
        self.server = peer_server.PeerServer(cluster.destination.paths)
        self.is_open = cluster.is_connected()

    def write(self, request):
        cluster, answer = self._cluster, b""
        cluster.event("request")
        if self._works():
            with suppress(Killed), cluster.running_on(cluster.destination, self._boots):
                answer = json.dumps(self.server.answer(json.loads(request))).encode() + b"\n"
            cluster.event("answer")
        if self._works():
            self._answer = answer
        else:
            cluster.sleep(10)

    def readline(self):
        line, self._answer = self._answer, b""
        return line

    def _works(self):
        cluster = self._cluster
        self.is_open &= cluster.is_connected() and cluster.destination.boots == self._boots
        return self.is_open

    def kill(self):
        self.is_open = False

    def flush(self):
        pass

    def wait(self):
        return 255


class Channel:
    """Replaces a stream's channel. The guest writes between the copier's read and its write."""

    def __init__(self, cluster, route):
        self._cluster, self._route, self._boots = cluster, route, cluster.destination.boots
        self._requests = bytearray()

    def open(self, disks):
        self._disks = [CopiedDisk(*disk) for disk in disks]
        self._check()

    def write(self, data):
        self._requests += data

    def flush(self):
        pass

    def read_answer(self):
        cluster, answer = self._cluster, io.BytesIO()
        requests, self._requests = io.BytesIO(self._requests), bytearray()
        cluster.event("batch")
        self._check()
        with suppress(Killed), cluster.running_on(cluster.destination, self._boots):
            assert locks.is_current(NAME, self._route.token)
            receiver.serve(self._disks, requests, answer)
        self._check()
        fields = json.loads(answer.getvalue())
        if "error" in fields:
            raise Error(fields["error"])
        return fields["result"]

    def interrupt(self):
        self._boots = None

    def _check(self):
        cluster = self._cluster
        if not cluster.is_connected() or cluster.destination.boots != self._boots:
            cluster.sleep(10)
            raise transport.PeerUnreachable("the channel has ended")


def at_once(function, *arguments):
    """Replaces a thread with a call."""
    future = Future()
    try:
        future.set_result(function(*arguments))
    except Exception as error:
        future.set_exception(error)
    return future


class BackgroundCall:
    """Replaces a thread. It runs when the guest has arrived, or when its result is needed."""

    def __init__(self, cluster, *call, **options):
        self._call, self._outcome = partial(*call, **options), None
        cluster.background = [self]

    def run(self):
        try:
            self._outcome = self._outcome or [self._call()]
        except Error as error:
            self._outcome = [error]

    def result(self):
        self.run()
        if isinstance(self._outcome[0], Error):
            raise self._outcome[0]
        return self._outcome[0]


class Cluster:
    def __init__(self, folder, monkeypatch, route, is_running=True):
        self.route, self.mode, self.lun = route, MODES.get(route, route), Disk()
        self.source, self.destination = (Host(self, name, folder) for name in ("host1", "host2"))
        self.hosts = self.source, self.destination
        self.now, self.outage_ends, self.is_cut = 1000, 0, False
        self.worker, self.is_guest_waiting, self.memory_seconds = None, False, 0
        self.disk_seconds = 0  # For how long QEMU chases the writes of the guest.
        self.disk_gain = 0  # The bytes by which it comes closer in each of those seconds.
        self.is_killed = self._is_watching = False
        self.current, self._current_boot = self.source, None
        self.background, self.events, self.step_name, self.faults = [], [], None, {}
        self.flushed, self.writes, self.starts = {}, 0, 0
        self.warnings, self.seconds, self.began = [], {}, 0
        self.reported = {}  # The last progress of each step, from 0 to 1.
        self._patch(monkeypatch)
        self._install_guest(is_running)

    # What a test does.

    def migrate(self, **options):
        """Return the worker's result, or None if the worker has died."""
        via = LUN if self.route == VIA else None
        if self.route == FILES:
            options["mappings"] = {str(self.source.folder): str(self.destination.folder)}
        return self._work(lambda: self.worker.start(Options("host2", via=via, **options)))

    def recover(self, abort):
        """Do what `migrate --resume` or `migrate --abort` does."""

        def resolve():
            if abort:
                self.worker.goal, self.worker.is_aborted = decision.BACK, True
            return self.worker.resolve()

        return self._work(resolve)

    def resolve_alone(self, host, abort):
        """Do what `migrate --peer-lost` does, while the other host stays off."""
        self.outage_ends = math.inf
        with self.running_on(host):
            return peer_lost.resolve(host.paths, journal.load(host.paths, NAME), abort)

    def is_unresolved(self):
        return bool(self.source.paths.records(journal.FOLDER))

    def strike(self, fault):
        """Cause one of the faults of tests/lab/migration/crashes.py, "abort", or a function's."""
        if callable(fault):
            fault(self)
            return
        self.outage_ends = self.now + OUTAGE
        self.is_cut |= "cut" in fault
        self.is_killed |= "kill" in fault or fault == "source-off"
        if fault.endswith("-off"):
            (self.source if fault == "source-off" else self.destination).lose_power()
        if fault == "abort":
            self.worker.goal, self.worker.is_aborted = decision.BACK, True

    def end_outage(self):
        self.is_cut = False
        for host in self.hosts:
            if not host.is_on:
                host.boot()

    def try_to_start(self):
        """Start the guest wherever that is possible, as an administrator might."""
        for host in self.hosts:
            with suppress(Error), self.running_on(host):
                if host.is_on:
                    host.start()
        self.run_guest()

    # The guest, and the safety rules.

    def run_guest(self):
        """Let a running guest read and write one block. Return whether it could."""
        running = [host for host in self.hosts if host.guest == RUNNING]
        if len(running) > 1:
            pytest.fail("the guest runs on both hosts")
        newest = set(self.flushed.values())
        copies = [[self.lun], *(host.disks() for host in self.hosts)]
        if not any(newest <= {b for disk in copy for b in disk.blocks.values()} for copy in copies):
            pytest.fail("no copy has the guest's newest data")
        return bool(running) and self._write(running[0], *BLOCKS[self.writes % len(BLOCKS)])

    def _write(self, host, name, at):
        if host.memory != self.writes:
            pytest.fail("the guest runs with memory that is older than its disks")
        try:
            reads, writes, flushes = (
                host.stack.disks_for(host.device(name), at, request)
                for request in ("read", "write", "flush")
            )
        except (Blocked, Failed):
            self.is_guest_waiting = True
            return False
        self.is_guest_waiting = False
        if reads[0][0].read(reads[0][1]) != self.flushed.get((name, at), b""):
            pytest.fail("the guest has read old data")
        host.memory = self.writes = self.writes + 1
        self.flushed[name, at] = data = b"write %d" % self.writes
        for disk, offset in writes:
            disk.write(offset, data)
        for disk, _ in flushes:
            disk.flush()
        return True

    def _install_guest(self, is_running):
        stack = self.source.stack
        if self.route == FILES:
            for disk in DISKS:
                Path(self.source.device(disk)).write_bytes(bytes(2 * BLOCK))
        elif self.mode == PLAIN:
            stack.volumes = {f"vg0/db-{disk}": Volume(2 * BLOCK, set()) for disk in DISKS}
        else:
            outer = stack.volumes["vg0/vm-db"] = Volume(1 << 24, {volumes.OWNED})
            # The disks are interleaved, so that the copy has another layout.
            logical = (linear(d, [("pv0", n, 1), ("pv0", n + 4, 1)]) for n, d in enumerate(DISKS))
            physical = block_stack.PHYSICAL.replace("%d", "0") % OLD
            text = (
                f"vm-db {{\nseqno = 1\nextent_size = 8\nphysical_volumes {{\n{physical}}}\n"
                f"logical_volumes {{\n{''.join(logical)}}}\n}}\n"
            )
            block_stack.label(outer.disk, OLD)
            outer.disk.write(block_stack.METADATA, text.encode())
        self.source.is_defined = True
        self.source.boot()
        assert all(self.run_guest() for _ in BLOCKS)
        self.source.guest = RUNNING if is_running else OFF

    # Processes, time and the network.

    @contextmanager
    def running_on(self, host, boot=None):
        """`boot` is given for the peer process, which dies with its host."""
        before = self.current, self._current_boot
        self.current, self._current_boot = host, boot
        try:
            yield
        finally:
            self.current, self._current_boot = before

    def check_process(self):
        host = self.current
        is_dead = self.is_killed if host is self.source else False
        if is_dead or not host.is_on or self._current_boot not in (None, host.boots):
            raise Killed

    def event(self, name):
        self.check_process()
        self.run_guest()
        self.events.append((self.step_name, name))
        if fault := self.faults.pop(len(self.events), None):
            self.strike(fault)
        self.check_process()

    def sleep(self, seconds):
        """Meanwhile the mirrors copy, the worker's other threads run, and an outage can end."""
        self.check_process()
        self.now += max(1, seconds)
        if self.now > self._deadline:
            pytest.fail("the worker waits for ever")
        if self.now >= self.outage_ends and not self.is_killed:
            self.end_outage()
        for host in self.hosts:
            host.stack.sync_mirrors()
        self.run_guest()
        if self.current is self.source and not self._is_watching:
            self._is_watching = True
            for watch in (self.worker.check_link, self.worker.source.check_mirror):
                with suppress(Error):
                    watch()
            self._is_watching = False

    def run_background_calls(self):
        for call in self.background:
            call.run()

    def is_connected(self):
        return not self.is_cut and self.destination.is_on

    def reachable_export(self, target):
        if target == LUN[2]:
            return Export(self.lun)
        export = self.destination.stack.exports.get(target)
        return export if export and export.is_enabled and self.is_connected() else None

    def _work(self, action):
        self.worker = runner.Runner(self.source.paths, self.source, NAME, self)
        self._deadline, self.warnings = self.now + LONGEST, []
        try:
            return summary.of_run(self.worker, action(), self)
        except Killed:
            return None
        except Error as error:
            return summary.of_refusal(NAME, error, str(error))
        finally:
            self.is_killed = self._is_watching = False
            self.step_name, self.background = None, []

    # The worker's reporter.

    def step(self, step):
        self.step_name, self.background = step, []
        self.event("begin")

    def progress(self, done, total):
        self.reported[self.step_name] = done / total

    def warning(self, message):
        self.warnings.append(message)

    def _patch(self, monkeypatch):
        def announced(function):
            def call(*arguments, **options):
                self.event(function.__name__)
                return function(*arguments, **options)

            return call

        def emit(event, message, *_, **__):
            if event == "failed":
                pytest.fail(message)

        clock = SimpleNamespace(monotonic=lambda: self.now, sleep=self.sleep)
        processes = SimpleNamespace(PIPE=None, Popen=lambda *_, **__: Ssh(self))
        policies = store.last_loaded(self.source.paths)
        patches = block_stack.replacements(lambda: self.current.stack) | {
            kernel_files: {
                "path": lambda name: name if "/images/" in name else self.current.root + name,
                "boot_id": lambda: f"{self.current.name}-{self.current.boots}",
            },
            files: {name: announced(getattr(files, name)) for name in ("write_record", "remove")},
            log: {"emit": emit},
            store: {"load": lambda paths: policies},
            detect: {"connect_for_migration": lambda paths: self.current},
            transport: {
                "subprocess": processes,
                "PROTOCOLS": [1] if self.route in (DIRECT, PLAIN) else transport.PROTOCOLS,
            },
            channel: {"Channel": partial(Channel, self)},
            session: {"MOST_WRITERS": 1},
            **{module: {"in_background": at_once} for module in (copier, disk_copy, stream)},
            handover: {"time": clock, "in_background": at_once},
            guest_transfer: {"time": clock, "in_background": partial(BackgroundCall, self)},
            peer_lost: {"in_background": lambda *_: None},
            peer_server: {"in_background": lambda *_: None},
            preflight_destination: {"_port": lambda address, needed: 3260},
            runner: {"time": clock},
            endpoint: {"time": clock},
            steps: {"time": clock, "in_background": partial(BackgroundCall, self)},
        }
        for owner, members in patches.items():
            for name, fake in members.items():
                monkeypatch.setattr(owner, name, fake)
