"""Xen's guests and libvirt's share one ledger, and neither driver tidies away the other's."""

from types import SimpleNamespace

import pytest

from tests.fakes.xen_host import WEIGHT
from vm_iopolicy.engine import ledger
from vm_iopolicy.engine.guest import Guest
from vm_iopolicy.host.block import disk_knobs
from vm_iopolicy.hypervisors.libvirt.driver import Libvirt
from vm_iopolicy.policy import store
from vm_iopolicy.service import xen_start_watcher, xen_thread_watcher
from vm_iopolicy.service.hypervisor_connections import Connections
from vm_iopolicy.service.own_events import OwnEvents
from vm_iopolicy.service.work_queue import WorkQueue
from vm_iopolicy.state import domain_files
from vm_iopolicy.util.knob import Target

UUID = "5b1f0c1e-8a57-4c39-9d0e-3f6a2c7b9e41"


def test_libvirt_leaves_a_xen_guests_claim_and_mark(site):
    site.policy(WEIGHT)
    db = site.create()
    site.apply()
    domain_files.set_reverted(site.paths, "xen:web", True)
    Libvirt(SimpleNamespace(domains=list)).tidy(
        store.load(site.paths), site.paths, clear_marks=True
    )
    assert db.weight() == 400
    assert domain_files.is_reverted(site.paths, "xen:web")


def test_xen_leaves_a_starting_qemu_guests_claim_and_mark(site):
    scheduler = disk_knobs.Scheduler.of(site.sda)
    with ledger.locked(site.paths) as locked:
        locked.apply(Guest("kvm", UUID, []), [Target(scheduler, disk_knobs.DEADLINE)])
    domain_files.set_reverted(site.paths, UUID, True)
    site.apply()
    site.run_watcher()
    assert scheduler.read() == disk_knobs.DEADLINE
    assert domain_files.is_reverted(site.paths, UUID)


@pytest.mark.parametrize(
    ("capabilities", "features", "is_dom0"),
    [("control_d", "0", True), ("", "00000800", True), ("", "00002705", False)],
    ids=["dom0", "dom0 before xenfs is mounted", "a Xen guest that runs KVM"],
)
def test_the_service_follows_xen_only_on_dom0(site, monkeypatch, capabilities, features, is_dom0):
    thread_watchers = []
    monkeypatch.setattr(
        xen_thread_watcher, "ThreadWatcher", lambda *arguments: thread_watchers.append(arguments)
    )
    watchers = []
    monkeypatch.setattr(xen_start_watcher, "start", watchers.append)
    site.host.write("proc/xen/capabilities", capabilities)
    site.host.write("sys/hypervisor/properties/features", features)
    links = Connections(site.paths, WorkQueue(), OwnEvents())
    assert len(thread_watchers) == len(watchers) == len(links.drivers()) == is_dom0
    assert links.awaits_libvirt() != is_dom0
