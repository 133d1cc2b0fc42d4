"""Where each disk's bytes lie. A wrong extent here is another disk's data."""

import itertools
import random
import re
from pathlib import Path

import pytest

from tests.unit.storage.metadata import EXTENT, HEADS, MIB, NEW, OLD, group, linear
from vm_iopolicy.storage.lvm_metadata import Layout
from vm_iopolicy.util.errors import Error

SAMPLE = (Path(__file__).parent / "samples/two-disks.vg").read_text()
KEYS = {"pv0": OLD, "pv1": NEW}


def scatter(rng, count):
    """Return that many extents of a PV, in ranges of any length and order."""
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
    """A group before and after vgextend, and by PV the extents that each LV is to have there."""
    rng = random.Random(seed)
    sizes = {f"disk{n}": rng.randint(1, 25) for n in rng.sample(range(9), rng.randint(1, 4))}
    unused = {OLD: iter(scatter(rng, sum(sizes.values()))), NEW: itertools.count()}
    truth = {
        uuid: {name: [*itertools.islice(extents, size)] for name, size in sizes.items()}
        for uuid, extents in unused.items()
    }
    volumes = [linear(name, runs(rng, "pv0", extents)) for name, extents in truth[OLD].items()]
    return Layout.parse(group({"pv0": OLD}, volumes)), Layout.parse(group(KEYS, volumes)), truth


def offsets(layout, name):
    """Return the offset of each extent, according to the table that the kernel is given."""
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


def test_a_group_on_two_physical_volumes_cannot_move():
    (obstacle,) = Layout.parse(group(KEYS, [linear("root", [("pv0", 0, 1)])])).obstacles()
    assert "2 physical volumes" in obstacle


def test_the_volumes_lie_end_to_end_on_the_new_physical_volume():
    for seed in range(100):
        _, during, truth = moving(seed)
        text = during.text()
        packed = Layout.parse(during.packed_on(NEW).text())
        assert {name: offsets(packed, name) for name in packed.names} == {
            name: [HEADS[NEW] + extent * EXTENT for extent in extents]
            for name, extents in truth[NEW].items()
        }, seed
        assert (packed.physical_uuids, packed.obstacles()) == ([NEW], [])
        assert all(map(packed.is_writable, packed.names))
        assert during.text() == text


def test_the_packed_group_is_newer_and_counts_its_segments():
    volumes = [linear("root", [("pv0", 9, 2), ("pv0", 0, 3)])]
    text = Layout.parse(group(KEYS, volumes)).packed_on(NEW).text()
    assert "seqno = 8\n" in text and 'id = "id-root"\n' in text
    assert re.findall(r"segment\w+ [={] ?\d*", text) == ["segment_count = 1", "segment1 {"]


def test_a_physical_volume_that_is_too_small_is_refused():
    Layout.parse(group(KEYS, [linear("root", [("pv0", 0, 500)])])).packed_on(NEW)
    with pytest.raises(Error, match="too small for the disks of vm-db"):
        Layout.parse(group(KEYS, [linear("root", [("pv0", 0, 501)])])).packed_on(NEW)


def test_the_pairs_cover_every_byte_once():
    for seed in range(100):
        before, during, truth = moving(seed)
        pairs = list(before.pairs(during.packed_on(NEW)))
        assert sum(pair.length for pair in pairs) == before.used, seed
        covered = [(p.old + at, p.new + at) for p in pairs for at in range(0, p.length, EXTENT)]
        assert sorted(covered) == sorted(
            (HEADS[OLD] + old * EXTENT, HEADS[NEW] + new * EXTENT)
            for name in truth[OLD]
            for old, new in zip(truth[OLD][name], truth[NEW][name], strict=True)
        ), seed


@pytest.mark.parametrize("seed", range(20))
def test_the_unused_ranges_are_exactly_the_extents_that_no_disk_has(seed):
    rng = random.Random(seed)
    used = scatter(rng, rng.randint(0, 60))
    parts = [part for part in (used[:20], used[20:]) if part]
    disks = [linear(f"disk{n}", runs(rng, "pv0", part)) for n, part in enumerate(parts)]
    unused = Layout.parse(group({"pv0": OLD}, disks)).unused()
    found = [at for offset, length in unused for at in range(offset, offset + length, EXTENT)]
    assert found == [HEADS[OLD] + n * EXTENT for n in range(500) if n not in used]
