"""Weights and classes rank Xen guests."""

import pytest

from tests.lab.harness.observe import cli, configure, states
from tests.lab.harness.xen_observe import wait_for
from tests.lab.libvirt.test_shares import IDEAL, KEPT, WEIGHTS

CFQ_RATIO = 12.5


@pytest.mark.release
def test_three_guests_get_their_shares_and_the_last_has_no_policy(xen, figures):
    cli(xen, "calibrate", "lab", "--no-trial", "--seconds", "4")
    guests = [xen.guest(name, "randread") for name in WEIGHTS]
    xen.start_guests(guests)

    def measure(label, settle):
        found = xen.measure(guests, 15, settle)
        figures(label, found)
        assert found.idle > 3, "the emulated CPU is the bottleneck, not the disk"
        return found

    try:
        unmanaged = measure("unmanaged", 2)
        configure(xen, gold="io: {weight: 400}", silver="io: {weight: 200}")
        wait_for(guests[2], weight=100)
        for label in ("policy", "after daemon-reload"):
            found = measure(label, 8)
            figures("kept, %", 100 * found.iops / unmanaged.iops)
            assert found.shares == pytest.approx(IDEAL, abs=1)
            assert found.iops >= KEPT * unmanaged.iops
            xen.run(["systemctl", "daemon-reload"])

        fio = "fio --name=dom0 --filename=/dev/vdb --readonly --rw=randread --direct=1"
        fio += " --ioengine=libaio --iodepth=8 --runtime=10 --minimal"
        iops = float(xen.run(fio).stdout.split(";")[7])
        figures("dom0 beside them, IOPS", iops)
        assert iops > 30

        xen.remove_all_policies()
        wait_for(guests[2], cgroup="/")
    finally:
        xen.run("rm /var/lib/vm-iopolicy/models/*")


@pytest.mark.release
def test_a_realtime_guest_outranks_an_idle_one(xen, figures):
    guests = [xen.guest(name, "randread") for name in ("urgent", "patient")]
    configure(xen, urgent="io: {class: realtime}", patient="io: {class: idle}")
    xen.start_guests(guests)
    wait_for(guests[1], io_class="idle")
    found = xen.measure(guests, 40, settle=3)
    figures("realtime beside idle", found)
    assert found["urgent"].read_iops >= CFQ_RATIO * found["patient"].read_iops
    assert found["patient"].read_iops > 0
    assert states(guests[0]) == {"io.class": "enforced"}
