"""A start in which a disk that we have edited does not come up is reported with the edit."""

import time
from types import SimpleNamespace

import pytest

from tests.fakes.xl import STOCK, Disk, Domain
from vm_iopolicy.hypervisors.xen import start_monitor
from vm_iopolicy.state import domain_files

EDIT = 'db.cfg: backendtype was unset, now "qdisk". To take our edits back'


class Watch:
    """db's xvda is a qdisk by our edit, and its xvdb is as the administrator wrote it."""

    def __init__(self, site):
        self.site, self.now = site, 0
        self.second = site.add_volume("dm-1")
        site.config(f"phy:{site.volume},xvda,w", f"phy:{self.second},xvdb,w")
        site.policy("disks: {xvda: {backing: tap}}")
        site.apply()
        clock = SimpleNamespace(time=time.time, monotonic=lambda: self.now)
        site.monkeypatch.setattr(start_monitor, "time", clock)
        self.starts = start_monitor.StartMonitor(site.store, site.paths)

    def begin(self, name="db", domid=7):
        """xl create, up to the point where only QEMU has yet to open its image."""
        domain = Domain(self.site, name, domid)
        self.starts.find_new()
        self.starts.check()
        domain.describe(Disk(self.site.volume, qdisk="raw"))
        self.site.store.write(f"{domain.nodes['xvda']}/state", 1)
        second = Disk(self.second, "xvdb", STOCK)
        domain.describe(second)
        domain.add(second)
        self.starts.check()
        return domain

    def open_image(self, domain):
        self.site.store.write(f"{domain.nodes['xvda']}/state", 2)

    def failures(self):
        self.starts.check()
        return [each["message"] for each in self.site.report("status")["failures"]]


@pytest.fixture
def watch(site):
    return Watch(site)


def test_a_failed_start_is_reported_until_the_edit_is_taken_back(site, watch):
    watch.begin().destroy()
    site.apply()
    (message,) = watch.failures()
    assert message.startswith("the start failed after these edits of ours: xvda in ")
    assert EDIT in message
    assert not watch.starts.has_starts()
    site.apply()
    assert watch.failures() == [message]
    site.run("revert", "db")
    assert watch.failures() == []


def test_a_good_start_ends_the_report_and_its_stop_is_no_failure(watch):
    watch.begin().destroy()
    assert watch.failures()
    domain = watch.begin(domid=8)
    watch.open_image(domain)
    assert watch.failures() == []
    assert not watch.starts.has_starts()
    domain.destroy()
    assert watch.failures() == []


def test_a_disk_that_qemu_has_not_opened_is_reported_until_it_has(watch):
    domain = watch.begin()
    assert watch.failures() == []
    watch.now += start_monitor.START_TIMEOUT
    (message,) = watch.failures()
    assert message.startswith("the guest runs without a disk")
    assert EDIT in message
    watch.open_image(domain)
    assert watch.failures() == []


def test_the_failure_of_a_disk_that_we_have_not_edited_is_not_ours(site, watch):
    domain = Domain(site, "db", 7)
    watch.starts.find_new()
    domain.describe(Disk(site.volume, qdisk="raw"))
    domain.describe(Disk(watch.second, "xvdb", STOCK))
    watch.starts.check()
    watch.now += start_monitor.START_TIMEOUT
    assert watch.failures() == []
    assert not watch.starts.has_starts()


def test_our_own_refusal_keeps_its_cause(site, watch):
    domain = watch.begin()
    domain_files.record_incident(site.paths, "db", "xen:db", "block", "the policy is strict", True)
    domain.destroy()
    assert watch.failures() == []
    assert len(site.report("status")["refused"]) == 1


def test_a_migration_that_fails_did_not_use_the_config(watch):
    watch.begin("db--incoming").destroy()
    assert watch.failures() == []
