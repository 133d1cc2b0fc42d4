import random

import pytest

from tests.unit.hypervisors.xl import xl_oracle, xl_random
from vm_iopolicy.hypervisors.xen.xl import disk_spec
from vm_iopolicy.util.errors import Refused

CASES = 8000


def parsed(text):
    try:
        return disk_spec.parse(text)
    except Refused:
        return None


def generated(seed, count):
    rng = random.Random(seed)
    return [(rng, rng.choice([xl_random.spec, xl_random.odd_spec])(rng)) for _ in range(count)]


def test_specs_are_read_and_rejected_as_by_libxlutil():
    valid = 0
    for _, text in generated(1, CASES):
        disk, theirs = parsed(text), xl_oracle.disk(text)
        assert (disk is None) == (theirs is None), text
        if disk:
            valid += 1
            assert disk[:-1] == (
                text,
                theirs.get("pdev_path", ""),
                theirs["format"],
                theirs["vdev"],
                bool(theirs.get("readwrite")),
                bool(theirs.get("is_cdrom")),
                theirs.get("backend"),
                theirs.get("backend_domname"),
                theirs.get("script"),
                theirs.get("direct_io_safe", False),
                {"True": True, "False": False}.get(theirs.get("discard_enable")),
            )
    assert CASES / 3 < valid < CASES * 2 / 3


def test_libxlutil_sees_the_wanted_change_and_no_other():
    edited = 0
    for rng, text in generated(2, CASES // 2):
        if (before := xl_oracle.disk(text)) is None:
            continue
        wanted = xl_random.edit(rng)
        if "script" in wanted and {"drbd", "nbd", "enbd", "iscsi"} & set(parsed(text).prefixes):
            with pytest.raises(Refused, match="cannot remove script"):
                disk_spec.change(text, wanted)
            continue
        after = disk_spec.change(text, wanted)
        assert xl_oracle.disk(after) == xl_oracle.changed(before, wanted), (text, wanted)
        assert (after == text) == (xl_oracle.changed(before, wanted) == before), (text, wanted)
        edited += after != text
    assert edited > CASES / 8


def test_a_legacy_spec_keeps_its_prefixes():
    disk = disk_spec.parse("tap:aio:/srv/a.img,hdc:cdrom,w")
    assert (disk.prefixes, disk.target, disk.vdev) == (("tap", "aio"), "/srv/a.img", "hdc")
    assert (disk.backendtype, disk.cdrom, disk.writable) == (None, True, False)


def test_keys_that_debian_12s_libxlutil_lacks():
    assert disk_spec.change("/a,,xvda,grant_usage=1", {"direct": True}) == (
        "/a,,xvda,grant_usage=1,direct-io-safe"
    )
    assert parsed("/a,,xvda,grant_usage=0,trusted,untrusted").vdev == "xvda"
    assert parsed("/a,,xvda,grant_usage=2") is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("/dev/a,xvda,w", "unknown format 'xvda'"),
        ("phy:/dev/a,xvda,w!", "unknown access 'w!'"),
        ("phy:/dev/a,xvda,w,cache=none", "unknown key 'cache='"),
        ("lvm:/dev/a,xvda,w", "unknown prefix 'lvm:'"),
        ("drbd:r0,xvda,w,script=x", "script is given twice"),
        ("/dev/a,raw,xvda,w,fast", "'fast' is one value too many"),
        ("/dev/a", "no vdev"),
        ("vdev=xvda", "no target"),
        ("/a=b,raw,xvda", "unexpected ="),
        ("/a,raw,xvda,=\n", "unexpected ="),
        ("/a\0,raw,xvda", "NUL"),
    ],
)
def test_a_refusal_names_the_cause(text, cause):
    with pytest.raises(Refused, match=cause):
        disk_spec.parse(text)


@pytest.mark.parametrize(
    ("text", "wanted", "after"),
    [
        ("phy:/a,xvda,w", {"direct": True}, "phy:/a,xvda,w,direct-io-safe"),
        ("/a, raw, xvda", {"discard": False}, "/a, raw, xvda, no-discard"),
        ("/a,raw,xvda,", {"discard": True}, "/a,raw,xvda,discard,"),
        ("vdev=xvda,target=/a,b", {"discard": True}, "vdev=xvda,discard,target=/a,b"),
        ("backendtype=phy,/a,,xvda", {"backendtype": "qdisk"}, "backendtype=qdisk,/a,,xvda"),
        ("script=x, /a, raw, xvda", {"script": None}, "/a, raw, xvda"),
        ("/a,,xvda,discard,w,no-discard", {"discard": None}, "/a,,xvda,w"),
        ("vdev=xvda,target=/a,discard", {"discard": None}, "vdev=xvda,target=/a,discard"),
    ],
)
def test_an_edit_is_small(text, wanted, after):
    assert disk_spec.change(text, wanted) == after


@pytest.mark.parametrize("wanted", [{"backendtype": "fast"}, {"script": "x,cdrom"}])
def test_a_value_that_xl_would_misread_is_refused(wanted):
    with pytest.raises(Refused, match="cannot set"):
        disk_spec.change("/a,raw,xvda", wanted)
