"""Hot-plug, restore, virt-install and refused starts, and the commands plan, apply and revert."""

import json

import pytest

from tests.lab.harness import observe
from tests.lab.harness.faults import service_stopped
from tests.lab.harness.image import GUEST_INITRD, GUEST_KERNEL
from tests.lab.harness.observe import HOST_WITH_MODEL, cli, configure

LIMITED = 'io: {weight: 300}\ndisks: {"*": {cache: none, limit: {iops: %d}}}\n'


def test_hot_plugged_devices_get_their_limits(host):
    guest = host.guest("plugged")
    network = 'network: {"*": {egress: 8Mbit/s}}'
    configure(host, plugged=LIMITED % 25 + network, settings=HOST_WITH_MODEL)
    guest.start()
    guest.attach_disk(host.disk("vdb", driver="cache='writeback'"), "--config")
    guest.attach_nic()
    host.wait_until(lambda: observe.drives(guest)["vdb"]["iops"] == 25, "the new disk's limit")
    host.wait_until(lambda: "rate 8Mbit" in observe.shaping(guest)[1], "the new NIC's rate")
    host.wait_until(lambda: "cache='writeback'" not in guest.dumpxml(inactive=True), "the edit")
    assert observe.states(guest)["disks.vdb.cache"] == "pending"

    guest.virsh("detach-disk", "vdb", "--live", "--config")
    host.wait_until(lambda: "disk/vdb" not in guest.dumpxml(), "the disk's record to go")


@pytest.mark.release
def test_a_saved_guest_resumes_under_todays_policy(host):
    guest = host.guest("saved", "randread")
    configure(host, saved=LIMITED % 25, settings=HOST_WITH_MODEL)
    before = guest.start().progress()
    guest.virsh("managedsave")
    assert not observe.iocost_is_on(host)
    with service_stopped(host):
        configure(host, wait=False, saved=LIMITED % 40 + "hugepages: 2M\niothreads: {count: 1}")
        guest.virsh("start", "--paused")
        assert observe.drives(guest)["vda"]["iops"] == 40
        assert observe.weight(host, guest.cgroup()) == {"default": 300}
        assert observe.argument(guest, driver="virtio-blk-pci")["iothread"] == "iothread1"
        assert (observe.pages(host), observe.pages(host, kind="free")) == (80, 0)
        guest.virsh("resume")
        assert observe.is_same_run(guest, before)
        guest.destroy()
        assert observe.pages(host) == 0


def test_virt_install_of_a_matching_name_succeeds(host):
    policy = 'match: "new-*"\nprofile: database\nhugepages: 2M\ndisks: {vda: {limit: {iops: 25}}}'
    configure(host, fresh=policy, settings=HOST_WITH_MODEL)
    guest = host.guest("new-1", define=False)
    options = {
        "--name": "new-1",
        "--memory": "160",
        "--disk": f"{guest.disks[0].source},bus=virtio",
        "--install": f"kernel={GUEST_KERNEL},initrd={GUEST_INITRD}",
        "--osinfo": "generic",
        "--network": "none",
        "--graphics": "none",
    }
    arguments = [word for pair in options.items() for word in pair]
    host.run(["virt-install", *arguments, "--noautoconsole"], timeout=600)
    assert guest.state() == "running"
    host.wait_until(lambda: observe.drives(guest)["vda"]["iops"] == 25, "the limit")
    host.wait_until(lambda: "<hugepages>" in guest.dumpxml(inactive=True), "the definition")
    states = observe.states(guest)
    assert (states["hugepages"], states["io.weight"]) == ("pending", "enforced")
    assert observe.pages(host) == 0


def test_plan_apply_drift_and_revert(host):
    name = '-o\'dd "näme" $(reboot) 数'
    guest = host.guest(name).start()
    other = host.guest("other").start(wait=False)
    definition = guest.dumpxml(inactive=True)
    configure(host, settings="apply: manual" + HOST_WITH_MODEL)
    cli(host, "apply")
    configure(host, odd=f"match: {json.dumps(name)}\n" + LIMITED % 25, typo="match: nobody")

    plan = json.loads(cli(host, "plan", "--json").stdout)
    assert {each["when"] for each in plan["domains"][0]["changes"]} == {"now", "next-start"}
    assert [each["percent"] for each in plan["shares"][0]["guests"]] == [75, 25]
    assert "vdb" in plan["host_effects"][-1] and "nobody" in plan["unmatched"][0]
    assert observe.drives(guest)["vda"]["iops"] == 0

    def held():
        return observe.drives(guest)["vda"]["iops"], observe.weight(host, guest.cgroup())["default"]

    def tamper():
        guest.virsh("blkdeviotune", "vda", "--total-iops-sec", "999", "--live")
        host.write(f"{guest.cgroup()}/io.weight", "7")

    cli(host, "apply")
    assert held() == (25, 300)
    assert observe.status(host)["unmanaged"] == ["other"]
    assert "iopolicy" not in other.dumpxml(inactive=True)
    with service_stopped(host):
        tamper()
        states = observe.states(guest, expect=3)
        assert (states["disks.vda.limit"], states["io.weight"]) == ("drifted", "drifted")
        cli(host, "apply", "--", name)
        assert held() == (25, 300)
    tamper()
    host.wait_until(lambda: held() == (25, 300), "the sweep to repair the drift", 150)

    cli(host, "revert")
    assert held() == (0, 100)
    assert guest.dumpxml(inactive=True) == definition
    guest.destroy()
    guest.start(wait=False)
    assert held() == (0, 100)
    cli(host, "apply")
    assert held() == (25, 300)


@pytest.mark.release
def test_starts_that_must_be_refused_are_and_no_others(host):
    host.run("rm -f /var/lib/vm-iopolicy/models/*")
    policies = {
        "strict": ("strict: true\nio: {weight: 300}", "vm-iopolicy calibrate vdb"),
        "pinned": ("iothreads: {count: 1, cpus: 7}", "CPU 7"),
        "typo": ("disks: {vda: {chache: none}}", "typo.yaml:1:15"),
        "lenient": ("io: {weight: 300}", None),
        "anyway": ("on_failure: start\niothreads: {count: 1, cpus: 7}", None),
    }
    disk = host.disk()
    guests = {name: host.guest(name, disks=[disk]) for name in policies}
    untouched = observe.host_state(host)
    # Without steering, nothing enforces a weight on the uncalibrated disk.
    files = {name: text for name, (text, _) in policies.items()}
    configure(host, settings="steering: off", **files)
    for name, (_, cause) in policies.items():
        result = guests[name].virsh("start", check=False)
        if cause:
            assert result.returncode and cause in result.stderr
        else:
            assert guests[name].state() == "running"
            guests[name].destroy()
    assert observe.host_state(host) == untouched
    report = json.loads(cli(host, "status", "--json", expect=3).stdout)
    assert {each["domain"] for each in report["refused"]} >= {"strict", "pinned", "typo"}
