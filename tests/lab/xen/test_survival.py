"""A Xen guest keeps its policy when it gets new threads, and survives the package's removal."""

import pytest

from tests.lab.harness import observe, xen_observe
from tests.lab.harness.debs import build_upgrade
from tests.lab.harness.faults import service_stopped
from tests.lab.harness.observe import HOST_WITH_MODEL, cli, configure, states
from tests.lab.harness.xen_guest import SAVED
from tests.lab.harness.xen_observe import OURS, OURS_ON_FILE, backends, wait_for, workers

POLICY = "io: {weight: 300, priority: 2}\ndisks: {'*': {limit: {iops: 30}}}\n"
HELD = {"weight": 300, "limit": "riops=30 wiops=30", "io_class": "best-effort: prio 2"}
RATES = "network: {'*': {egress: 2Mbit/s}}\n"
# What the sender of a migration says once the receiver is ready.
GO = r"domain is yours, you are cleared to unpause\0"


@pytest.mark.release
def test_the_policy_is_back_after_everything_that_makes_new_threads(xen, figures):
    guest = xen.guest("restless", "randread")
    configure(xen, restless=POLICY, settings=HOST_WITH_MODEL)

    def rebind_while_the_service_is_stopped():
        with service_stopped(xen):
            guest.rebind()
            assert workers(guest)["xvda2-0"].cgroup == "/"
            assert states(guest, expect=3)["io.weight"] == "drifted"

    for event in (
        guest.start,
        guest.reboot,
        guest.rebind,
        lambda: guest.attach_disk(xen.disk("xvdb")),
        lambda: (guest.save(), guest.restore()),
        rebind_while_the_service_is_stopped,
        lambda: xen.run(["systemctl", "daemon-reload"]),
        lambda: xen.run(["systemctl", "daemon-reexec"]),
    ):
        event()
        xen.wait_until(lambda: len(workers(guest)) == len(guest.disks), "its threads", 60)
        wait_for(guest, **HELD)
        assert observe.iocost_is_on(xen) and guest.wait_for_progress().errors == 0
    assert xen.read(guest.config_path) == guest.config
    figures("IOPS at the end, limit 30", xen.measure([guest], 5).iops)

    guest.detach_disk(guest.disks[1])
    count = "ls -d /sys/fs/cgroup/machine.slice/xen-*/disk-* | wc -l"
    xen.wait_until(lambda: xen.run(count).stdout == "1\n", "the unplugged disk's cgroup to go", 30)
    cli(xen, "revert", "restless")
    assert workers(guest)["xvda2-0"].cgroup == "/"
    guest.rebind()
    assert workers(guest)["xvda2-0"].cgroup == "/"
    cli(xen, "apply")
    wait_for(guest, **HELD)
    guest.destroy()
    xen_observe.wait_until_clean(xen)


def test_an_incoming_guest_has_its_policy_before_it_resumes(xen):
    guest = xen.guest("mover", "randread", disks=[xen.disk(spec=OURS)], nics=1).start()
    before = guest.progress()
    guest.save()
    configure(xen, mover=POLICY + RATES, settings=HOST_WITH_MODEL)
    # Debian's Xen cannot send a PV guest, but it receives one as it would from another host.
    receive = f"""
        {{
            cat {SAVED}/mover
            until grep -qs 'ready to unpause' /run/receiver; do sleep 1; done
            {{ xl list; cat /sys/fs/cgroup/machine.slice/xen-*/*/io.max; tc qdisc; }} >/run/arrival
            printf '{GO}'
        }} | xl migrate-receive >/run/receiver 2>/run/receiver.log
    """
    xen.run("rm -f /run/receiver")
    xen.run(receive)
    arrival = xen.read("/run/arrival")
    assert "mover--incoming" in arrival and "riops=30" in arrival and "qdisc ingress" in arrival
    assert observe.is_same_run(guest, before)
    wait_for(guest, **HELD)

    guest.xl("rename", "mover--migratedaway")
    cli(xen, "apply")
    assert "riops=30" in xen.run("cat /sys/fs/cgroup/machine.slice/xen-*/*/io.max").stdout
    with service_stopped(xen):
        xen.run(["xl", "destroy", "mover--migratedaway"])
        assert xen_observe.remains(xen) == []


def test_xendomains_brings_guests_back_with_their_policy(xen):
    saved, automatic = (xen.guest(name, "randread", nics=1) for name in ("saved", "automatic"))
    strict = POLICY + RATES + "strict: true\n"
    configure(xen, saved=strict, automatic=strict, settings=HOST_WITH_MODEL)
    before = saved.start().progress()
    automatic.autostart()
    xen.reboot()
    assert observe.is_same_run(saved, before)
    for guest in (saved, automatic):
        guest.wait_for_progress()
        wait_for(guest, **HELD)
        assert "rate 2Mbit" in xen_observe.shaping(guest)
    assert "ordering cycle" not in xen.run("journalctl -b _PID=1").stdout


@pytest.mark.release
def test_install_upgrade_and_purge_under_running_guests(lab, shared_host, tmp_path):
    upgrade = build_upgrade(tmp_path)
    shared_host.end()
    xen = lab.xen_host()
    early = xen.guest("early", "randread", disks=[xen.disk(backing="file")], nics=1).start()
    xen.install()
    disks = [xen.disk(spec=OURS), xen.disk("xvdb", "file", spec=OURS_ON_FILE)]
    named = xen.guest("named", "randread", disks=disks, nics=["script=vif-iopolicy"])
    guests = early, named
    configure(
        xen,
        settings=HOST_WITH_MODEL,
        everyone=f"match: '*'\n{POLICY}{RATES}",
        early="disks: {xvda2: {backing: tap}}",
        named="disks: {xvdb: {backing: tap}}",
    )
    assert states(early)["disks.xvda2.backing"] == "pending"
    named.start()
    assert backends(named)["xvdb"]["kind"] == "qdisk"
    for guest in guests:
        wait_for(guest, **HELD)
    before = [guest.progress() for guest in guests]

    cursor = xen.journal_cursor()
    xen.install(upgrade)
    assert xen.journal("VM_IOPOLICY_EVENT=loaded", after=cursor)
    assert not xen.journal("VM_IOPOLICY_EVENT=changed", after=cursor)

    assert "leaves in place" not in xen.run(["apt-get", "remove", "--yes", "vm-iopolicy"]).stdout
    assert all(map(observe.is_same_run, guests, before))
    assert [line.split()[0] for line in xen_observe.remains(xen)] == [
        *["domain"] * 2,
        "/dev/loop0:",
    ]
    assert all(xen.read(guest.config_path) == guest.config for guest in guests)
    assert "police" not in xen_observe.shaping(early)
    named.destroy()
    named.start()

    assert "pass-through" in xen.run(["apt-get", "purge", "--yes", "vm-iopolicy"]).stdout
    for guest in guests:
        guest.destroy()
        assert guest.start().progress().errors == 0
    missing = named.xl("block-attach", OURS.format(path="/dev/lab/typo", vdev="xvdc"), check=False)
    assert "neither a block device nor a file" in missing.stderr

    xen.install()
    assert "Left by the purge" not in xen.read("/etc/xen/scripts/block-iopolicy")
    named.destroy()
    xen.run(["rm", named.config_path])
    xen.run(["apt-get", "purge", "--yes", "vm-iopolicy"])
    assert xen.run("find /etc/xen -name '*iopolicy*'").stdout == ""
