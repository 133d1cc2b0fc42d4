"""One host's LVM, device-mapper and iSCSI, with real data on disks that have a volatile cache.

The fakes interpret the product's own `lvm` and `dmsetup` commands, and a guest's requests follow
the tables that the product has loaded. A block, an extent and a mirror's region are all 4 KiB.
"""

import functools
import itertools
from dataclasses import dataclass, field
from pathlib import Path

from vm_iopolicy.host import commands
from vm_iopolicy.host.commands import CommandFailed
from vm_iopolicy.storage import (
    block_io,
    device_mapper,
    iscsi_initiator,
    iscsi_target,
    lvm,
    volumes,
    wireguard,
    write_trace,
)
from vm_iopolicy.storage.lvm_metadata import Layout
from vm_iopolicy.util.errors import Error

BLOCK, SECTOR = 4096, 512
LABEL, METADATA = 0, BLOCK  # Their offsets on a physical volume.
PHYSICAL = 'pv%d {\nid = "%s"\npe_start = 8192\npe_count = 64\n}\n'
OLD_LEG, NEW_LEG = -6, -4  # Their columns in the table of a mirror.
NUMBERS = itertools.count()
PARSE_ONCE = staticmethod(functools.lru_cache(Layout.parse))  # It saves a tenth of the time.


class Blocked(Exception):
    """The request waits, for a suspended mapping or for a dead link."""


class Failed(Exception):
    """The request ends with an I/O error."""


class Disk:
    def __init__(self):
        self.blocks, self.durable = {}, {}
        self.fails = None  # Every "read", "write" or "flush" can fail.

    def read(self, at):
        return self.blocks.get(at, b"")

    def write(self, at, data):
        self.blocks[at] = data

    def flush(self):
        self.durable = dict(self.blocks)

    def lose_cache(self):
        self.blocks = dict(self.durable)


class FileDisk:
    """A real file, with the methods of a Disk. It has no volatile cache."""

    fails = None

    def __init__(self, path):
        self.path = path

    @property
    def blocks(self):
        return {at: self.read(at) for at in range(0, self.path.stat().st_size, BLOCK)}

    @blocks.setter
    def blocks(self, blocks):
        for at, data in blocks.items():
            self.write(at, data)

    def read(self, at):
        return self.path.read_bytes()[at : at + BLOCK].rstrip(b"\0")

    def write(self, at, data):
        with self.path.open("r+b") as file:
            file.seek(at)
            file.write(data.ljust(BLOCK, b"\0"))

    def flush(self):
        pass


@dataclass
class Volume:
    """A logical volume in the host's own volume group."""

    size: int
    tags: set
    disk: Disk = field(default_factory=Disk)
    uuid: str = field(default_factory=lambda: f"lv{next(NUMBERS)}")


@dataclass
class Export:
    disk: Disk
    is_enabled: bool = True


@dataclass
class Mapping:
    uuid: str
    table: list
    loaded: list | None = None
    is_suspended: bool = False
    synced: int = 0
    health: str = "AA"

    def __post_init__(self):
        self.synced = self.blocks if "nosync" in self.table[0] else 0

    @property
    def is_mirror(self):
        return self.table[0][2] == "mirror"

    @property
    def blocks(self):
        return sum(int(row[1]) for row in self.table) * SECTOR // BLOCK

    @property
    def devices(self):
        columns = {"linear": [3], "delay": [3, 6, 9], "mirror": [OLD_LEG, NEW_LEG]}
        return sorted({row[column] for row in self.table for column in columns[row[2]]})


class BlockStack:
    """A device's number is also its name: an LV's UUID, a mapping's name, or sdN for a session."""

    def __init__(self, cluster, held_by_guest):
        self.cluster, self._held_by_guest = cluster, held_by_guest
        self.volumes, self.node_records = {}, set()
        self.mappings, self.sessions, self.exports, self.tunnels = {}, {}, {}, set()
        self.traces = set()

    def lose_power(self):
        self.mappings, self.sessions, self.exports, self.tunnels = {}, {}, {}, set()
        self.traces = set()
        for volume in self.volumes.values():
            volume.disk.lose_cache()

    def boot(self):
        """Do what vm-iopolicy-volumes.service does."""
        for full_name, volume in self.volumes.items():
            if volumes.OWNED in volume.tags:
                self._activate([f"/dev/{full_name}"])

    def leftovers(self):
        found = [*self.sessions, *self.node_records, *self.exports, *self.tunnels, *self.traces]
        found += [name for name in self.mappings if "pvmove" in name]
        return found + [tag for v in self.volumes.values() for tag in v.tags - {volumes.OWNED}]

    # Requests.

    def disks_for(self, device, at, request):
        """Return each disk and offset that a "read", a "write" or a "flush" reaches."""
        if not (mapping := self.mappings.get(device)):
            return [(self._disk(device), at)]
        if mapping.is_suspended:
            raise Blocked
        row = next(row for row in reversed(mapping.table) if int(row[0]) * SECTOR <= at)
        at -= int(row[0]) * SECTOR
        if not mapping.is_mirror:
            column = 3 + (3 * ("read", "write", "flush").index(request) if row[2] == "delay" else 0)
            return self.disks_for(row[column], at + int(row[column + 1]) * SECTOR, request)
        found = self.disks_for(row[OLD_LEG], at, request)
        if request == "write" and at < mapping.synced * BLOCK:
            try:
                found += self.disks_for(row[NEW_LEG], at, request)
                if found[-1][0].fails == "write":
                    raise Failed
            except Failed:
                mapping.health = "AD"
                raise Blocked from None
        return found

    def sync_mirrors(self):
        """Copy half of each mirror's blocks."""
        for mirror in (each for each in self.mappings.values() if each.is_mirror):
            old_leg, new_leg = mirror.table[0][OLD_LEG], mirror.table[0][NEW_LEG]
            for block in range(mirror.synced, mirror.blocks)[: mirror.blocks // 2]:
                try:
                    ((old, old_at),) = self.disks_for(old_leg, block * BLOCK, "read")
                    ((new, new_at),) = self.disks_for(new_leg, block * BLOCK, "write")
                except Failed:
                    mirror.health = "AD"
                    break
                except Blocked:
                    break
                new.write(new_at, old.read(old_at))
                mirror.synced += 1

    def open(self, path):
        """Return the disk behind a path. Like a real process, wait while its link is dead."""
        self.cluster.check_process()
        device = self.number_of(path)
        while True:
            try:
                return self._disk(device)
            except Blocked:
                self.cluster.sleep(1)
            except Failed:
                raise Error(f"cannot use {path}: Input/output error") from None

    def number_of(self, path):
        name = path.removeprefix("/dev/")
        return self.volumes[name].uuid if name in self.volumes else name

    def _disk(self, device):
        if device.startswith("/"):
            return FileDisk(Path(device))
        for volume in self.volumes.values():
            if volume.uuid == device:
                return volume.disk
        for target, name in self.sessions.items():
            if name == device:
                if export := self.cluster.reachable_export(target):
                    return export.disk
                raise Blocked
        raise Failed

    def _is_open(self, device):
        exported = [each.disk for each in self.exports.values()]
        return (
            device in self._held_by_guest()
            or any(device in mapping.devices for mapping in self.mappings.values())
            or any(v.uuid == device and v.disk in exported for v in self.volumes.values())
        )

    # Commands.

    def run(self, program, command, *words, feed="", **_):
        flags = [word.partition("=")[::2] for word in words if word.startswith("--")]
        operands = [word for word in words if not word.startswith("-")]
        if program == "wipefs":
            return "LVM2_member" if self.open(words[-1]).read(LABEL) else ""
        if command not in ("status", "config", "vgcfgbackup"):
            self.cluster.event(f"{program} {command}")
        if program == "dmsetup":
            return "".join(self._dmsetup(command, name, dict(flags), feed) for name in operands)
        assert program == "lvm"
        if "--devices" in words:
            return self._inner_lvm(command, operands[0].split(","), operands[2:], dict(flags))
        return self._host_lvm(command, operands, flags)

    def _dmsetup(self, command, name, flags, feed):
        table, mapping = [line.split() for line in feed.splitlines()], self.mappings.get(name)
        if (command == "create") == bool(mapping):
            raise CommandFailed(f"dmsetup cannot {command} {name}")
        match command:
            case "create":
                self.mappings[name] = Mapping(flags["--uuid"], table)
            case "load" | "clear":
                mapping.loaded = table
            case "suspend":
                mapping.is_suspended = True
            case "resume":
                self.mappings[name] = mapping = (
                    Mapping(mapping.uuid, mapping.loaded) if mapping.loaded else mapping
                )
                mapping.is_suspended = False
            case "remove":
                if self._is_open(name):
                    raise CommandFailed(f"dmsetup failed: {name} is busy")
                del self.mappings[name]
            case "status" if mapping.is_mirror:
                return (
                    f"Name: {name}\nEvent number: {int(mapping.synced == mapping.blocks)}\n"
                    f"UUID: {mapping.uuid}\n"
                    f"0 1 mirror 2 a b {mapping.synced}/{mapping.blocks} 1 {mapping.health} 1 core"
                )
        return ""

    def _host_lvm(self, command, operands, flags):
        def values(flag):
            return {value for name, value in flags if name == flag}

        if command == "config":
            return "scan_lvs=0"
        if command == "lvcreate":
            full_name, size = f"{operands[0]}/{dict(flags)['--name']}", dict(flags)["--size"]
            if full_name in self.volumes:
                raise CommandFailed(f"lvm failed: {full_name} exists")
            self.volumes[full_name] = Volume(int(size[:-1]), values("--addtag"))
        elif operands[0] not in self.volumes:
            raise CommandFailed(f"lvm failed: there is no {operands[0]}")
        elif command == "lvrename":
            self.volumes[operands[1]] = self.volumes.pop(operands[0])
        elif command == "lvremove":
            if self._is_open(self.volumes[operands[0]].uuid):
                raise CommandFailed(f"lvm failed: {operands[0]} is in use")
            del self.volumes[operands[0]]
        else:
            assert command == "lvchange"
            for volume in (self.volumes[full_name] for full_name in operands):
                volume.tags = volume.tags - values("--deltag") | values("--addtag")
        return ""

    def _inner_lvm(self, command, paths, operands, flags):
        disks = [self.open(path) for path in paths]
        if command == "pvcreate":
            label(disks[0], operands[0])
        elif command == "vgextend":
            text, head = self._metadata(paths), "physical_volumes {\n"
            if len(Layout.parse(text).physical_uuids) > 1:
                raise CommandFailed("lvm failed: a physical volume of the group is missing")
            added = PHYSICAL % (next(NUMBERS), _uuid(disks[1]))
            for disk in disks:
                disk.write(METADATA, text.replace(head, head + added).encode())
        elif command == "vgcfgbackup":
            Path(flags["--file"]).write_text(self._metadata(paths))
        elif command == "vgcfgrestore":
            text = Path(flags["--file"]).read_text()
            if Layout.parse(text).physical_uuids != [_uuid(disks[0])]:
                raise CommandFailed("lvm failed: the physical volume is missing")
            disks[0].write(METADATA, text.encode())
        else:
            assert command == "vgchange"
            self._activate(paths)
        return ""

    def _metadata(self, paths):
        if not (text := self.open(paths[0]).read(METADATA)):
            raise CommandFailed("lvm failed: the volume group was not found")
        return text.decode()

    def _activate(self, paths):
        layout = Layout.parse(self._metadata(paths))
        if layout.physical_uuids != [_uuid(self.open(paths[0]))]:
            raise CommandFailed("lvm failed: a physical volume of the group is missing")
        for name in layout.names:
            rows = layout.table(name, self.number_of(paths[0])).splitlines()
            mapping = Mapping("LVM-", [row.split() for row in rows])
            self.mappings.setdefault(device_mapper.name_of(layout.name, name), mapping)

    def report(self, view, kind):
        self.cluster.check_process()
        if kind == "pv":
            sizes = {"vg_free": 1 << 40, "vg_extent_size": BLOCK}
            return [{"vg_name": "vg0", "pv_name": "/dev/pv", **sizes}]
        if isinstance(view, lvm.InnerLvm):
            layout = Layout.parse(self._metadata(view.devices))
            return [
                self._row(f"{layout.name}/{name}", device_mapper.name_of(layout.name, name), 0, [])
                for name in layout.names
            ]
        return [
            self._row(full_name, v.uuid, v.size, v.tags) for full_name, v in self.volumes.items()
        ]

    def _row(self, full_name, device, size, tags):
        group, name = full_name.split("/")
        row = {"vg_name": group, "lv_name": name, "lv_uuid": device, "lv_size": size}
        row |= {"lv_attr": "-wi-ao" if self._is_open(device) else "-wi-a-"}
        return row | {"lv_tags": ",".join(tags), "origin": "", "pool_lv": ""}

    # iSCSI.

    def log_in(self, link):
        self.cluster.event("log in")
        self.node_records.add(link.target)
        if link.target not in self.sessions:
            if not self.cluster.reachable_export(link.target):
                raise CommandFailed(f"iscsiadm failed: cannot log in to {link}")
            self.sessions[link.target] = f"sd{next(NUMBERS)}"
        return self.device_of(link)

    def log_out(self, target):
        self.cluster.event("log out")
        self.sessions.pop(target, None)

    def forget(self, target):
        self.log_out(target)
        self.node_records.discard(target)

    def session(self, target):
        return self.sessions.get(target)

    def device_of(self, link):
        return f"/dev/{self.sessions[link.target]}" if link.target in self.sessions else None

    def is_failing(self, target):
        return target in self.sessions and not self.cluster.reachable_export(target)

    def export(self, name, volume, link, initiator, fua):
        self.cluster.event("export")
        self.exports[link.target] = Export(self.open(volume))

    def fence(self, link):
        self.cluster.event("fence")
        if link.target in self.exports:
            self.exports[link.target].is_enabled = False

    def withdraw(self, name, link):
        self.cluster.event("withdraw")
        self.exports.pop(link and link.target, None)

    # WireGuard.

    def create_tunnel(self, name, ports=()):
        self.cluster.event("create the tunnel")
        self.tunnels.add(name)
        return wireguard.End("key", 1)

    def remove_tunnel(self, name):
        if name in self.tunnels:
            self.cluster.event("remove the tunnel")
            self.tunnels.remove(name)


class Device:
    """Replaces block_io.Device."""

    def __init__(self, stack, path):
        self._stack, self._path = stack, path
        volume = stack.volumes.get(path.removeprefix("/dev/"))
        self.size = volume.size if volume else 1 << 30

    def is_hole(self, offset, length):
        return not any(offset <= at < offset + length for at in self._stack.open(self._path).blocks)

    def write(self, offset, data):
        disk = self._disk("write")
        for at in range(0, len(data), BLOCK):
            disk.write(offset + at, bytes(data[at : at + BLOCK]).rstrip(b"\0"))

    def read(self, offset, length):
        data = bytearray(length)
        for at, block in self._disk("read" if offset else "read the label").blocks.items():
            if offset <= at < offset + length:
                data[at - offset : at - offset + len(block)] = block
        return memoryview(data)

    def zero(self, offset, length):
        self._stack.cluster.event("zero")
        disk = self._stack.open(self._path)
        disk.blocks = {at: b for at, b in disk.blocks.items() if not offset <= at < offset + length}

    def flush(self):
        self._stack.cluster.event("flush")
        self._disk("flush").flush()

    def sector(self):
        return SECTOR

    def close(self):
        pass

    def _disk(self, request):
        disk = self._stack.open(self._path)
        if disk.fails == request:
            raise Error(f"cannot {request} {self._path}: Input/output error")
        return disk


def label(disk, uuid):
    disk.write(LABEL, bytes(512) + b"LABELONE".ljust(32) + uuid.replace("-", "").encode())
    disk.blocks.pop(METADATA, None)


def _uuid(disk):
    digits = disk.read(LABEL)[544:].decode()
    return "-".join([digits[:6], *(digits[at : at + 4] for at in range(6, 26, 4)), digits[26:]])


def replacements(stack):
    """Return what to patch, by module. `stack` returns the stack of the host whose code runs."""

    def method(name):
        def call(*arguments, **options):
            return getattr(stack(), name)(*arguments, **options)

        return call

    def device(path, writable=False, real=block_io.Device):
        return Device(stack(), path) if path.startswith("/dev/") else real(path, writable)

    return {
        commands: {"run": method("run")},
        lvm.Lvm: {"report": lambda view, kind, *_: stack().report(view, kind)},
        lvm.InnerLvm: {"flush": lambda view: [Device(stack(), d).flush() for d in view.devices]},
        block_io: {
            "Device": device,
            "first_data": lambda path, *_: min(stack().open(path).blocks, default=None),
        },
        Layout: {"parse": PARSE_ONCE},
        device_mapper: {
            "devices": lambda: {name: name for name in stack().mappings},
            "is_suspended": lambda name: stack().mappings[name].is_suspended,
            "beneath": lambda name: stack().mappings[name].devices,
            "number": lambda name: name,
            "number_of": method("number_of"),
            "kernel_name": method("number_of"),
            "sectors": lambda name: stack().mappings[name].blocks * BLOCK // SECTOR,
        },
        iscsi_initiator: {
            **{name: method(name) for name in ("log_in", "log_out", "forget", "is_failing")},
            "device": method("device_of"),
            "session": method("session"),
            "own_name": lambda: f"iqn.{id(stack())}",
        },
        wireguard: {
            "create": method("create_tunnel"),
            "remove": method("remove_tunnel"),
            "addresses_in_use": list,
            **dict.fromkeys(("connect", "check_available"), lambda *_: None),
        },
        write_trace: {
            "start": lambda name, device: stack().traces.add(name),
            "stop": lambda name: stack().traces.difference_update([name]),
        },
        iscsi_target: {
            **{name: method(name) for name in ("export", "fence", "withdraw")},
            "check_installed": lambda: None,
        },
    }
