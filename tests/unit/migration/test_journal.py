"""The record of an unresolved migration, which every later release must read."""

import dataclasses
import json
import os
from pathlib import Path

import pytest

from tests.unit.storage.metadata import MIB, NEW, OLD
from vm_iopolicy.migration import DIRECT, LUN
from vm_iopolicy.migration import journal as journals
from vm_iopolicy.migration.options import Options
from vm_iopolicy.storage.iscsi_initiator import Link
from vm_iopolicy.storage.lvm_metadata import Layout
from vm_iopolicy.util.errors import Refused

SAMPLE = (Path(__file__).parent / "samples/journal-v1.json").read_text()


@pytest.fixture
def stored(paths):
    path = Path(paths.in_state("migrations/db.json"))
    path.parent.mkdir(parents=True)
    path.write_text(SAMPLE)
    return path


def named(journal, name, **changes):
    return dataclasses.replace(journal, guest={**journal.guest, "name": name}, **changes)


def test_version_1_is_understood(paths, stored):
    journal = journals.load(paths, "db")
    assert (journal.role, journal.mode, journal.place) == (journals.SOURCE, DIRECT, LUN)
    assert (journal.offered, journal.taken) == (True, False)
    assert journal.manifest.drives[0].path == "/dev/vm-db/root"
    assert Options.of(journal.options) == Options("host2", bandwidth=10**8, keep_source=True)
    assert Link(*journal.link).portal == "192.0.2.10:3260"
    layouts = [Layout.parse(text) for text in (journal.layout, journal.fallback)]
    assert [(*each.physical_uuids, each.used) for each in layouts] == [
        (NEW, 16 * MIB),
        (OLD, 16 * MIB),
    ]


def test_only_a_journal_with_images_has_version_2(paths, stored):
    journal = journals.load(paths, "db")
    journals.save(paths, journal)
    assert json.loads(stored.read_text()).keys() == json.loads(SAMPLE).keys()
    journals.save(paths, dataclasses.replace(journal, images=[]))
    assert json.loads(stored.read_text())["version"] == 2
    assert journals.load(paths, "db").uses_copier


def test_only_root_can_read_its_secrets(paths, stored):
    umask = os.umask(0)
    try:
        journals.save(paths, journals.load(paths, "db"))
    finally:
        os.umask(umask)
    assert stored.stat().st_mode & 0o777 == 0o600
    assert json.loads(stored.read_text()).items() >= json.loads(SAMPLE).items()


@pytest.mark.parametrize(
    ("text", "cause"),
    [(SAMPLE.replace('"version": 1', '"version": 3'), "version 3"), (SAMPLE[:99], "damaged")],
    ids=["later", "cut short"],
)
def test_an_unreadable_journal_is_not_treated_as_missing(paths, stored, text, cause):
    stored.write_text(text)
    with pytest.raises(Refused, match=cause):
        journals.load(paths, "db")
    with pytest.raises(Refused, match=cause):
        journals.everything(paths)


def test_each_domain_has_its_own_and_drafts_are_ignored(paths, stored):
    odd = named(journals.load(paths, "db"), "../.db 1")
    journals.save(paths, odd)
    stored.with_name(".db.json.77").write_text("{")
    journals.delete(paths, "db")
    assert (journals.everything(paths), journals.load(paths, "db")) == ([odd], None)


def test_neither_a_guest_nor_a_lun_is_in_two_migrations(paths, stored):
    first = journals.load(paths, "db")
    with pytest.raises(Refused, match="--resume db"):
        journals.begin(paths, named(first, "db", id="2", link=None))
    with pytest.raises(Refused, match="the LUN is still that of db"):
        journals.begin(paths, named(first, "web", id="2"))
    assert journals.everything(paths) == [first]
