"""Guests outlive the package's installation, its faults, its upgrade and its removal."""

import re

import pytest

from tests.lab.harness import observe
from tests.lab.harness.debs import build_upgrade
from tests.lab.harness.observe import GROUP_SLICE, HOST_WITH_MODEL, configure

CODE = "/usr/lib/python3/dist-packages/vm_iopolicy"
MEMBER = "group: acme\nhugepages: 2M\nio: {weight: 300}\ndisks: {vda: {limit: {iops: 20}}}"
FILES = {"member": MEMBER, "group_acme": "io: {weight: 200}", "settings": HOST_WITH_MODEL}
BROKEN = "io: {weight: [\n"


def held(guest):
    limit = observe.drives(guest)["vda"]["iops"]
    return limit, observe.weight(guest.host, guest.cgroup())["default"]


def restart_libvirtd(host):
    host.run(["systemctl", "restart", "libvirtd"])
    host.run(["virsh", "list"])


@pytest.mark.release
def test_libvirtd_restarts_with_a_broken_file_and_without_our_code(host):
    guests = [host.guest("member", "randread"), host.guest("bystander")]
    configure(host, **FILES)
    host.start_guests(guests)
    before = [guest.progress() for guest in guests]
    configure(host, member=BROKEN)
    restart_libvirtd(host)
    assert all(map(observe.is_same_run, guests, before))
    assert [each["last_valid_in_use"] for each in observe.status(host)["problems"]] == [True]

    host.run(["mv", CODE, f"{CODE}.away"])
    try:
        restart_libvirtd(host)
        assert all(map(observe.is_same_run, guests, before))
        guests[1].destroy()
        guests[1].start()
    finally:
        host.run(["mv", f"{CODE}.away", CODE])
    assert held(guests[0]) == (20, 300)
    configure(host, member=MEMBER.replace("20", "35"))
    assert held(guests[0]) == (35, 300)


def test_autostart_after_a_reboot_has_the_last_valid_policy(host):
    guests = [host.guest("member", "randread"), host.guest("bystander")]
    configure(host, **FILES)
    configure(host, member=BROKEN, settings=BROKEN)
    for guest in guests:
        guest.virsh("autostart")
    host.reboot()
    for guest in guests:
        guest.wait_for_progress()
    assert held(guests[0]) == (20, 300)
    assert observe.weight(host, GROUP_SLICE.format("acme")) == {"default": 200}
    assert observe.iocost_is_on(host)
    assert (observe.pages(host), observe.pages(host, kind="free")) == (80, 0)


@pytest.mark.release
def test_install_upgrade_and_purge_under_running_guests(lab, tmp_path):
    upgrade = build_upgrade(tmp_path)
    host = lab.host()
    own_hook = "#!/bin/sh\necho $1 $2 >>/run/own-hook\n"
    guests = early, member = host.guest("early", "randread"), host.guest("member", "randread")
    definitions = [guest.dumpxml(inactive=True) for guest in guests]
    untouched = observe.host_state(host)
    early.start()

    host.install()
    configure(host, early=MEMBER.replace("300", "500"), **FILES)
    assert held(early) == (20, 500)
    assert observe.iocost_is_on(host)
    host.write("/etc/libvirt/hooks/qemu", own_hook, 0o755)
    member.start()
    assert "member prepare" in host.read("/run/own-hook")
    assert member.cgroup().startswith(GROUP_SLICE.format("acme"))
    assert observe.pages(host) == 80
    before = [guest.progress() for guest in guests]
    enforced = [*map(held, guests)], observe.host_state(host)

    cursor = host.journal_cursor()
    host.install(upgrade)
    assert host.journal("VM_IOPOLICY_EVENT=loaded", after=cursor)
    assert not host.journal("VM_IOPOLICY_EVENT=changed", after=cursor)
    assert ([*map(held, guests)], observe.host_state(host)) == enforced
    assert all(map(observe.is_same_run, guests, before))

    removal = host.run(["apt-get", "remove", "--yes", "vm-iopolicy"])
    assert re.search("member.*hugepages.*partition", removal.stdout)
    assert [*map(held, guests)] == [(0, 100), (0, 100)]
    assert all(map(observe.is_same_run, guests, before))
    early.destroy()
    before[0] = early.start().progress()

    host.run(["apt-get", "purge", "--yes", "vm-iopolicy"])
    assert all(map(observe.is_same_run, guests, before))
    assert host.run(["ls", "/var/lib/vm-iopolicy"], check=False).returncode
    assert host.read("/etc/vm-iopolicy/domains.d/member.yaml") == MEMBER
    for guest in guests:
        guest.destroy()
    assert [guest.dumpxml(inactive=True) for guest in guests] == definitions
    assert observe.host_state(host) == untouched
    host.start_guests(guests)
