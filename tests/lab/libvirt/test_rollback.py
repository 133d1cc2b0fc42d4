"""A start or an apply that fails, or is killed, at any step leaves everything as it was."""

import itertools

import pytest

from tests.lab.harness import observe
from tests.lab.harness.faults import fault_injection, service_stopped
from tests.lab.harness.observe import HOST_WITH_MODEL, cli, configure

POLICY = """
group: acme
io: {weight: 400, class: best-effort, priority: 2}
hugepages: 2M
disks: {vda: {read_ahead: 512K, limit: {iops: 30}}}
network: {"*": {egress: 8Mbit/s}}
"""
FILES = {"group_acme": "io: {weight: 200}", "settings": HOST_WITH_MODEL}
CAUSES = {"fail": "injected fault", "kill": "killed by signal 9"}
MODES = ["fail", pytest.param("kill", marks=pytest.mark.release)]


@pytest.mark.parametrize("mode", MODES)
def test_a_start_that_fails_at_any_step_leaves_the_host_as_it_was(host, mode):
    guest = host.guest("victim")
    untouched = observe.host_state(host)
    configure(host, victim=POLICY, **FILES)
    with service_stopped(host), fault_injection(host) as (arm, hit):
        struck = []
        for step in itertools.count(1):
            arm("prepare", step, mode)
            result = guest.virsh("start", "--paused", check=False)
            if not (kind := hit()):
                break
            struck.append(kind)
            assert result.returncode and CAUSES[mode] in result.stderr
            # After a kill, the next run is the `release` that libvirt calls.
            assert observe.host_state(host) == untouched
        assert struck == ["iocost-model", "iocost-qos", "read-ahead", "hugepages"]
        guest.destroy()

        struck = []
        for step in (1, 2, 3):
            arm("started", step, mode)
            guest.virsh("start", "--paused")
            struck.append(hit())
            if mode == "fail":
                assert observe.weight(host, guest.cgroup()) == {"default": 100}
                assert observe.io_classes(guest) == {"none: prio 0"}
                assert not [line for line in observe.host_state(host) if "io.weight" in line]
            guest.destroy()
            assert observe.host_state(host) == untouched
        assert struck == ["weight", "weight", "ioprio"]

        configure(host, wait=False, victim=POLICY + "strict: true")
        arm("started", 2, mode)
        result = guest.virsh("start", "--paused", check=False)
        assert hit() and CAUSES[mode] in result.stderr
        assert guest.state() == "shut off"
        assert observe.host_state(host) == untouched


@pytest.mark.parametrize("mode", MODES)
def test_an_apply_that_fails_at_any_step_leaves_the_guest_as_it_was(host, mode):
    guest = host.guest("victim", nics=1).start()
    before, scope = guest.progress(), guest.cgroup()

    def everything():
        xml = guest.dumpxml(), guest.dumpxml(inactive=True)
        return xml, observe.weight(host, scope), observe.host_state(host)

    untouched = everything()
    with service_stopped(host), fault_injection(host) as (arm, hit):
        policy = "io: {weight: 400}\ndisks: {vda: {limit: {iops: 30}}}\n"
        configure(host, wait=False, victim=policy + "network: {net0: {egress: 8Mbit/s}}", **FILES)
        struck = []
        for step in itertools.count(1):
            arm("apply", step, mode)
            result = host.run(["vm-iopolicy", "apply"], check=False)
            if not (kind := hit()):
                break
            struck.append(kind)
            if mode == "fail":
                assert result.returncode == 4 and CAUSES[mode] in result.stderr
            else:
                cli(host, "revert")
            assert everything() == untouched
        on_guest = ["metadata", "iotune", "bandwidth", "definition"]
        assert struck == [*on_guest, "iocost-model", "iocost-qos", "weight"]
        assert result.returncode == 0
    assert observe.drives(guest)["vda"]["iops"] == 30
    assert observe.is_same_run(guest, before)
