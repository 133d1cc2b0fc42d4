"""Putting one disk of an xl config on another device."""

import pytest

from vm_iopolicy.hypervisors.xen.xl import disk_grammar, editing
from vm_iopolicy.hypervisors.xen.xl.config import Config

DEVICE = "/dev/vm-db+201/root"
TEXT = """\
name = "db1"  # was on /srv/root.img
disk = [
    '{}',  # 20G
    "phy:/dev/vg/data,xvdb,w",
]
"""
FILE = "file:/srv/root.img,xvda,w"


def repoint(text):
    return editing.repoint(Config(text, "db1.cfg"), "xvda", DEVICE)


def test_nothing_else_changes():
    assert repoint(TEXT.format(FILE)) == TEXT.format(f"phy:{DEVICE},xvda,w")


@pytest.mark.parametrize(
    ("spec", "kept"),
    [
        ("/srv/root.img,raw,xvda,r", ",ro"),
        ("format=qcow2,backendtype=qdisk,direct-io-safe,vdev=xvda,target=/srv/a,b.qcow2", ""),
        ("tap:aio:/srv/root.img,xvda,w", ""),
        ("script=block-iopolicy,vdev=xvda,target=/srv/root.img", ",w,script=block-iopolicy"),
        ("/srv/root.img,raw,xvda,w,no-discard", ",w,no-discard"),
        pytest.param("/srv/root.img,raw,xvda,w,untrusted", ",w,untrusted"),
    ],
)
def test_what_described_the_old_storage_goes_and_the_rest_stays(spec, kept):
    def meaning(text):
        return {k: v for k, v in disk_grammar.read(text).items() if k != "prefixes"}

    disk = Config(repoint(TEXT.format(spec)), "db1.cfg").disks[0]
    assert meaning(disk.text) == meaning(f"{DEVICE},raw,xvda{kept}")


def test_the_policys_edits_are_not_taken_for_the_administrators():
    wanted = {"xvda": {"discard": False, "script": "block-iopolicy"}, "xvdb": {"discard": False}}
    edited = editing.apply_edits(Config(TEXT.format(FILE), "db1.cfg"), wanted)
    assert "no-discard" in edited
    assert repoint(edited) == repoint(TEXT.format(FILE))
