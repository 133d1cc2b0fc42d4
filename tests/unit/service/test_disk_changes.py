"""libvirt's status files, as the only sign of a disk-only snapshot."""

import os

import pytest

from vm_iopolicy.host import kernel_files
from vm_iopolicy.service.disk_changes import DiskChanges

STATUS = """<domstatus state='{state}'><domain><uuid>uuid-{name}</uuid><devices>
<disk><source file='{image}'/></disk></devices></domain></domstatus>"""


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_files, "ROOT", str(tmp_path))
    folder = tmp_path / "run/libvirt/qemu"
    folder.mkdir(parents=True)

    def write(name, image, state="running", text=STATUS):
        (folder / "new").write_text(text.format(name=name, image=image, state=state))
        os.rename(folder / "new", folder / f"{name}.xml")

    return write


def test_only_a_change_of_a_disks_source_is_told(save):
    told = []
    changes = DiskChanges(told.append)
    save("db", "/a")
    save("web", "/b")
    changes.look()
    save("web", "/b", "paused")
    save("db", "/overlay")
    changes.look()
    changes.look()
    assert told == ["uuid-db"]


def test_a_file_that_cannot_be_read_hides_no_later_change(save):
    told = []
    changes = DiskChanges(told.append)
    for image, text in (("/a", STATUS), ("", "<domstatus"), ("/overlay", STATUS)):
        save("db", image, text=text)
        changes.look()
    assert told == ["uuid-db"]
