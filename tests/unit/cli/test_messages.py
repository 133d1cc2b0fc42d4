"""What apply, revert, plan and status tell an administrator, on small and large hosts."""

import pytest

from tests.fakes import kvm_host
from vm_iopolicy.engine.change_text import NEXT_START, NOW, PlanStep, without_repeats

kvm = kvm_host.kvm


SMALL = [f"web{number:02}" for number in range(16)]


@pytest.fixture
def limited(kvm):
    kvm.define("db", "disks: {vda: {limit: {iops: 70}}}")
    kvm.apply()
    assert kvm.start("db") is None


@pytest.fixture
def large(kvm):
    """One large and 16 small guests run, and four domains are shut off."""
    kvm.boot("db", "io: {weight: 9000}")
    for name in SMALL:
        kvm.boot(name, "io: {weight: 10}\ndisks: {vda: {cache: none}}")
    for number in range(4):
        kvm.define(f"off{number}", f"io: {{weight: {20 + number}}}", on=("sdb",))
    return kvm


def words(output):
    return [" ".join(line.split()) for line in output.splitlines()]


@pytest.mark.parametrize("command", ["plan", "apply"])
def test_a_live_change_is_printed_once_but_has_both_steps_in_json(kvm, limited, command):
    kvm.policy("db", "")
    (domain,) = kvm.report("plan")["domains"]
    assert [step["when"] for step in domain["changes"]] == [NOW, NEXT_START]
    output = kvm.run(command)[1]
    assert output.count("iops=70") == 1
    assert "next start" not in output


def test_revert_prints_a_live_change_once(kvm, limited):
    assert kvm.run("revert")[1].count("iops=70") == 1
    assert kvm.run("revert")[1] == "nothing to revert\n"


def test_a_change_that_waits_for_the_next_start_is_still_printed(kvm):
    kvm.boot("db", "")
    kvm.policy("db", "disks: {vda: {discard: unmap}}")
    assert kvm.run("apply")[1].endswith("-> unmap (from the next start)\n")
    different = [PlanStep(NOW, "limit", "1", "2"), PlanStep(NEXT_START, "limit", "1", "3")]
    assert without_repeats(different) == different


def test_apply_says_why_it_changed_nothing(kvm):
    assert kvm.run("apply")[1] == "nothing to apply: no policy file matches a domain\n"
    kvm.boot("db", "io: {weight: 200}")
    kvm.apply()
    assert kvm.run("apply")[1] == "the policy is already in force\n"
    kvm.host.drive("sdc")
    kvm.file("host.yaml", "steering: off")
    kvm.boot("web", "io: {weight: 200}", on=("sdc",))
    kvm.apply()
    _, output, errors = kvm.run("apply")
    assert output == "nothing more can be applied now; see the warnings\n"
    assert "io.weight is unenforceable" in errors


def test_status_summarises_a_large_host(large):
    status, output, _ = large.run("status")
    assert status == 0
    first, second = output.splitlines()
    assert first == "21 domains with a policy, 17 running; settings: 33 enforced, 4 pending"
    assert "status --all" in second
    assert len(large.run("status", "--all")[1].splitlines()) == 37
    assert len(large.run("status", *SMALL)[1].splitlines()) == 32


def test_the_summary_keeps_what_needs_attention(large):
    large.host.drive("sdc")
    large.file("host.yaml", "steering: off")
    for number in range(5):
        large.boot(f"new{number}", "io: {weight: 200}", on=("sdc",))
    large.policy("db", "io: {weight: 8000}")
    large.policy("web00", "io: {weight: 10}\ndisks: {vda: {discard: unmap}}")
    large.apply("web00")
    large.policy("web01", "chache: none")
    status, output, _ = large.run("status")
    drifted, unenforceable, pending, *_ = output.splitlines()
    assert status == 3
    assert drifted.startswith("db: io.weight is drifted")
    assert unenforceable.startswith("new0, new1, new2 and 2 more: io.weight is unenforceable")
    assert "calibrate sdc" in unenforceable
    assert pending.startswith("web00: disks.vda.discard is pending")
    assert "web01.yaml:1:1" in output


def test_plan_gives_equal_shares_one_line(large):
    large.apply()
    lines = words(large.run("plan")[1])
    assert lines[lines.index("db, web00, web01 and 14 more") + 1 :][:4] == [
        "nothing to change",
        "shares of sda, when all are busy",
        "db 98.2% weight 9000",
        "web00, web01, web02 and 13 more 0.1% each weight 10",
    ]
    assert large.run("plan", "--all")[1].count(" 0.1%") == 16
    assert "web07 0.1% weight 10" in words(large.run("plan", "web07")[1])


def test_plan_prints_a_warning_that_many_domains_share_once(kvm):
    kvm.host.drive("sdc")
    kvm.file("host.yaml", "steering: off")
    for name in SMALL:
        kvm.define(name, "io: {weight: 10}", on=("sdc",))
    output = kvm.run("plan")[1]
    assert output.startswith("0 of 16 domains would change\nweb00, web01, web02 and 13 more\n")
    assert output.count("io.weight is unenforceable") == 1
    assert output.endswith("to list every guest, add --all\n")


def test_plan_adds_up_the_smallest_of_many_different_shares(kvm):
    for number in range(1, 14):
        kvm.define(f"g{number:02}", f"io: {{weight: {100 * number}}}")
    lines = words(kvm.run("plan")[1])
    shares = lines[lines.index("shares of sda, when all are busy") + 1 :]
    assert shares[0] == "g13 14.3% weight 1300 once started"
    assert shares[10] == "3 other guests 6.6% in all"
