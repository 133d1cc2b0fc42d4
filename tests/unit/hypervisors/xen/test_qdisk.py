"""Direct I/O for a qdisk, which is switched through the monitor of a running QEMU."""

import os

import pytest

from tests.fakes.xen_host import WEIGHT
from tests.fakes.xl import Disk
from vm_iopolicy.host.block import qdisk

DIRECT = "disks: {xvda: {cache: none}}\n"


def test_only_the_named_disk_is_switched_and_revert_switches_it_back(site):
    site.policy(DIRECT)
    site.create(Disk(site.image, qdisk="raw"), Disk(site.volume, "xvdb", qdisk="raw"), nics=[{}])
    assert site.qemus[0].direct == {site.image: True, site.volume: False}
    assert site.states() == {"disks.xvda.cache": "enforced"}
    assert site.run("revert")[0] == 0
    assert not any(site.qemus[0].direct.values())


@pytest.mark.parametrize(
    ("complaint", "cause"),
    [("Could not reopen file", "Could not reopen"), (None, "does not answer")],
)
def test_a_qemu_that_does_not_switch_is_a_failure(site, complaint, cause):
    site.create(Disk(site.image, qdisk="raw"))
    site.qemus[0].complaint = complaint
    site.policy(WEIGHT + DIRECT)
    status, _, errors = site.run("apply")
    assert (status, site.host.traces(), site.states()["disks.xvda.cache"]) == (4, [], "drifted")
    assert cause in errors


@pytest.mark.parametrize("obstacle", ["replaced", "confined"])
def test_qemu_is_never_made_to_open_what_it_cannot_or_another_file(site, obstacle):
    db = site.create(Disk(site.image, qdisk="raw"))
    if obstacle == "confined":
        arguments = "qemu", "-xen-domid", "7", "-xen-domid-restrict", ""
        site.host.write(f"proc/{db.qemu}/cmdline", "\0".join(arguments))
    else:
        os.rename(site.image, f"{site.image}.old")
        (site.host.root / f"proc/{db.qemu}/fd/0").unlink()
        site.host.link(f"proc/{db.qemu}/fd/0", f"{site.image}.old")
        site.add_image("db.img")
    site.policy(DIRECT)
    site.apply()
    assert site.qemus[0].direct == {site.image: False}
    assert site.states() == {"disks.xvda.cache": "unenforceable"}


def test_a_class_does_not_hold_where_qemu_cannot_switch(site):
    db = site.create(Disk(site.image, qdisk="raw"))
    site.host.write(f"proc/{db.qemu}/cmdline", "qemu\0-xen-domid\x007\0-xen-domid-restrict\0")
    site.policy(DIRECT + "io: {class: idle}\n")
    site.apply()
    assert site.states() == {"disks.xvda.cache": "unenforceable", "io.class": "unenforceable"}


def test_the_switch_waits_while_it_would_stall_the_guest(site, monkeypatch):
    monkeypatch.setattr(qdisk, "JUST_STARTED", -1e9)
    site.create(Disk(site.image, qdisk="raw"))
    site.policy(DIRECT)
    for dirty, state in (900_000, "pending"), (12, "enforced"), (900_000, "enforced"):
        site.host.write("proc/meminfo", f"Dirty: {dirty} kB\nWriteback: 0 kB")
        site.apply()
        assert site.states() == {"disks.xvda.cache": state}
        assert site.qemus[0].direct == {site.image: state == "enforced"}


def test_a_silent_qemu_costs_the_guest_only_its_direct_io(site, monkeypatch):
    db = site.create(Disk(site.image, qdisk="raw"))
    monkeypatch.setattr(qdisk, "answers", lambda _: False)
    site.policy(DIRECT + "io: {weight: 300}\n")
    site.apply()
    assert site.states() == {"disks.xvda.cache": "pending", "io.weight": "enforced"}
    assert db.weight() == 300


def test_an_emulated_disk_is_not_called_direct(site):
    site.policy(DIRECT + "io: {class: idle}\nstrict: true\n")
    db = site.create(hvm=True, rings=0, nics=[{}])
    assert db.error is None and set(site.states().values()) == {"pending"}
    db.connect("xvda")
    site.apply()
    assert set(site.states().values()) == {"enforced"}
