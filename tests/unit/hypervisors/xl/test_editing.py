import random
from pathlib import Path

import pytest

from tests.unit.hypervisors.xl import xl_oracle, xl_random
from vm_iopolicy.hypervisors.xen.xl import disk_spec, editing, undo_comment
from vm_iopolicy.hypervisors.xen.xl.config import Config
from vm_iopolicy.util.errors import Refused

CASES = 600
KEYS = ["disk", *xl_random.KEYS]
SAMPLE = (Path(__file__).parent / "samples/originals-v1.cfg").read_text()
BEFORE_SAMPLE = """\
name = "db1"
memory = 2048

# The root disk comes first.
disk = [
    "file:/srv/db1/root.img,xvda,w",  # 20G
    'script=block-site, vdev=xvdb, discard, target=/dev/vg/db1-data',
]
"""
SAMPLE_EDITS = {
    "xvda": {"backendtype": "qdisk", "direct": True},
    "xvdb": {"discard": False, "script": None},
}
QDISK = {"backendtype": "qdisk", "direct": True, "script": None}


def revise(text, wanted):
    return editing.apply_edits(Config(text, "a.cfg"), wanted)


def as_xl_reads(text):
    found = xl_oracle.settings(text, KEYS)
    return found | {"disk": [xl_oracle.disk(spec) for spec in found["disk"]]}


def is_attachable(spec, wanted):
    try:
        specs = spec, disk_spec.change(spec, wanted)
        return not any(map(disk_spec.contradiction, specs))
    except Refused:
        return False


def generated(rng):
    """A config, and two edits for it."""
    specs, edits = [], ({}, {})
    for vdev in ["xvda", "xvdb2", "hdc"][: rng.randint(1, 3)]:
        while True:
            spec, first, second = (
                xl_random.spec(rng, vdev),
                xl_random.edit(rng),
                xl_random.edit(rng),
            )
            if is_attachable(spec, first) and is_attachable(spec, second):
                break
        specs.append(spec)
        edits[0][vdev], edits[1][vdev] = first, second
    return xl_random.config(rng, specs), *edits


def test_libxlutil_sees_only_the_wanted_edits_and_they_come_back_out():
    rng, edits = random.Random(4), 0
    for _ in range(CASES):
        text, first, second = generated(rng)
        before, edited = as_xl_reads(text), revise(text, first)
        disks = [xl_oracle.changed(disk, first[disk["vdev"]]) for disk in before["disk"]]
        assert as_xl_reads(edited) == before | {"disk": disks}, text
        assert editing.is_edited(Config(edited, "a")) == (disks != before["disk"])
        assert revise(edited, first) == edited
        assert revise(edited, second) == revise(text, second)
        assert revise(edited, {}) == text
        edits += edited != text
    assert edits > CASES * 0.8


def test_libxlutil_sees_a_restored_clone_keep_its_own_disks():
    def clone(text):
        lines = text.split("\n")
        return "\n".join(
            line if line.startswith(undo_comment.MARK) else line.replace("/srv/", "/srv/clone/")
            for line in lines
        )

    rng = random.Random(5)
    for _ in range(CASES):
        text, wanted, _ = generated(rng)
        assert as_xl_reads(revise(clone(revise(text, wanted)), {})) == as_xl_reads(clone(text))


def test_version_1_opens_and_is_what_this_release_writes():
    assert editing.without_edits(Config(SAMPLE, "a.cfg")).text == BEFORE_SAMPLE
    assert revise(BEFORE_SAMPLE, SAMPLE_EDITS) == SAMPLE


def test_a_clone_made_with_sed_is_restored_byte_for_byte():
    assert revise(SAMPLE.replace("db1", "db2"), {}) == BEFORE_SAMPLE.replace("db1", "db2")


def test_an_editor_may_indent_and_move_the_comment():
    lines = SAMPLE.splitlines(keepends=True)
    ours = [f"\t{line.rstrip()}  \n" for line in lines if line.startswith(undo_comment.MARK)]
    assert revise(undo_comment.remove(SAMPLE) + "".join(ours), {}) == BEFORE_SAMPLE


def test_a_file_with_no_last_newline_stays_so():
    text = "name='a';disk=['/a,,xvda']"
    edited = revise(text, {"xvda": {"direct": True}})
    assert edited.endswith("\nname='a';disk=['/a,,xvda,direct-io-safe']")
    assert revise(edited, {}) == text


@pytest.mark.parametrize(
    ("original", "wanted", "since", "restored"),
    [
        ("/a,,xvda", QDISK, "/a,,xvda,backendtype=phy,direct-io-safe", "/a,,xvda,backendtype=phy"),
        ("/a,,xvda,discard", {"discard": False}, "/a,,xvda", "/a,,xvda"),
        ("/a,,xvda", QDISK, "/b,,xvdb,direct-io-safe", "/b,,xvdb,direct-io-safe"),
        (
            "/a,raw,xvda,backendtype=phy",
            QDISK,
            "/a,qcow2,xvda,backendtype=qdisk,direct-io-safe",
            "/a,qcow2,xvda,backendtype=qdisk",
        ),
        (
            "/a,,xvda,backendtype=qdisk",
            {"backendtype": "phy"},
            "/a,,xvda,backendtype=phy,script=x",
            "/a,,xvda,backendtype=phy,script=x",
        ),
        ("/a,,xvda", QDISK, "/a,,xvda,backendtype=qdisk,script=x", "/a,,xvda,script=x"),
        ("/a,,xvda,script=x", QDISK, "/a,qcow2,xvda,backendtype=qdisk", "/a,qcow2,xvda"),
        (
            "/a,,xvda,script=x",
            {"script": None},
            "/a,,xvda,backendtype=qdisk",
            "/a,,xvda,backendtype=qdisk",
        ),
        ("/a,,xvda,script=x", {"script": None}, "drbd:r0,xvda", "drbd:r0,xvda"),
        (
            "/a,,xvda",
            QDISK,
            "vdev=xvda,backendtype=qdisk,direct-io-safe,target=rbd:pool/a",
            "vdev=xvda,backendtype=qdisk,target=rbd:pool/a",
        ),
        (
            "/a,,xvda,backendtype=tap",
            {"backendtype": "phy"},
            "/a,qcow2,xvda,backendtype=phy",
            "/a,qcow2,xvda",
        ),
    ],
)
def test_what_the_administrator_changed_since_stands(original, wanted, since, restored):
    comment = revise(f"disk = ['{original}']\n", {"xvda": wanted}).rpartition("disk = ")[0]
    assert revise(f"{comment}disk = ['{since}']\n", {}) == f"disk = ['{restored}']\n"


def test_a_value_changed_since_becomes_the_original():
    wanted = {"xvda": {"backendtype": "qdisk"}}
    theirs = revise("disk = ['/a,,xvda']", wanted).replace("=qdisk", "=phy")
    assert revise(revise(theirs, wanted), {}) == "disk = ['/a,,xvda,backendtype=phy']"


def test_text_in_the_comment_stays_text():
    vdev = 'a\nname="b"\r\u2028\udce9'
    text = "disk = ['script=x\\nmemory=1,/a,,vdev=a\\nname=\"b\"\\r\u2028\udce9']\n"
    edited = revise(text, {vdev: {"script": None}})
    comment = edited.rpartition("disk = ")[0]
    assert comment.isascii()
    assert all(line.startswith(undo_comment.MARK) for line in comment.splitlines())
    assert xl_oracle.settings(edited, ["name", "memory"]) == {}
    assert revise(edited, {}) == text


@pytest.mark.parametrize(
    "spelling", ["'script=block-site,vdev=xvdb,target=/dev/vg/other'", "'/a,,xvdb'; a=1", "[", "1"]
)
def test_the_original_text_of_another_disk_is_ignored(spelling):
    old = "'script=block-site, vdev=xvdb, discard, target=/dev/vg/db1-data'"
    disk = editing.without_edits(Config(SAMPLE.replace(old, spelling), "a")).disks[1]
    assert disk.text == "vdev=xvdb, discard, script=block-site, target=/dev/vg/db1-data"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format 1.", "format 2.", "a.cfg:5:1: the undo comment has format version 2"),
        ("format 1.", "format 1.1.", "a.cfg:5:1: the undo comment has format version 1.1"),
        ("format 1.", "", "a.cfg:5:1: the undo comment is damaged: it has no version"),
        ('now "qdisk"', 'now "qd', "a.cfg:6:1: the undo comment is damaged"),
        ("was unset", 'was "phy,cdrom"', "a.cfg:6:1: the undo comment is damaged"),
        ("direct was", "direct is", "a.cfg:7:1: the undo comment is damaged"),
        ("direct was false", "direct was unset", "a.cfg:7:1: the undo comment is damaged"),
        ('"xvdb" discard', '"xvda" direct', "a.cfg:8:1: the undo comment is damaged"),
        ('"block-site"', '"x,target=/b"', "a.cfg:9:1: the undo comment is damaged"),
        ('"block-site"', '"\\ud800"', "a.cfg:9:1: the undo comment is damaged"),
        ('"block-site"', '"\\q"', "a.cfg:9:1: the undo comment is damaged"),
        ("'vdev=xvdb", "'vdev=xvda", "a.cfg:13:5: two disks are called 'xvda'"),
    ],
)
def test_what_cannot_be_undone_is_refused(old, new, message):
    config = Config(SAMPLE.replace(old, new), "a.cfg")
    assert editing.is_edited(config)
    with pytest.raises(Refused) as caught:
        editing.apply_edits(config, SAMPLE_EDITS)
    assert caught.value.message.startswith(message)
    assert caught.value.hint


@pytest.mark.parametrize(
    ("specs", "wanted", "message"),
    [
        ("'/a,,xvda',\n'/b,,xvda'", QDISK, "a.cfg:2:1: two disks are called 'xvda'"),
        ("'/a,,xvdb'", QDISK, "a.cfg has no disk 'xvda'"),
        ("'drbd:r0,xvda'", QDISK, "a.cfg:1:9: cannot remove script"),
        ("'/a,qcow2,xvda'", {"backendtype": "phy"}, "a.cfg:1:9: xl could not attach the edited"),
        ("'/a,,xvda,script=x'", {"backendtype": "qdisk"}, "a.cfg:1:9: .* cannot have a script"),
        ("'/a,,xvda,colo'", {"backendtype": "phy"}, "a.cfg:1:9: .* cannot serve COLO"),
        ("'/a,,xvda,specification=virtio'", QDISK, "a.cfg:1:9: .* cannot serve virtio"),
        ("'/a,qcow2,xvda,backendtype=phy'", QDISK, "a.cfg:1:9: xl cannot attach this disk"),
    ],
)
def test_an_unsafe_edit_is_refused(specs, wanted, message):
    with pytest.raises(Refused, match=message):
        revise(f"disk = [{specs}]\n", {"xvda": wanted})


def test_a_refusal_gives_the_line_in_the_edited_file():
    with pytest.raises(Refused, match=r"a\.cfg:13:5: "):
        revise(SAMPLE, {"xvdb": {"backendtype": "qdisk"}})


def test_a_faulty_edit_does_not_get_out(monkeypatch):
    monkeypatch.setattr(disk_spec, "change", lambda text, wanted: text.replace("/a", "/b"))
    with pytest.raises(Refused, match="would change other settings"):
        revise("disk = ['/a,,xvda']", {"xvda": {"direct": True}})
