"""Device-mapper, LVM and open-iscsi during one copy of the disk vm-db/root."""

from types import SimpleNamespace

from tests.unit.storage.metadata import NEW, OLD, group, linear
from vm_iopolicy.host import log
from vm_iopolicy.migration import DIRECT, LOCAL, LUN, endpoint
from vm_iopolicy.migration import journal as journals
from vm_iopolicy.storage import device_mapper, iscsi_initiator, lvm, mirror
from vm_iopolicy.util.errors import Error

DISK, MIRROR = "vm--db-root", "vm--db-pvmove0"
DEVICES = {LOCAL: "/dev/vg0/vm-db", LUN: "/dev/sdb"}
UUIDS = {LOCAL: OLD, LUN: NEW}
LAYOUTS = {
    place: group({"pv0": uuid}, [linear("root", [("pv0", 0, 4)])]) for place, uuid in UUIDS.items()
}
LINK = ["192.0.2.10", 3260, "iqn.2026-12.invalid.test:db", 0, {}]
TIMEOUT = 20


class FakeStorage:
    """The mirror is in sync. `events` lists each action with the journal's `place` then."""

    def __init__(self, root, paths, monkeypatch, place=LOCAL, to=LUN):
        self.root, self.paths = root, paths
        self.events, self.before = [], {}
        self.mirror = device_mapper.Mirror(8, 8, "AA")
        self.beneath, self.is_suspended, self.is_failing = MIRROR, False, False
        self._mappings, self._loaded, self.now = [DISK, MIRROR], None, 1000
        for each, uuid in UUIDS.items():
            self.label(each, uuid)
        self.endpoint = endpoint.Endpoint(paths, None, "db")
        self.endpoint.record = journals.Journal(
            id="1",
            role=journals.SOURCE,
            peer="host2",
            mode=DIRECT,
            guest={"name": "db"},
            options={"host": "host2", "link_timeout": TIMEOUT},
            volumes={"vg0/vm-db": {}},
            link=LINK,
            place=place,
            layout=LAYOUTS[place],
            hop={"to": to, "uuid": UUIDS[to], "moved": LAYOUTS[to]},
        )
        journals.save(paths, self.endpoint.record)
        fakes = {
            device_mapper: {
                "devices": lambda: {name: name for name in self._mappings},
                "is_suspended": lambda name: name == DISK and self.is_suspended,
                "beneath": lambda name: [self.beneath],
                "number_of": lambda device: device,
                "kernel_name": lambda device: device,
                "mirror": lambda group: self.mirror if MIRROR in self._mappings else None,
                "load": self._load,
                "suspend": self._suspend,
                "resume": self._resume,
                "remove": self._remove,
            },
            mirror: {"bypass": self._bypass},
            lvm.InnerLvm: {
                "flush": lambda inner: self._do(f"flush {inner.devices[0]}"),
                "restore": lambda inner, layout: self._do(f"describe {inner.devices[0]}"),
            },
            iscsi_initiator: {
                "device": lambda link: DEVICES[LUN],
                "is_failing": lambda target: self.is_failing,
                "log_out": lambda target: self._do("log out"),
            },
            endpoint: {"time": SimpleNamespace(monotonic=lambda: self.now)},
            log: {"emit": lambda *_: None},
        }
        for owner, members in fakes.items():
            for name, fake in members.items():
                monkeypatch.setattr(owner, name, fake)

    @property
    def journal(self):
        return journals.load(self.paths, "db")

    def label(self, place, uuid):
        path = self.root / DEVICES[place][1:]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(512) + b"LABELONE".ljust(32) + uuid.replace("-", "").encode())

    def silence(self, seconds):
        self.is_failing = True
        self.endpoint.check_link()
        self.now += seconds
        self.endpoint.check_link()

    def fail_once(self, event):
        def fail():
            raise Error(f"cannot {event}")

        self.before[event] = fail

    def has_logged_out(self):
        return "log out" in dict(self.events)

    def rests_on(self):
        """Return the data's place. Assert that the kernel agrees, and that the copy has ended."""
        journal = self.journal
        assert (self._mappings, self.is_suspended, journal.hop) == ([DISK], False, None)
        assert (self.beneath, journal.layout) == (DEVICES[journal.place], LAYOUTS[journal.place])
        return journal.place

    def _do(self, event):
        self.before.pop(event, lambda: None)()
        self.events.append((event, self.journal.place))

    def _bypass(self, layout):
        self._do("bypass")
        self.mirror = None

    def _load(self, name, table, writable):
        self._do("load")
        self._loaded = table.split()[3]

    def _suspend(self, names):
        self._do("suspend")
        self.is_suspended = True

    def _resume(self, names):
        device = self._loaded or self.beneath
        self._do(f"resume on {device}")
        self.beneath, self._loaded, self.is_suspended = device, None, False

    def _remove(self, names):
        self._mappings = [name for name in self._mappings if name not in names]
