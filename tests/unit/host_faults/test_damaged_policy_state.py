"""The compiled policy and the record of the last valid files each rebuild the other."""

from pathlib import Path

from vm_iopolicy.policy import store
from vm_iopolicy.policy.runtime import cache
from vm_iopolicy.policy.runtime.domain_id import DomainId
from vm_iopolicy.state import domain_files

IMPOSSIBLE = 'strict: true\ndisks: {"*": {backing: loop}}\n'


def weight(kvm):
    return store.load(kvm.paths).resolve(DomainId("db")).settings["io"]["weight"]


def zero(path, at, length=4096):
    data = Path(path).read_bytes()
    Path(path).write_bytes((data[:at] + bytes(length) + data[at + length :])[: len(data)])


def test_a_damaged_cache_lets_no_strict_guest_through(machine):
    machine.policy("db", IMPOSSIBLE + "# padding\n" * 800)
    store.load(machine.paths)
    path = cache.path(machine.paths)
    zero(path, Path(path).read_bytes().rindex(b"strict: true") - 200)
    assert not machine.start("db")
    machine.policy("web", "io: {weight: 400}")
    assert machine.start("web") and machine.weight("web") == 400


def test_damage_to_any_byte_of_the_cache_is_noticed(kvm):
    kvm.policy("db", "io: {weight: 400}")
    store.load(kvm.paths)
    with open(cache.path(kvm.paths), "r+b", buffering=0) as file:
        for at, byte in enumerate(file.read()):
            for written, is_read in ((byte ^ 1, False), (byte, True)):
                file.seek(at)
                file.write(bytes([written]))
                assert (cache.read(kvm.paths) is not None) == is_read


def test_a_cache_that_is_rebuilt_during_a_pause_takes_no_edit_until_the_end(kvm):
    kvm.policy("db", "io: {weight: 400}")
    store.load(kvm.paths)
    kvm.run("pause")
    kvm.policy("db", "io: {weight: 500}")
    zero(cache.path(kvm.paths), 0)
    assert (weight(kvm), store.load(kvm.paths).waiting) == (400, True)
    kvm.run("resume")
    assert weight(kvm) == 500


def test_manual_mode_keeps_its_policy_when_the_record_is_damaged(kvm):
    kvm.file("host.yaml", "apply: manual")
    kvm.policy("db", "io: {weight: 400}")
    kvm.apply()
    record = cache.last_valid_path(kvm.paths)
    zero(record, 0)
    kvm.policy("db", "io: {weight: 500}")
    assert weight(kvm) == 400
    for path in (record, cache.path(kvm.paths)):
        zero(path, 0)
    assert weight(kvm) == 500


def test_a_damaged_incident_stops_neither_status_nor_apply(kvm):
    kvm.boot("db", "io: {weight: 400}")
    key = kvm.libvirt.lookupByName("db").UUIDString()
    domain_files.record_incident(kvm.paths, "db", key, "service", "it failed", refused=False)
    zero(kvm.paths.record(domain_files.INCIDENTS, key), 0)
    assert kvm.run("status")[0] == 0
    kvm.apply()
    assert not kvm.paths.records(domain_files.INCIDENTS)
