"""Limits for tiers, minimums, host jobs and the governor, on the installed package."""

import json
import re

import pytest

from tests.lab.harness import observe, volumes_probe
from tests.lab.harness.observe import HOST_WITH_MODEL, cli, configure, states
from tests.lab.harness.volumes_probe import Job, path_of, rates

ADJUSTMENTS = "/run/vm-iopolicy/trims.json"


def throttles(guest):
    """Each disk's iops in QEMU, and whether it is in the common group."""
    found = observe.drives(guest).values()
    return [(each["iops"], each.get("group") == "vm-iopolicy") for each in found]


@pytest.mark.release
def test_one_limit_for_all_disks_comes_and_goes_live(host, figures):
    guest = host.guest("tier", {"vda": "randmixed", "vdb": "randmixed"}, disks=["vda", "vdb"])
    disks, before = [path_of(guest, 0), path_of(guest, 1)], guest.dumpxml(inactive=True)
    run = guest.start().progress()

    def holds(policy, in_qemu, label=None, settle=3):
        configure(host, tier=policy)
        assert set(states(guest).values()) == {"enforced"}
        assert throttles(guest) == in_qemu
        found = label and rates(host, disks, 24, settle)
        if label:
            figures(label, found)
        return found

    found = holds("io: {limit: {iops: 40}}", [(40, True)] * 2, "io.limit of 40, in QEMU")
    assert found.total == pytest.approx(40, rel=0.05)
    holds("io: {limit: {iops: 30}, burst: {iops: 50}}", [(30, True)] * 2)
    both = "io: {limit: {iops: 40}}\ndisks: {vdb: {limit: {iops: 10}}}"
    found = holds(both, [(0, False), (10, False)], "the same beside a disk's 10", settle=10)
    assert found.total == pytest.approx(40, rel=0.05)
    assert found.iops[1] == pytest.approx(10, abs=1)
    holds("io: {limit: {per_gib: {iops: 160}}}", [(20, True)] * 2)
    host.remove_policy("tier")
    assert throttles(guest) == [(0, False)] * 2
    assert guest.dumpxml(inactive=True) == before
    assert not host.read(f"{guest.cgroup()}/io.max").strip()
    assert observe.is_same_run(guest, run)


def test_a_tier_follows_the_disk_and_counts_large_requests_as_several(host, figures):
    limit = "{per_gib: {iops: 320}, floor: {iops: 24}, iops: 60, request_size: 256K}"
    guest = host.guest("tier", "read")
    configure(host, tier=f'disks: {{"*": {{limit: {limit}}}}}')
    guest.start()
    for size, iops in ((64, 24), (128, 40), (256, 60)):
        host.run(["lvresize", f"--size={size}m", path_of(guest)], check=False)
        cli(host, "apply")
        assert throttles(guest) == [(iops, False)]
    found = host.measure([guest], 12, settle=3)
    figures("1 MiB reads under 60 iops of 256K", found)
    assert found.bps == pytest.approx(60 << 18, rel=0.08)


@pytest.mark.release
def test_a_minimum_that_the_disk_cannot_reserve_is_refused(host):
    first, second = host.guest("first"), host.guest("second")
    minimum = "io: {minimum: {iops: 50}}"
    configure(host, settings=HOST_WITH_MODEL, first=minimum, second=minimum)
    first.start()
    plan = json.loads(cli(host, "plan", "--json", expect=1).stdout)
    (error,) = (each["error"] for each in plan["domains"] if each["name"] == "second")
    # It names what the disk can reserve, and who has how much of that.
    assert {"86", "50", "first"} <= set(re.findall(r"\w+", error))
    assert second.virsh("start", check=False).returncode
    assert "second" in [each["domain"] for each in observe.status(host)["refused"]]
    assert second.state() == "shut off"
    assert states(first) == {"io.minimum": "enforced"}

    first.work("randread", depth=32)
    with host.throttled(30):
        host.wait_until("! vm-iopolicy status first", "the report", 90)
        assert states(first, expect=3) == {"io.minimum": "unenforceable"}
        host.run(["systemctl", "kill", "--signal=KILL", "vm-iopolicy"])
        nominal = "grep -q 'min=90.00 max=10000.00' /sys/fs/cgroup/io.cost.qos"
        host.wait_until(nominal, "the adjustments to be removed", 30)
    first.destroy()
    host.run(["systemctl", "start", "vm-iopolicy"])
    second.start()
    assert states(second) == {"io.minimum": "enforced"}


def test_jobs_of_the_host_have_their_groups_weight_and_limit(host, figures):
    job = Job(host, "night-ly", "nobody")
    before = observe.host_state(host)
    configure(host, settings=HOST_WITH_MODEL, **{"group_night-ly": "io: {limit: {iops: 30}}"})
    run = ["run", "--group", "night-ly", "--user", "nobody", "--"]
    said = cli(host, *run, "sh", "-c", 'id -un; id -G; echo "$1"; exit 7', "sh", "$HOME", expect=7)
    assert said.stdout.split() == ["nobody", "65534", "$HOME"]
    cli(host, *run, "no-such-command", expect=127)

    unit = ["systemd-run", "--unit=nightly", r"--property=Slice=machine-night\x2dly.slice"]
    host.run([*unit, *volumes_probe.FIO, f"--filename={job.path}"])
    try:
        host.wait_until("grep -qs riops=30 /sys/fs/cgroup/machine.slice/*/io.max", "its limit", 30)
        found = rates(host, [job.path], 24, settle=10)
        figures("a unit under a group's limit of 30", found)
        assert found.total == pytest.approx(30, rel=0.05)
        own = json.loads(cli(host, "status", "--json").stdout)["host"]
        assert [(each["key"], each["state"]) for each in own] == [
            ("io.weight", "enforced"),
            ("io.limit", "enforced"),
        ]
    finally:
        host.run(["systemctl", "stop", "nightly"])
    host.wait_until(lambda: observe.host_state(host) == before, "the disk to be put back", 30)
    host.wait_until(f"! test -e {ADJUSTMENTS}", "the adjustments to be removed", 30)


def test_a_disk_has_a_weight_of_its_own_and_a_class_says_what_it_does(host, figures):
    guests = [host.guest(name, "randmixed") for name in ("heavy", "urgent")]
    heavy = "io: {weight: 50}\ndisks: {vda: {weight: 300}}"
    configure(host, settings=HOST_WITH_MODEL, heavy=heavy, urgent="io: {class: realtime}")
    assert re.search(r"io\.class.*vdb.*heavy", cli(host, "plan").stdout)
    host.start_guests(guests)
    host.run(["systemctl", "daemon-reload"])
    found = rates(host, guests, 15, settle=8)
    figures("a disk's 300 beside a realtime guest", found)
    assert found.error((300, 100)) < 1
    assert states(guests[0]) == {"io.weight": "not-applicable", "disks.vda.weight": "enforced"}
    assert states(guests[1], expect=3) == {"io.class": "unenforceable"}
    configure(host, heavy="io: {weight: 50}")
    assert observe.weight(host, guests[0].cgroup()) == {"default": 50}


def test_a_busy_disk_is_calibrated_online(host, figures):
    guest = host.guest("busy", "randmixed").start()
    run, options = guest.progress(), ["calibrate", "lab", "--seconds=4", "--size=64M", "--json"]
    assert "--online" in cli(host, *options, expect=1).stderr
    try:
        (disk,) = json.loads(cli(host, *options, "--online").stdout)["disks"]
    finally:
        host.run("rm -f /var/lib/vm-iopolicy/models/*")
    figures("beside a busy guest", disk["model"])
    for key in ("rrandiops", "wrandiops", "rseqiops", "wseqiops"):
        assert disk["model"][key] == pytest.approx(96, abs=3)
    assert observe.is_same_run(guest, run)
