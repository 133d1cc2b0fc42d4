import json
import os
from pathlib import Path

import pytest

from vm_iopolicy.engine import expected_shares, ledger
from vm_iopolicy.engine.ledger_file import LedgerFile
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import disk_knobs
from vm_iopolicy.host.cgroup import io_weight
from vm_iopolicy.state import domain_files
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.knob import Target

# As release 0.1.0 wrote it: a running guest, and a start that was killed at its first change.
VERSION_1 = """{"version": 1, "boot": "first-boot",
"claims": {"uuid-db": {"name": "db", "process": [1002, 1002],
  "pid_file": "/run/libvirt/qemu/db.pid", "since": 12.5, "pages": {"2097152": {"0": 6}}}},
"holdings": {
  "read-ahead sda 240:0 1": {"knob": ["read-ahead", "sda", "240:0", "1"], "original": 128,
    "wants": {"uuid-db": 0}, "at": 12.5, "written": 0},
  "hugepages 0 2097152": {"knob": ["hugepages", "0", "2097152"], "original": 2, "written": 6,
    "least": 2}},
"journal": [{"knob": ["scheduler", "sda", "240:0", "1"], "before": "none", "after": "mq-deadline"}]}
"""


def store(engine, text):
    files.write_atomically(engine.paths.in_state("host.json"), text.encode())


def test_a_shared_knob_is_restored_when_its_last_owner_leaves(engine, sda):
    knob = disk_knobs.Scheduler.of(sda)
    assert len(engine.apply("a", [Target(knob, disk_knobs.FAIR_BFQ)])) == 1
    assert engine.apply("b", [Target(knob, disk_knobs.FAIR_BFQ)]) == []
    engine.release("a")
    engine.release("a")
    assert knob.read() == disk_knobs.FAIR_BFQ
    engine.release("b")
    assert knob.read() == "none"
    assert engine.is_empty()


def test_a_knob_that_someone_has_changed_since_is_left_alone(engine, sda):
    knob = disk_knobs.ReadAhead.of(sda)
    engine.apply("a", [Target(knob, 0)])
    knob.write(64)
    assert engine.release("a") == []
    assert knob.read() == 64
    assert engine.is_empty()


def test_repairing_drift_keeps_the_first_original(engine, host, sda):
    knob, process = disk_knobs.ReadAhead.of(sda), host.spawn("a")
    engine.apply("a", [Target(knob, 0)], process)
    knob.write(64)
    engine.apply("a", [Target(knob, 0)], process)
    assert knob.read() == 0
    engine.apply("a", [], process)
    assert knob.read() == 128
    assert engine.is_empty()


@pytest.mark.parametrize("leave", ["release", "apply"])
def test_read_ahead_is_the_largest_that_a_remaining_guest_wants(engine, sda, leave):
    knob = disk_knobs.ReadAhead.of(sda)
    engine.apply("large", [Target(knob, 4096)])
    engine.apply("small", [Target(knob, 16)])
    assert knob.read() == 4096
    getattr(engine, leave)("large")
    assert knob.read() == 16
    engine.release("small")
    assert knob.read() == 128


def test_another_disk_with_the_same_name_is_left_alone(engine, host, sda):
    engine.apply("a", [Target(disk_knobs.ReadAhead.of(sda), 0)])
    host.set("sda", "diskseq", 77)
    assert engine.release("a") == []
    assert engine.is_empty()


def test_a_dead_guest_is_released_by_any_run_even_if_its_pid_is_reused(engine, host, sda):
    knob, process = disk_knobs.ReadAhead.of(sda), host.spawn("a")
    engine.apply("a", [Target(knob, 0)], process)
    host.write(f"proc/{process.pid}/stat", f"{process.pid} (sh) S {'0 ' * 18}99999 0")
    assert engine.apply("a", [Target(knob, 8)], process) == []
    assert knob.read() == 128
    assert engine.is_empty()


def test_a_start_since_the_domain_was_seen_shut_off_is_not_released(engine, host):
    looked_at = ledger.now()
    engine.apply("a", pages=3)
    with ledger.locked(engine.paths) as current:
        current.release("uuid-a", looked_at)
    assert host.sizes() == [3]


def test_bfq_gets_the_policys_ratio_despite_systemds_scaling(engine, host, sda):
    process = host.spawn("a")
    scope = host.scope(process.pid)
    before = host.snapshot()
    weight = Target(io_weight.UnitWeight(scope), io_weight.value_of(1000, [sda.number]))
    engine.apply("a", [Target(disk_knobs.Scheduler.of(sda), disk_knobs.FAIR_BFQ), weight], process)
    assert kernel_files.read(f"/sys/fs/cgroup{scope}/io.bfq.weight") == "default 181\n240:0 1000"
    engine.apply("a", [], process)
    assert host.snapshot() == before


def test_a_version_1_ledger_opens(engine, host, sda):
    host.boot_with(6)
    process = host.spawn("db")
    host.take(process, 6)
    disk_knobs.ReadAhead.of(sda).write(0)
    disk_knobs.Scheduler.of(sda).write(disk_knobs.DEADLINE)
    store(engine, VERSION_1)
    assert list(engine.next_run().claims) == ["uuid-db"]
    assert disk_knobs.Scheduler.of(sda).read() == "none"
    engine.release("db", process)
    assert (host.sizes(), disk_knobs.ReadAhead.of(sda).read()) == ([2], 128)
    assert engine.is_empty()


@pytest.mark.parametrize("added", [{}, {"recount": True}, {"from_a_newer_release": [1]}])
def test_the_ledger_is_written_back_as_it_was_read(engine, added):
    record = json.loads(VERSION_1)
    for entry in (*record["claims"].values(), *record["holdings"].values()):
        entry.update(added)
    store(engine, json.dumps(record))
    file = LedgerFile(engine.paths)
    os.unlink(engine.paths.in_state("host.json"))
    file.write(file.entries, file.journal)
    assert json.loads(Path(engine.paths.in_state("host.json")).read_text()) == record


def test_a_new_boot_drops_everything(engine, host, sda):
    host.boot_with(6)
    disk_knobs.Scheduler.of(sda).write(disk_knobs.DEADLINE)
    store(engine, VERSION_1)
    host.write("proc/sys/kernel/random/boot_id", "second-boot")
    before = host.snapshot()
    assert engine.release("db") == []
    assert host.snapshot() == before
    assert engine.is_empty()


@pytest.mark.parametrize(
    ("text", "cause"), [('{"version": 2}', "has format version 2"), ('{"vers', "is damaged")]
)
def test_a_ledger_that_cannot_be_read_is_refused_and_kept(engine, text, cause):
    store(engine, text)
    with pytest.raises(Refused, match=rf"host\.json {cause}"):
        engine.apply("a", pages=1)
    assert Path(engine.paths.in_state("host.json")).read_text() == text


def test_a_lock_times_out_and_is_free_once_its_holder_has_left(engine):
    path = engine.paths.in_state("locks", "host")
    with ledger.locked(engine.paths), pytest.raises(Refused, match=r"locks/host for 0\.05 s"):
        files.Lock(path, 0.05).__enter__()
    with files.Lock(path, 0):
        assert os.stat(path).st_mode & 0o077 == 0


def test_no_uuid_leads_out_of_the_notes_folder(engine):
    domain_files.set_reverted(engine.paths, "../../x", True)
    assert domain_files.is_reverted(engine.paths, "../../x")
    assert os.listdir(engine.paths.state) == ["reverted"]


def test_only_a_start_clears_a_refusal(engine):
    domain_files.record_incident(engine.paths, "db", "ab", "prepare", "no pages", refused=True)
    domain_files.clear_incident(engine.paths, "ab", even_refusal=False)
    assert [each["message"] for each in domain_files.incidents(engine.paths)] == ["no pages"]
    domain_files.clear_incident(engine.paths, "ab")
    assert domain_files.incidents(engine.paths) == []


def test_a_groups_share_is_divided_among_its_members():
    members = [expected_shares.Competitor(n, w, "acme", 200) for n, w in (("a", 300), ("b", 100))]
    found = expected_shares.divide([*members, expected_shares.Competitor("c", 200)])
    assert found == pytest.approx([37.5, 12.5, 50])
    assert expected_shares.divide([]) == []
