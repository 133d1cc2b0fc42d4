"""The lab's Xen hosts do what the other tests rely on. None of this needs the package."""

import pytest

from tests.lab.harness.errors import NoProgressError


def test_three_guests_split_the_disk_equally(xen, figures):
    assert xen.run(["systemctl", "--failed", "--no-legend"]).stdout == ""
    guests = [xen.guest(f"guest{n}", "randread") for n in range(3)]
    xen.start_guests(guests)
    found = xen.measure(guests, 10, settle=2)
    figures("no weights", found)
    assert found.shares == pytest.approx([33.3] * 3, abs=4)
    assert found.iops == pytest.approx(100, abs=4)
    assert found.idle > 20


def test_a_guest_works_on_after_a_rebind_a_save_and_a_reboot(xen):
    guest = xen.guest("restless", "randwrite").start()
    first, old_threads = guest.progress(), guest.ring_threads()
    guest.rebind()
    assert guest.wait_for_progress().errors == 0
    new_threads = guest.ring_threads()
    assert list(new_threads) == list(old_threads) == [f"{guest.domid()}.xvda2-0"]
    assert new_threads != old_threads

    guest.save()
    with pytest.raises(NoProgressError):
        guest.progress(timeout=2)
    guest.restore()
    restored, domid = guest.progress(), guest.domid()
    assert (restored.boot, restored.errors) == (first.boot, 0)

    guest.reboot()
    assert guest.domid() > domid
    assert guest.progress().boot != first.boot


def test_each_backend_can_be_plugged_in_and_measured(xen, figures):
    qdisk = "vdev={vdev},backendtype=qdisk,target={path}"
    # Only a guest that was created with a qdisk has the QEMU to plug in another.
    guest = xen.guest("plugged", disks=[xen.disk("xvda", spec=qdisk)]).start()
    # A qdisk uses dom0's page cache, so these are too large to be read twice.
    for label, disk in {
        "qdisk on a volume": xen.disk("xvdb", size=256, spec=qdisk),
        "qdisk on a file": xen.disk("xvdc", "file", size=256, spec=qdisk),
        "loop device": xen.disk("xvdd", "file"),
    }.items():
        guest.attach_disk(disk)
        xen.run("for loop in $(losetup -nO NAME); do losetup --direct-io=on $loop; done")
        guest.work("randread", disk.vdev)
        guest.wait_for_progress()
        found = xen.measure([guest], 5, settle=1)
        figures(label, found)
        assert found[guest.name].read_iops == pytest.approx(100, rel=0.15)
        guest.detach_disk(disk)


def test_two_vcpus_use_two_rings_and_two_queues(xen, figures):
    guest = xen.guest("wide", "randread", nics=["rate=200KB/s"], vcpus=2, flows=2).start()
    assert len(guest.ring_threads()) == 2
    guest.rebind()
    assert guest.wait_for_progress().errors == 0
    guest.work("idle")

    guest.work("send", flows=12)
    guest.wait_for_progress()
    sent = xen.measure([guest], 10, settle=3)[guest.name].sent_bps
    figures("sent under rate=200KB/s, kB/s", sent / 1e3)
    # netback gives the whole rate to each queue.
    assert sent == pytest.approx(400_000, rel=0.2)

    guest.work("receive", flows=1)
    guest.wait_for_progress()
    received = xen.measure([guest], 3)[guest.name].received_bps
    figures("received, MB/s", received / 1e6)
    assert received > 500_000


def test_pygrub_boots_a_guest_from_its_disk(xen):
    guest = xen.guest("grubby", "randread", pygrub=True)
    with xen.unthrottled():
        guest.create(wait=False)
    assert guest.wait_for_progress().errors == 0


def test_xendomains_carries_a_guest_over_a_reboot_of_the_host(xen):
    saved = xen.guest("saved", "randread").start()
    automatic = xen.guest("automatic", "randread")
    automatic.autostart()
    before = saved.progress()
    xen.reboot()
    after = saved.wait_for_progress()
    assert (after.boot, after.errors) == (before.boot, 0)
    assert automatic.wait_for_progress().errors == 0


def test_libvirt_can_take_over_until_a_reset(xen):
    xen.run(["systemctl", "start", "libvirtd"])
    assert xen.run(["virsh", "uri"], timeout=60).stdout.strip() == "xen:///system"
    xen.reset()
    states = xen.run(["systemctl", "is-active", "libvirtd", "xendomains"]).stdout
    assert states.split() == ["inactive", "active"]
