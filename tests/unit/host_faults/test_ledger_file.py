"""A ledger that is damaged, or that another release has written or will read."""

import json
import os
from pathlib import Path

import pytest

from vm_iopolicy.engine import knob_kinds

# All that release 0.4.0 can read. It refuses every start beside any other.
KINDS_OF_0_4_0 = """
affinity allowance cgroup hugepages io-accounting io-max iocost-model iocost-qos ioprio
loop-direct member pace plain-weight promise qdisk-direct rate-from-guest rate-to-guest
read-ahead scheduler switch-rate-from-guest switch-rate-to-guest weight
"""
HOLDING = {"knob": ["queue-depth", "sda"], "original": 64, "written": 8, "wants": {}}
STEP = {"knob": ["queue-depth", "sdb"], "before": 64, "after": 8}


def ledger_of(machine):
    return Path(machine.paths.in_state("host.json"))


@pytest.mark.parametrize(
    ("content", "is_old"),
    [
        (bytes(4096), True),
        (b"", True),
        (b'{"version": 1}', True),
        (b'{"version": 1, "boot": "an-earlier-boot", "clai', False),
        (b'{"version": 2, "boot": "an-earlier-boot"}', False),
    ],
    ids=["zeros", "empty", "no-parts", "cut-short", "newer"],
)
def test_an_earlier_boots_ledger_is_void_whatever_it_holds(machine, content, is_old):
    ledger_of(machine).write_bytes(content)
    if is_old:
        os.utime(ledger_of(machine), (0, 0))
    machine.policy("db", "io: {weight: 400}")
    assert machine.start("db") and machine.weight("db") == 400
    assert machine.check()[0] == 0


def test_this_boots_damaged_ledger_is_kept_even_if_the_clock_was_set(kvm):
    content = b'{"version": 1, "boot": "first-boot", "clai'
    ledger_of(kvm).write_bytes(content)
    os.utime(ledger_of(kvm), (0, 0))
    kvm.define("db", "io: {weight: 400}")
    assert "host.json is damaged" in kvm.start("db")
    assert ledger_of(kvm).read_bytes() == content


def test_a_ledger_with_a_malformed_entry_is_reported_and_kept(kvm):
    parts = {"claims": {"uuid": {"name": "web"}}, "holdings": {}, "journal": []}
    content = json.dumps({"version": 1, "boot": "first-boot", **parts})
    ledger_of(kvm).write_text(content)
    kvm.define("db", "io: {weight: 400}")
    assert "host.json is damaged: an entry is malformed" in kvm.start("db")
    assert ledger_of(kvm).read_text() == content


def test_a_newer_releases_entries_stop_nothing_and_stay(machine):
    machine.policy("all", 'match: "*"\nio: {weight: 400}')
    assert machine.start("db")
    record = json.loads(ledger_of(machine).read_text())
    (claim,) = record["claims"]
    record["claims"][claim]["tier"] = "gold"
    for holding in record["holdings"].values():
        holding["owner"] = "ops"
    ours = set(record["holdings"])
    others = {"unwanted": HOLDING, "wanted": HOLDING | {"wants": {claim: 8}}}
    record["holdings"] |= others
    ledger_of(machine).write_text(json.dumps(record | {"journal": [STEP], "datastores": [1]}))

    assert machine.start("web") and machine.weight("web") == 400
    machine.policy("all", 'match: "*"\nio: {weight: 200}')
    machine.apply()
    assert (machine.weight("db"), machine.check()[0]) == (200, 0)
    record = json.loads(ledger_of(machine).read_text())
    assert record["claims"][claim]["tier"] == "gold"
    assert {record["holdings"][key]["owner"] for key in ours} == {"ops"}
    for name in ("db", "web"):
        machine.stop(name)
    machine.apply()
    record = json.loads(ledger_of(machine).read_text())
    assert (record["holdings"], record["journal"], record["datastores"]) == (others, [STEP], [1])


def test_release_0_4_0_knows_every_kind_that_is_written():
    assert set(knob_kinds.all_knobs()) == set(KINDS_OF_0_4_0.split())
