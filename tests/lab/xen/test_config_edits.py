"""No edit of an xl config stops a guest that used to start, and a failed start names our edits."""

import pytest

from tests.lab.harness import xen_observe
from tests.lab.harness.observe import cli, configure, status

BY_QEMU = "vdev={vdev},backendtype=qdisk,target={path}"


@pytest.mark.release
def test_a_disk_that_two_guests_share_stays_with_qemu(xen):
    disk = xen.disk(spec=BY_QEMU)
    guests = [xen.guest(name, disks=[disk]) for name in ("node1", "node2")]
    xen.drop_policy("nodes", "match: 'node*'\ndisks: {xvda2: {backing: phy}}")
    for guest in guests:
        assert xen.read(guest.config_path) == guest.config
        xen.run(["xl", "create", "-p", guest.config_path])
    for domain, other in zip(status(xen)["domains"], reversed(guests), strict=True):
        (backing,) = domain["settings"]
        assert (backing["state"], other.config_path in backing["reason"]) == ("unenforceable", True)

    for guest in guests:
        guest.destroy()
        xen.write(f"/tmp/{guest.name}", guest.config.replace("qdisk", "phy"))
    xen.run(["xl", "create", "-p", "/tmp/node1"])
    assert "in a guest domain" in xen.run(["xl", "create", "-p", "/tmp/node2"], check=False).stderr


@pytest.mark.release
def test_a_failed_start_names_the_edit_and_revert_takes_it_back(xen):
    # The arguments do no harm while the guest has no QEMU.
    old = xen.guest("old", extra="device_model_args = ['-no-such-option']")
    sound = xen.guest("sound")
    configure(xen, both="match: [old, sound]\ndisks: {xvda2: {backing: tap}}")
    cursor = xen.journal_cursor()
    xen.run(["xl", "create", "-p", sound.config_path])
    assert xen_observe.backends(sound)["xvda2"]["kind"] == "qdisk"
    sound.destroy()
    assert old.create(check=False).returncode

    def logged():
        entries = xen.journal("VM_IOPOLICY_EVENT=failed", after=cursor)
        return [each["MESSAGE"] for each in entries if "revert old" in each["MESSAGE"]]

    xen.wait_until(logged, "the service to report the start", 30)
    (failure,) = status(xen)["failures"]
    for fact in ("xvda2", "/etc/xen/old.cfg", "backendtype", "qdisk", "vm-iopolicy revert old"):
        assert fact in failure["message"]
    assert logged() == [f"old: {failure['message']}"]

    cli(xen, "revert", "old")
    assert status(xen)["failures"] == []
    xen.run(["xl", "create", "-p", old.config_path])
