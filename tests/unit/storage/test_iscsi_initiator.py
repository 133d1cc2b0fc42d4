"""open-iscsi's records, across a power cut."""

import shutil

import pytest

from vm_iopolicy.host import commands, kernel_files
from vm_iopolicy.storage import iscsi_initiator
from vm_iopolicy.util import files

TARGET = "iqn.2026-12.invalid.example:lun"
THEIRS = "node.startup = manual\nnode.session.timeo.replacement_timeout = 120\n"
OURS = "".join(f"{key} = {value}\n" for key, value in iscsi_initiator.SETTINGS.items())


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_files, "ROOT", str(tmp_path))
    path = tmp_path / "var/lib/iscsi/nodes" / TARGET / "192.0.2.3,3260"
    path.parent.mkdir(parents=True)
    return path


@pytest.mark.parametrize(("text", "is_foreign"), [(THEIRS, True), (OURS, False), ("", False)])
def test_only_someone_elses_record_keeps_a_target_from_us(record, text, is_foreign):
    record.write_text(text)
    assert iscsi_initiator.has_foreign_record(TARGET) is is_foreign


def test_a_record_is_deleted_durably(record, monkeypatch):
    record.write_text(OURS)
    flushed = []
    monkeypatch.setattr(commands, "run", lambda *_, **__: shutil.rmtree(record.parent))
    monkeypatch.setattr(files, "flush_folder", lambda f: flushed.append((f, record.exists())))
    iscsi_initiator.forget(TARGET)
    assert flushed == [(str(record.parent.parent), False)]


def test_a_lun_number_is_looked_up_in_its_own_session_each_time(record, tmp_path):
    def connect(number, target, name):
        folder = tmp_path / f"sys/class/iscsi_session/session{number}"
        (folder / f"device/target{number}:0:0/{number}:0:0:0/block/{name}").mkdir(parents=True)
        (folder / "targetname").write_text(target)
        return folder

    link = iscsi_initiator.Link("192.0.2.3", 3260, TARGET, 0, {})
    ours = connect(1, TARGET, "sda")
    assert iscsi_initiator.device(link) == "/dev/sda"
    shutil.rmtree(ours)
    connect(2, f"{TARGET}-other", "sda")
    assert iscsi_initiator.device(link) is None
    connect(3, TARGET, "sdb")
    assert iscsi_initiator.device(link) == "/dev/sdb"
