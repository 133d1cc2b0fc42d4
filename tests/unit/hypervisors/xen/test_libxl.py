"""The hook of libvirt's libxl driver."""

import io
import sys

import pytest

from tests.fakes.host import refuse
from tests.fakes.xen_host import IMPOSSIBLE, WEIGHT
from tests.fakes.xl import STOCK, Disk
from vm_iopolicy.__main__ import run_hook

UUID = "5b1f0c1e-8a57-4c39-9d0e-3f6a2c7b9e41"
DOMAIN = """<domain type='xen'>
  <name>db</name><uuid>{uuid}</uuid><os><type>linux</type></os>
  <devices>
    <disk type='block' device='disk'>
      <driver name='phy' type='raw'/><source dev='{volume}'/><target dev='xvda' bus='xen'/>
    </disk>
    <interface type='bridge'><mac address='00:16:3e:00:00:00'/><source bridge='br0'/></interface>
  </devices>
</domain>
"""


def call(site, phase, xml=None):
    """libvirt would take any output for the domain's new XML."""
    xml = xml or DOMAIN.format(uuid=UUID, volume=site.volume)
    site.monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(xml.encode())))
    status = run_hook(site.paths, "libxl", "db", phase)
    out, errors = site.capsys.readouterr()
    assert out == ""
    return status, errors


def start(site):
    return site.create(Disk(site.volume, script=STOCK), uuid=UUID)


def test_a_guests_life(site):
    site.policy(WEIGHT + "strict: true\n")
    assert (call(site, "prepare"), site.host.traces()) == ((0, ""), [])
    other = site.create(Disk(site.volume, script=STOCK), name="other", domid=6)
    db = start(site)
    assert (call(site, "started"), db.weight()) == ((0, ""), 400)
    db.destroy()
    assert (call(site, "release"), site.leftovers(), other.cgroups()) == ((0, ""), [], {""})


@pytest.mark.parametrize("phase", ["prepare", "migrate"])
@pytest.mark.parametrize(
    ("policy", "status", "cause"),
    [
        ("io: [", 1, "db.yaml"),
        (IMPOSSIBLE, 1, "names CPU 9"),
        (IMPOSSIBLE + "on_failure: start\n", 0, "names CPU 9"),
        ("strict: true\ndisks: {xvda: {backing: tap}}\n", 1, "disks.xvda.backing"),
    ],
)
def test_a_refusal_comes_before_the_guest_runs(site, phase, policy, status, cause):
    site.policy(policy)
    found, errors = call(site, phase)
    assert found == status
    assert cause in errors


@pytest.mark.parametrize(
    ("driver", "setting"),
    [
        ("name='phy' type='raw' discard='ignore'", "discard: ignore"),
        ("name='phy' type='raw'", "discard: unmap"),
    ],
)
def test_strict_accepts_what_the_xml_already_has(site, driver, setting):
    site.policy(f"strict: true\ndisks: {{xvda: {{{setting}}}}}\n")
    xml = DOMAIN.format(uuid=UUID, volume=site.volume).replace("name='phy' type='raw'", driver)
    assert call(site, "prepare", xml) == (0, "")


@pytest.mark.parametrize("strict", [False, True])
def test_a_failure_kills_a_running_guest_only_under_strict(site, strict):
    site.policy(f"{WEIGHT}strict: {strict}\n")
    assert call(site, "prepare") == (0, "")
    start(site)
    site.host.before_write = refuse(lambda name, _: name.endswith("/io.weight"))
    status, errors = call(site, "started")
    assert (status, site.host.traces()) == (int(strict), [])
    assert "rolled back" in errors


def test_a_guest_that_a_pause_admitted_is_not_killed_after_it(site):
    site.policy(WEIGHT + "strict: true\ndisks: {xvda: {backing: tap}}\n")
    site.run("pause")
    assert call(site, "prepare") == (0, "")
    site.run("resume")
    start(site)
    assert call(site, "started") == (0, "")


@pytest.mark.parametrize("phase", ["prepare", "started", "release", "reconnect"])
def test_nothing_stops_a_guest_that_has_no_policy(site, phase):
    site.store.trouble = RuntimeError("a crash")
    assert call(site, phase, "<not-xml")[0] == 0
