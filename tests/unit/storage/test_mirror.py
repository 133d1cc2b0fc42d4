"""The mirror's tables and status. A wrong sector here is another disk's data."""

import pytest

from tests.unit.storage.metadata import EXTENT, NEW, OLD
from tests.unit.storage.test_lvm_metadata import moving
from vm_iopolicy.storage import device_mapper, lvm, mirror
from vm_iopolicy.storage.device_mapper import Mirror

MIRROR = "vm--db-pvmove0"
READ, WRITE, FLUSH = range(3)
STATUS = """\
Name:              vm--db-pvmove0
State:             ACTIVE
Read Ahead:        256
Tables present:    LIVE
Open count:        1
Event number:      {events}
Major, minor:      254, 6
Number of targets: 1
UUID: {uuid}

{line}
"""
OURS, LVMS = "LVM-vm-iopolicy-0123456789abcdef", "LVM-" + "Zx81" * 16


class FakeMapper:
    """A mapping's name is also its number. `history` has the live tables after each resume."""

    def __init__(self, monkeypatch, extended):
        self.live, self.loaded, self.history = {}, {}, []
        monkeypatch.setattr(lvm.InnerLvm, "layout", lambda inner, name: extended)
        monkeypatch.setattr(device_mapper, "number_of", lambda device: device)
        monkeypatch.setattr(device_mapper, "create_hidden", self._create)
        monkeypatch.setattr(device_mapper, "load", self._load)
        monkeypatch.setattr(device_mapper, "resume", self._resume)

    def places(self, device, sector, kind):
        """The physical volumes that a request reaches, each with its offset in bytes."""
        if device not in self.live:
            return [(device, sector * 512)]
        ((start, _, target, *words),) = [
            line for line in self.live[device] if 0 <= sector - int(line[0]) < int(line[1])
        ]
        beneath = {
            "linear": [words],
            "delay": [words[3 * kind : 3 * kind + 2]],
            "mirror": [words[4:6], words[6:8]],
        }[target]
        return [
            place
            for name, offset in beneath
            for place in self.places(name, int(offset) + sector - int(start), kind)
        ]

    def _create(self, name, table):
        self._load(name, table, writable=True)
        self._resume([name])
        return name

    def _load(self, name, table, writable):
        lines, end = [line.split() for line in table.splitlines()], 0
        for start, length, *_ in lines:
            assert int(start) == end and int(length) > 0
            end += int(length)
        self.loaded[name] = lines

    def _resume(self, names):
        self.live.update({name: self.loaded.pop(name) for name in names})
        self.history.append(dict(self.live))


@pytest.mark.parametrize("throttled", [False, True])
def test_writes_reach_both_copies_and_the_rest_only_the_original(monkeypatch, throttled):
    for seed in range(30):
        before, extended, _ = moving(seed)
        fake = FakeMapper(monkeypatch, extended)
        moved = mirror.start(before, OLD, NEW, NEW, throttled)
        for name in before.names:
            (new,) = moved.spans(name)
            for old in before.spans(name):
                for at in (*range(0, old.length, EXTENT), old.length - 512):
                    request = f"vm--db-{name}", (old.start + at) // 512
                    both = [(OLD, old.offset + at), (NEW, new.offset + old.start + at)]
                    assert fake.places(*request, WRITE) == both, seed
                    assert fake.places(*request, READ) == both[:1], seed
                    assert fake.places(*request, FLUSH) == both[:1], seed


@pytest.mark.parametrize("throttled", [False, True])
def test_the_mirror_holds_failures_and_has_regions_that_the_kernel_accepts(monkeypatch, throttled):
    for seed in range(30):
        before, extended, _ = moving(seed)
        fake = FakeMapper(monkeypatch, extended)
        mirror.start(before, OLD, NEW, NEW, throttled)
        (line,) = fake.live[MIRROR]
        length, region = int(line[1]), int(line[5])
        assert line[-1] == "handle_errors" and length * 512 == before.used
        assert region <= length and region.bit_count() == 1


def test_the_copy_begins_only_when_every_disk_writes_through_the_mirror(monkeypatch):
    before, extended, _ = moving(1)
    fake = FakeMapper(monkeypatch, extended)
    mirror.start(before, OLD, NEW, NEW, throttled=False)
    without = [live for live in fake.history if MIRROR in live and live[MIRROR][0][2] != "mirror"]
    assert all(MIRROR in without[-1][f"vm--db-{name}"][0] for name in before.names)


@pytest.mark.parametrize(
    ("uuid", "events", "line", "expected"),
    [
        (OURS, 0, "0 131072 mirror 2 254:3 254:4 1/2 1 AA 1 core", Mirror(1, 2, "AA", True, 0)),
        (OURS, 2, "0 131072 mirror 2 254:3 254:4 1/2 1 AD 1 core", Mirror(1, 2, "AD", True, 2)),
        (LVMS, 1, "0 131072 mirror 2 254:3 254:4 2/2 1 AA 1 core", Mirror(2, 2, "AA", False, 1)),
        (OURS, 2, "0 131072 linear ", None),
        (OURS, 0, "", None),
    ],
)
def test_the_status_of_our_mirror_and_of_pvmoves(monkeypatch, uuid, events, line, expected):
    monkeypatch.setattr(device_mapper, "devices", lambda: {MIRROR: "dm-6"})
    said = STATUS.format(uuid=uuid, events=events, line=line)
    monkeypatch.setattr(device_mapper, "run", lambda *_: said)
    assert device_mapper.mirror("vm-db") == expected


@pytest.mark.parametrize(
    ("synced", "events", "has_failed"), [(1, 0, False), (2, 0, False), (2, 1, False), (1, 1, True)]
)
def test_an_event_shows_a_failure_that_the_letters_have_lost(synced, events, has_failed):
    assert bool(Mirror(synced, 2, "AA", events=events).fault) == has_failed
