"""Where each disk's bytes lie. A wrong extent here is another disk's data."""

import itertools
import random
import re
from pathlib import Path

import pytest

from tests.unit.storage.metadata import EXTENT, HEADS, MIB, NEW, OLD, atomic_mirror, group, linear
from vm_iopolicy.errors import Error
from vm_iopolicy.storage.layout import Layout

SAMPLE = (Path(__file__).parent / "samples/two-disks.vg").read_text()
KEYS = {"pv0": OLD, "pv1": NEW}
LOCKED = '"READ", "WRITE", "VISIBLE", "LOCKED"'


def scatter(rng, count):
    """That many extents of a PV, in stretches of any length and order."""
    stretches = [range(at, at + rng.randint(1, 8)) for at in range(0, 480, 8)]
    rng.shuffle(stretches)
    return [*itertools.chain(*stretches)][:count]


def runs(rng, beneath, extents):
    """LVM does not always join segments that touch."""
    found = []
    for extent in extents:
        if found and found[-1][1] + found[-1][2] == extent and rng.random() < 0.9:
            found[-1][2] += 1
        else:
            found.append([beneath, extent, 1])
    return found


def moving(seed):
    """A group before and during a move, and by PV the extents that each LV truly has there."""
    rng = random.Random(seed)
    sizes = {f"disk{n}": rng.randint(1, 25) for n in range(rng.randint(1, 4))}
    total = sum(sizes.values())
    legs = {uuid: scatter(rng, total) for uuid in (OLD, NEW)}
    cuts = sorted({0, total, *rng.choices(range(total), k=6)})
    pieces = [range(*each) for each in itertools.pairwise(cuts)]
    rng.shuffle(pieces)
    unused = itertools.chain(*pieces)
    mirrored = {name: [*itertools.islice(unused, size)] for name, size in sizes.items()}
    truth = {
        uuid: {name: [leg[at] for at in places] for name, places in mirrored.items()}
        for uuid, leg in legs.items()
    }
    before = group({"pv0": OLD}, [linear(n, runs(rng, "pv0", e)) for n, e in truth[OLD].items()])
    volumes = [linear(name, runs(rng, "pvmove0", at), LOCKED) for name, at in mirrored.items()]
    volumes.append(atomic_mirror(total))
    for n, (key, uuid) in enumerate(KEYS.items()):
        volumes.append(linear(f"pvmove0_mimage_{n}", runs(rng, key, legs[uuid]), '"READ", "WRITE"'))
    return Layout.parse(before), Layout.parse(group(KEYS, volumes)), truth


def offsets(layout, name):
    """Of each extent in turn, by the table that the kernel is given."""
    found = []
    for line in layout.table(name, "8:0").splitlines():
        start, length, _, _, offset = line.split()
        assert int(start) * 512 == len(found) * EXTENT
        found += range(int(offset) * 512, (int(offset) + int(length)) * 512, EXTENT)
    return found


def test_what_a_backup_says():
    layout = Layout.parse(SAMPLE)
    assert (layout.name, layout.names) == ("vm-web+201", ["root", "2026-seed"])
    assert layout.physical_uuids == ["c7Kd#2-Pq1w-9Zr!-Tt4e-Uu8i-Oo3p-Aa6sDd"]
    assert (layout.size("root"), layout.used, layout.obstacles()) == (60 * MIB, 68 * MIB, [])
    assert [*map(layout.is_writable, layout.names)] == [True, False]
    assert layout.table("root", "8:0") == "0 81920 linear 8:0 8192\n81920 40960 linear 8:0 106496\n"


def test_all_but_comments_and_spacing_is_written_back():
    def bare(text):
        return "".join(re.sub(r"(^|\t+)#.*", "", text, flags=re.MULTILINE).split())

    text = Layout.parse(SAMPLE).text()
    assert bare(text) == bare(SAMPLE)
    assert re.search("description = .*", SAMPLE)[0] in text
    assert Layout.parse(text).text() == text


@pytest.mark.parametrize(
    "text", ["", "not metadata", "vg {\n}", "vg { extent_size = big }", SAMPLE.split('"pv0", 0')[0]]
)
def test_what_is_not_metadata(text):
    with pytest.raises(Error, match="cannot read LVM's metadata"):
        Layout.parse(text)


@pytest.mark.parametrize(
    ("old", "new"), [('"striped"', '"thin"'), ("stripe_count = 1", "stripe_count = 2")]
)
def test_only_linear_volumes_can_move(old, new):
    root, seed = Layout.parse(SAMPLE.replace(old, new)).obstacles()
    assert "/root is" in root and "/2026-seed is" in seed


def test_a_group_on_two_volumes_cannot():
    (obstacle,) = Layout.parse(group(KEYS, [linear("root", [("pv0", 0, 1)])])).obstacles()
    assert "2 physical volumes" in obstacle


@pytest.mark.parametrize("uuid", [OLD, NEW], ids=["old", "new"])
def test_each_leg_of_a_move_has_its_true_extents(uuid):
    for seed in range(100):
        _, during, truth = moving(seed)
        text = during.text()
        landed = Layout.parse(during.landed_on(uuid).text())
        assert {name: offsets(landed, name) for name in landed.names} == {
            name: [HEADS[uuid] + extent * EXTENT for extent in extents]
            for name, extents in truth[uuid].items()
        }, seed
        assert (landed.physical_uuids, landed.obstacles()) == ([uuid], [])
        assert not re.search("pvmove|LOCKED", landed.text())
        assert all(map(landed.is_writable, landed.names))
        assert during.text() == text


def test_what_has_landed_is_newer_and_counts_its_segments():
    volumes = [
        linear("root", [("pvmove0", 0, 2), ("pvmove0", 2, 3)], LOCKED),
        atomic_mirror(5),
        linear("pvmove0_mimage_0", [("pv0", 9, 2), ("pv0", 0, 3)]),
        linear("pvmove0_mimage_1", [("pv1", 0, 5)]),
    ]
    text = Layout.parse(group(KEYS, volumes)).landed_on(NEW).text()
    assert "seqno = 8\n" in text and 'id = "id-root"\n' in text
    assert re.findall(r"segment\w+ [={] ?\d*", text) == ["segment_count = 1", "segment1 {"]


def test_a_volume_that_pvmove_has_partly_passed_over_is_refused():
    volumes = [
        linear("root", [("pvmove0", 0, 2), ("pv0", 2, 1)], LOCKED),
        atomic_mirror(2),
        linear("pvmove0_mimage_0", [("pv0", 0, 2)]),
        linear("pvmove0_mimage_1", [("pv1", 0, 2)]),
    ]
    with pytest.raises(Error, match="has not mirrored all of vm-db/root"):
        Layout.parse(group(KEYS, volumes)).landed_on(NEW)


def test_the_pairs_cover_every_byte_once():
    for seed in range(100):
        before, during, truth = moving(seed)
        pairs = list(before.pairs(during.landed_on(NEW)))
        assert sum(pair.length for pair in pairs) == before.used, seed
        covered = [(p.old + at, p.new + at) for p in pairs for at in range(0, p.length, EXTENT)]
        assert sorted(covered) == sorted(
            (HEADS[OLD] + old * EXTENT, HEADS[NEW] + new * EXTENT)
            for name in truth[OLD]
            for old, new in zip(truth[OLD][name], truth[NEW][name], strict=True)
        ), seed
