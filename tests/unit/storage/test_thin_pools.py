"""The volume command works in a thin pool that does not zero new blocks, and warns of it."""

import os

import pytest

from vm_iopolicy.cli import app
from vm_iopolicy.storage import lvm, volumes


@pytest.mark.parametrize("line", ["create db root 1G", "grow db root +1G"])
@pytest.mark.parametrize(("attributes", "warns"), [("twi-aotz--", False), ("twi-aot---", True)])
def test_new_space_that_is_not_zeroed_gets_a_warning(
    root, paths, monkeypatch, capsys, line, attributes, warns
):
    pool = lvm.Volume("vg0", "pool", "1", 8, [], attributes, "", "")
    outer = lvm.Volume("vg0", "vm-db", "2", 8, [volumes.OWNED], "Vwi-a-t---", "", "pool")
    disk = lvm.Volume("vm-db", "root", "3", 4, [], "-wi-a-----", "", "")
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(lvm.Lvm, "volumes", lambda _: [pool, outer])
    for name in ("create", "grow", "disk"):
        monkeypatch.setattr(volumes, name, lambda *_: disk)
    assert app.main(["--state-dir", paths.state, "volume", *line.split()]) == 0
    output, errors = capsys.readouterr()
    assert (output, "lvchange --zero y vg0/pool" in errors) == ("/dev/vm-db/root\n", warns)
