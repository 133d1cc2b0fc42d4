"""override, pause, resume and status --check, on libvirt's domains."""

import libvirt
import pytest

from tests.fakes import clock, kvm_host
from tests.fakes.host import refuse
from tests.unit.hypervisors.libvirt import test_hook
from vm_iopolicy.cli import change_runner
from vm_iopolicy.cli.commands import override
from vm_iopolicy.hypervisors.libvirt import NAMESPACE, connection
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.state import pause

kvm, site, later = kvm_host.kvm, test_hook.site, clock.later
LIMIT = "disks: {vda: {limit: {iops: 500}}}\n"
CAP = "disks.vda.limit.iops=200"


def stored(kvm):
    return kvm.libvirt.lookupByName("db").XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE)


def iotune(kvm, disk="vda"):
    found = Definition(stored(kvm)).get(f"disk/{disk}/iotune") or {}
    return {key: int(value) for key, value in found.items()}


def by_hand(kvm, disk="vda", **fields):
    definition = Definition(stored(kvm))
    definition.put(f"disk/{disk}/iotune", {key: str(value) for key, value in fields.items()})
    kvm.libvirt.defineXML(definition.xml())


def unmanaged(kvm, **options):
    kvm.define("db", "{}", **options)
    (kvm.etc / "domains.d/db.yaml").unlink()


def give(kvm, *words, expect=0):
    status, out, errors = kvm.run("override", "db", *words, "--for", "2h")
    assert status == expect, errors
    return out + errors


def test_an_overrides_life_on_a_running_guest(kvm):
    scope = kvm.boot("db", "io: {weight: 400}")
    said = give(kvm, "io.weight=10")
    assert kvm.host.weight(scope) == 10
    assert "io.weight  10  enforced" in said and "does not migrate" in said
    (listed,) = kvm.report("status")["overrides"]
    assert (listed["domain"], listed["settings"]) == ("db", {"io.weight": "10"})
    for command in ("status", "plan", "override"):
        assert kvm.report(command)["overrides"] == [listed]
        assert kvm.run(command)[1].startswith(f"db: override io.weight=10 until {listed['until']}")
    kvm.stop("db")
    kvm.start("db")
    assert kvm.host.weight(kvm.scopes["db"]) == 10
    assert kvm.run("override", "--end", "db")[0] == 0
    assert (kvm.host.weight(kvm.scopes["db"]), kvm.run("override")[1]) == (400, "no overrides\n")


def test_a_cap_keeps_hand_made_limits_and_its_end_restores_them(kvm, later):
    unmanaged(kvm, on=("sda", "sdb"))
    burst = {"write_bytes_sec_max": 9000, "write_bytes_sec_max_length": 5}
    of_requests = {"total_iops_sec_max": 2000, "total_iops_sec_max_length": 9}
    by_hand(kvm, total_iops_sec=900, write_bytes_sec=5000, **of_requests, **burst)
    by_hand(kvm, "vdb", read_iops_sec=50)
    original = stored(kvm)
    give(kvm, "disks.*.limit.iops=200")
    assert iotune(kvm) == {"total_iops_sec": 200, "write_bytes_sec": 5000, **burst}
    assert iotune(kvm, "vdb") == {"read_iops_sec": 50, "write_iops_sec": 200}
    assert kvm.run("apply")[1] == "the policy is already in force\n"
    later(7201)
    assert "but is still in effect" in kvm.run("status")[1]
    kvm.apply()
    assert (stored(kvm), records.read(kvm.paths, "db")) == (original, [])


def test_one_key_can_be_ended_and_an_unknown_one_ends_nothing(kvm):
    unmanaged(kvm)
    give(kvm, CAP, "disks.vda.discard=unmap")
    assert kvm.run("override", "--end", "db", "io.weight")[0] == 1
    assert kvm.run("override", "db", "--end", "disks.vda.discard")[0] == 0
    assert ("unmap" in stored(kvm), iotune(kvm)) == (False, {"total_iops_sec": 200})


def test_files_that_wait_go_on_waiting(kvm):
    kvm.file("host.yaml", "apply: manual")
    kvm.define("db", "disks: {vda: {limit: {bandwidth: 5MB/s}}}")
    kvm.apply()
    kvm.policy("db", "{}")
    give(kvm, CAP)
    assert iotune(kvm) == {"total_iops_sec": 200, "total_bytes_sec": 5_000_000}
    assert kvm.report("status")["waiting"]


@pytest.mark.parametrize(
    "files",
    [
        {"db": "io: ["},
        {"other": "io: ["},
        {"db": "iothreads: {cpus: 4000}"},
        {"a": "match: db\nio: {weight: 1}", "b": "match: db\nio: {weight: 2}"},
    ],
)
def test_an_override_comes_and_goes_beside_files_that_are_at_fault(kvm, files):
    unmanaged(kvm)
    original = stored(kvm)
    for name, text in files.items():
        kvm.policy(name, text)
    give(kvm, CAP)
    assert iotune(kvm) == {"total_iops_sec": 200}
    assert kvm.run("override", "--end", "db")[0] == 0
    assert stored(kvm) == original


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("disks.vdz.limit.iops=200", "no device matches disks.vdz\nhint: it has vda"),
        ("iothreads.cpus=4000", "CPU 4000"),
        ("disks.vda.backing=tap", "disks.vda.backing is unenforceable"),
    ],
)
def test_what_cannot_hold_is_refused_and_not_stored(kvm, word, cause):
    unmanaged(kvm)
    original = stored(kvm)
    assert cause in give(kvm, word, "disks.vda.discard=unmap", expect=1)
    assert (stored(kvm), records.read(kvm.paths, "db")) == (original, [])


def test_a_failure_leaves_the_earlier_override_alone(kvm):
    scope = kvm.boot("db", "{}")
    give(kvm, "io.weight=10")
    kvm.host.before_write = refuse(lambda name, _: name.endswith("read_ahead_kb"))
    said = give(kvm, "io.weight=20", "disks.vda.read_ahead=1M", expect=4)
    assert "rolled back" in said and kvm.host.weight(scope) == 10
    assert list(map(str, records.read(kvm.paths, "db"))) == ["io.weight=10"]


def test_an_override_that_does_not_read_back_is_taken_back(kvm):
    scope = kvm.boot("db", "io: {weight: 400}")
    assert "cannot keep a minimum" in give(kvm, "io.weight=9", "io.minimum.iops=4501", expect=4)
    assert (kvm.host.weight(scope), records.read(kvm.paths, "db")) == (400, [])


def test_a_busy_domain_is_refused(kvm, monkeypatch):
    kvm.boot("db", "{}")
    monkeypatch.setattr(override, "BUSY_TIMEOUT", -1)
    monkeypatch.setattr(connection.DomainHandle, "why_busy", lambda _: "has a job running")
    assert "db: the domain has a job running" in give(kvm, "io.weight=10", expect=1)
    assert records.read(kvm.paths, "db") == []


def test_an_end_that_has_to_wait_says_so_and_stays_on_record(kvm, monkeypatch):
    kvm.boot("db", "io: {weight: 400}")
    give(kvm, "io.weight=10")
    monkeypatch.setattr(change_runner, "BUSY_TIMEOUT", -1)
    monkeypatch.setattr(connection.DomainHandle, "why_busy", lambda _: "has a job running")
    status, _, errors = kvm.run("override", "--end", "db")
    assert (status, "the service will retry" in errors) == (1, True)
    assert records.needs_removal(kvm.paths, "db")


def test_the_override_of_a_domain_that_has_gone_can_be_ended(kvm):
    unmanaged(kvm)
    give(kvm, CAP)
    kvm.libvirt.lookupByName("db").undefine()
    assert kvm.run("override", "--end", "db")[0] == 0
    assert records.read(kvm.paths, "db") == []


@pytest.mark.parametrize(
    "words", [["db", CAP], [CAP], ["db", "--for", "1h"], ["--end"], ["db", CAP, "--for", "2"]]
)
def test_usage(kvm, words):
    with pytest.raises(SystemExit, match="2"):
        kvm.run("override", *words)


@pytest.mark.parametrize("words", [["--for", "1h", "db", CAP], ["db", "--for", "1h", CAP]])
def test_the_time_may_stand_anywhere(kvm, words):
    unmanaged(kvm)
    assert (kvm.run("override", *words)[0], iotune(kvm)) == (0, {"total_iops_sec": 200})


def test_revert_ends_it_and_a_later_one_does_not_bring_the_files_back(kvm):
    kvm.define("db", "disks: {vda: {discard: unmap}}")
    original = stored(kvm)
    kvm.apply()
    give(kvm, CAP)
    assert (kvm.run("revert")[0], stored(kvm), kvm.report("override")["overrides"]) == (
        0,
        original,
        [],
    )
    give(kvm, CAP)
    assert ("unmap" in stored(kvm), iotune(kvm)) == (False, {"total_iops_sec": 200})
    assert "its files are reverted" in kvm.run("status")[1]


def test_removal_reverts_while_paused_and_overridden(kvm):
    kvm.define("db", LIMIT)
    original = stored(kvm)
    give(kvm, CAP)
    kvm.run("pause")
    assert kvm.report("revert", "--for-removal")["remaining"] == []
    assert stored(kvm) == original
    assert not pause.current(kvm.paths) and not records.read(kvm.paths, "db")


def test_a_hook_applies_none_that_has_ended_and_strict_forgives_the_definition(kvm, later):
    kvm.define("db", "strict: true\nio: {weight: 400}\n" + LIMIT)
    kvm.apply()
    give(kvm, CAP, "io.weight=50")
    assert (kvm.hook("db", "restore"), kvm.capsys.readouterr().out) == (0, "")
    later(7201)
    assert kvm.hook("db", "restore") == 0
    assert "<total_iops_sec>500<" in kvm.capsys.readouterr().out
    assert kvm.start("db") is None
    assert kvm.host.weight(kvm.scopes["db"]) == 400


def test_a_guest_that_arrives_elsewhere_is_without_it(kvm):
    unmanaged(kvm)
    give(kvm, CAP)
    records.discard_all(kvm.paths)
    assert kvm.hook("db", "migrate") == 0
    arrived = kvm.capsys.readouterr().out
    assert "<disk" in arrived and "iotune" not in arrived and NAMESPACE not in arrived


def test_during_a_pause_an_override_repairs_nothing_else(kvm):
    kvm.define("db", "disks: {'*': {limit: {iops: 500}}}", on=("sda", "sdb"))
    kvm.apply()
    kvm.run("pause")
    by_hand(kvm, "vdb", total_iops_sec=50)
    give(kvm, CAP)
    assert (iotune(kvm), iotune(kvm, "vdb")) == ({"total_iops_sec": 200}, {"total_iops_sec": 50})
    assert "changed by hand" in give(kvm, "disks.vdb.limit.bandwidth=1MB/s", expect=1)
    kvm.run("override", "--end", "db")
    assert (iotune(kvm), iotune(kvm, "vdb")) == ({"total_iops_sec": 500}, {"total_iops_sec": 50})
    assert kvm.run("resume")[0] == 0
    assert iotune(kvm, "vdb") == {"total_iops_sec": 500}


def test_an_override_writes_no_setting_without_those_that_it_needs(kvm):
    kvm.define("db", "disks: {vda: {cache: directsync}}")
    kvm.apply()
    kvm.run("pause")
    kvm.libvirt.defineXML(stored(kvm).replace("cache='directsync'", "cache='writeback'"))
    give(kvm, "disks.vda.aio=native")
    assert "cache='directsync' io='native'" in stored(kvm)


def test_a_start_during_a_pause_leaves_what_was_changed_by_enable_controllers_the_host(kvm):
    kvm.boot("db", "io: {weight: 400}")
    kvm.define("web", "io: {weight: 200}")
    kvm.apply()
    kvm.run("pause")
    kvm.host.kernel_write("/sys/fs/cgroup/io.cost.qos", f"{kvm.sda.number} enable=0")
    assert kvm.start("web") is None
    assert (kvm.host.weight(kvm.scopes["web"]), kvm.host.cost("qos", kvm.sda)["enable"]) == (
        200,
        "0",
    )
    kvm.run("resume")
    assert kvm.host.cost("qos", kvm.sda)["enable"] == "1"
    for name in ("db", "web"):
        kvm.stop(name)
    assert kvm.is_clean()


def test_resume_catches_up_but_ends_no_revert_and_accepts_no_waiting_file(kvm):
    kvm.define("db", LIMIT)
    kvm.apply()
    kvm.run("pause", "--reason", "a | b")
    kvm.policy("db", LIMIT.replace("500", "600"))
    out = kvm.run("status")[1]
    assert out.startswith("paused since") and "waiting for: vm-iopolicy resume" in out
    assert (kvm.run("resume")[0], iotune(kvm)) == (0, {"total_iops_sec": 600})
    assert kvm.run("resume")[1] == "not paused\n"
    kvm.file("host.yaml", "apply: manual")
    kvm.apply()
    for before, left in (([], {"total_iops_sec": 600}), (["revert"], {})):
        kvm.policy("db", LIMIT)
        for command in (*before, "pause", "resume"):
            kvm.run(command)
        assert iotune(kvm) == left


@pytest.mark.parametrize(
    "policy",
    ["strict: true\nio: {weight: 400}\n" + LIMIT, "io: [", "iothreads: {cpus: 9}"],
    ids=["strict", "never valid", "impossible"],
)
def test_during_a_pause_a_guest_starts_with_its_hugepages_and_gives_them_back(site, policy):
    site.policy("hugepages: 2M")
    site.xml = site.call("migrate")[1]
    (site.folder / "db.yaml").unlink()
    site.call("migrate")
    site.policy(policy + "\nhugepages: 2M")
    before = site.host.snapshot()
    assert site.call("prepare")[0] == 1
    pause.begin(site.paths, None, None)
    assert (site.call("restore")[0], site.call("prepare")[0], site.host.sizes()) == (0, 0, [8])
    site.launch()
    site.host.take(site.process, 8)
    assert site.call("started")[0] == 0
    site.host.end(site.process)
    site.call("release")
    assert site.host.snapshot() == before


def check(kvm):
    status, out, _ = kvm.run("status", "--check")
    summary, *details = out.splitlines()
    assert not any("|" in line for line in details)
    return status, *summary.split(" | ")


def test_check_is_content_with_pending_settings_and_an_override(kvm):
    kvm.boot("db", "io: {weight: 400}")
    give(kvm, "disks.vda.discard=unmap")
    assert check(kvm) == (
        0,
        "VM-IOPOLICY OK - 1 domain, 1 setting enforced, 1 pending; overridden: db",
        "domains=1;;;0 enforced=1;;;0 pending=1;;;0 drifted=0;;;0 unenforceable=0;;;0 "
        "refused=0;;;0 problems=0;;;0 overrides=1;;;0 paused=0;;;0",
    )


@pytest.mark.parametrize(
    ("spoil", "status", "said"),
    [
        (lambda kvm: kvm.run("pause", "--reason", "a|b\nc"), 1, "WARNING - paused since"),
        (lambda kvm: kvm.policy("a|b", "io: ["), 1, "WARNING - broken: "),
        (lambda kvm: kvm.run("revert"), 1, "WARNING - reverted: db"),
        (lambda kvm: kvm.policy("db", "io: {weight: 9}"), 2, "CRITICAL - drifted: db io.weight"),
        (lambda kvm: kvm.host.stop_service(), 2, "CRITICAL - the service is not running"),
        (
            lambda kvm: (kvm.define("web", "io: ["), kvm.start("web")),
            2,
            "CRITICAL - unenforceable: web policy; start refused: web; broken",
        ),
    ],
)
def test_check_follows_the_plugin_convention(kvm, spoil, status, said):
    kvm.boot("db", "io: {weight: 400}")
    spoil(kvm)
    found, summary, _ = check(kvm)
    assert (found, said in summary) == (status, True), summary
    assert kvm.report("status", "--check")["check"]["status"] == status


@pytest.mark.parametrize(
    "part", [(connection.Connection, "domains"), (connection.DomainHandle, "live_xml")]
)
@pytest.mark.parametrize("error", [PermissionError(13, "Permission denied"), KeyError("bug")])
def test_check_is_unknown_when_it_cannot_look(kvm, monkeypatch, part, error):
    kvm.define("db", LIMIT)

    def fail(_):
        raise error

    monkeypatch.setattr(*part, fail)
    status, summary, *_ = check(kvm)
    assert (status, summary.startswith("VM-IOPOLICY UNKNOWN - ")) == (3, True)


@pytest.mark.parametrize("given_first", [False, True])
def test_beside_files_that_disagree_it_takes_away_none_of_their_settings(kvm, given_first):
    scope = kvm.boot("db", "match: 'd*'\nio: {weight: 400}")
    if given_first:
        give(kvm, "io.weight=10")
    kvm.policy("rival", "match: '*b'\nio: {weight: 2}")
    before = stored(kvm), kvm.host.weight(scope)
    if given_first:
        status, _, said = kvm.run("override", "--end", "db")
        assert status != 0 and "but is still in effect" in kvm.run("status")[1]
    else:
        said = give(kvm, CAP, expect=1)
    assert "its files are at fault" in said and "rival.yaml" in said
    assert (stored(kvm), kvm.host.weight(scope)) == before


@pytest.mark.parametrize("own", [{}, {"total_iops_sec": 900}, {"read_iops_sec": 50}])
def test_a_cap_ends_though_the_definition_was_edited_beside_it(kvm, own):
    unmanaged(kvm)
    if own:
        by_hand(kvm, **own)
    give(kvm, CAP)
    capped = iotune(kvm)
    by_hand(kvm, **capped, write_bytes_sec=7000)
    kvm.apply()
    assert iotune(kvm) == {**capped, "write_bytes_sec": 7000}
    by_hand(kvm, **capped, write_bytes_sec=8000)
    assert kvm.run("override", "--end", "db")[0] == 0
    assert iotune(kvm) == {**own, "write_bytes_sec": 8000}


@pytest.mark.parametrize("policy", ["io: [", "iothreads: {cpus: 4000}"])
def test_a_start_during_a_pause_has_its_override_beside_a_file_at_fault(kvm, policy):
    unmanaged(kvm)
    give(kvm, "io.weight=10")
    kvm.policy("db", policy)
    assert kvm.start("db")
    kvm.run("pause")
    assert kvm.start("db") is None
    assert kvm.host.weight(kvm.scopes["db"]) == 10
