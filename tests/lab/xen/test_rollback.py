"""A start that is refused, or fails at any step, leaves nothing behind on a Xen host."""

import itertools
import time

import pytest

from tests.lab.harness import observe, xen_observe
from tests.lab.harness.faults import fault_injection, service_stopped
from tests.lab.harness.observe import HOST_WITH_MODEL, configure
from tests.lab.harness.xen_config import XenDisk
from tests.lab.harness.xen_observe import OURS, OURS_ON_FILE, loops, wait_for, workers

POLICY = """
io: {weight: 300}
disks: {'*': {backing: auto, limit: {iops: 30}}}
network: {'*': {egress: 2Mbit/s, ingress: 3Mbit/s}}
"""


def refusal(guest):
    result = guest.create(check=False)
    assert result.returncode
    xen_observe.wait_until_clean(guest.host)
    return result.stderr


@pytest.mark.release
def test_a_refused_start_gives_the_cause_and_leaves_nothing(xen):
    plain = xen.guest("plain", disks=[xen.disk(backing="file")], nics=1)
    named = xen.guest("named", disks=[xen.disk(backing="file", spec=OURS_ON_FILE)])
    typo = xen.guest("typo", disks=[XenDisk("xvda2", "/dev/lab/typo", OURS)])
    configure(xen, plain="io: {wieght: 1}", named="io: {wieght: 1}")
    for guest in (plain, named):
        assert f"{guest.name}.yaml:1:6: unknown key" in refusal(guest)
    assert "/dev/lab/typo: No such file" in refusal(typo)
    assert "plain" in [each["domain"] for each in observe.status(xen)["refused"]]

    # Without steering, nothing enforces a weight on the uncalibrated disk.
    strict = "strict: true\nio: {weight: 50}"
    configure(xen, plain=strict, named="iothreads: {cpus: 9}", settings="steering: off")
    assert "vm-iopolicy calibrate vdb" in refusal(plain)
    assert "CPU 9" in refusal(named)
    configure(xen, named="iothreads: {cpus: 9}\non_failure: start")
    assert named.start().progress().errors == 0

    # The stock script's own refusal comes through as it is.
    volume = xen.disk("xvdb", spec=OURS)
    named.attach_disk(volume)
    twin = xen.guest("twin", disks=[volume])
    configure(xen, twin="disks: {xvdb: {limit: {iops: 9}}}")
    assert "mounted in a guest domain" in twin.create(check=False).stderr
    xen.wait_until(
        lambda: len(xen_observe.remains(xen)) == 2, "only the first guest to be left", 20
    )


@pytest.mark.parametrize("mode", ["fail", "kill"])
def test_a_fault_at_each_step_leaves_nothing(xen, figures, mode):
    guest = xen.guest("victim", disks=[xen.disk(backing="file", spec=OURS_ON_FILE)], nics=1)
    configure(xen, victim=POLICY, settings=HOST_WITH_MODEL)
    struck = []
    with service_stopped(xen), fault_injection(xen) as (arm, hit):
        for command in ("add", "online"):
            for step in itertools.count(1):
                arm(command, step, mode)
                result = xen.run(["xl", "create", "-p", guest.config_path], check=False)
                if not (kind := hit()):
                    break
                struck.append(kind)
                assert result.returncode and "vm-iopolicy: " in result.stderr
                assert xen_observe.remains(xen) == [], kind
            assert not result.returncode
            guest.destroy()
    figures("steps", " ".join(struck))
    assert {"cgroup", "iocost-qos", "io-max", "loop-direct", "rate-to-guest"} <= set(struck)
    assert guest.start().progress().errors == 0


@pytest.mark.parametrize("backing", ["lv", "file"])
def test_a_failed_hot_plug_undoes_only_that_disk(xen, backing):
    guest = xen.guest("busy", "randread")
    configure(xen, busy=POLICY, settings=HOST_WITH_MODEL)
    before = guest.start().progress()
    wait_for(guest, weight=300)
    held = workers(guest), xen_observe.remains(xen)
    disk = xen.disk("xvdb", backing, spec=OURS)
    with service_stopped(xen), fault_injection(xen) as (arm, hit):
        arm("block", 2, "fail")
        assert "injected fault" in guest.attach_disk(disk, check=False).stderr and hit()
    xen.wait_until(lambda: not loops(xen), "the loop device to go", 30)
    assert (workers(guest), xen_observe.remains(xen)) == held
    assert observe.is_same_run(guest, before)


def test_a_script_gives_up_before_xl_kills_it(xen, figures):
    guest = xen.guest("late", nics=1)
    configure(xen, late=POLICY, settings=HOST_WITH_MODEL)
    with service_stopped(xen):
        xen.run("systemd-run --unit=hog flock /var/lib/vm-iopolicy/locks/host sleep 600")
        began = time.monotonic()
        try:
            result = guest.create(check=False)
        finally:
            xen.run("systemctl stop hog")
    figures("refused after, s", time.monotonic() - began)
    assert "ran out of time" in result.stderr and "timed out" not in result.stderr
    assert xen_observe.remains(xen) == []
