import os

import pytest

from tests.fakes.xl import STOCK, Disk
from tests.unit.doctor.hosts import XEN_HOOK
from vm_iopolicy.hypervisors.libvirt import connection
from vm_iopolicy.util.errors import Unreachable

NIC = "vif = ['bridge=br0']\n"


@pytest.fixture(autouse=True)
def connections(monkeypatch):
    made = []
    monkeypatch.setattr(connection.api, "open", made.append)
    yield
    assert not made, "that would have started libvirtd"


def test_a_healthy_host_has_no_finding(xen):
    root = xen.volume_on("root")
    xen.config(f"phy:{root},xvda,w", ",,hdc,cdrom", more=NIC)
    xen.create(Disk(root, script=STOCK))
    xen.runs("db", 7)
    xen.policy("disks: {xvda: {cache: none}}")
    xen.host.write("etc/udev/rules.d/60-x.rules", 'KERNEL=="sda", ATTR{queue/scheduler}="none"')
    before = xen.files()
    seen = xen.doctor()
    assert (seen.status, seen.unchecked) == (0, {})
    assert [each["severity"] for each in seen.report["findings"]] == ["note"]
    assert seen.results["hook-loaded"] == seen.results["no-iothread"] == "not-applicable"
    assert xen.files() == before
    xen.policy("io: {weight: 100}")
    assert xen.doctor().cases["not-enforced"][0].startswith("db: io.weight is drifted")


def test_scripts(xen):
    (xen.host.root / XEN_HOOK).chmod(0o644)
    (xen.host.root / "etc/xen/scripts/block-iopolicy").unlink()
    seen = xen.doctor()
    assert seen.status == 3
    assert seen.cases["xen-scripts"] == [
        f"/{XEN_HOOK} is not executable",
        "/etc/xen/scripts/block-iopolicy is missing",
    ]


@pytest.mark.parametrize(
    ("script", "more", "is_found"),
    [
        ("", "", True),
        ("", NIC, False),
        ("script=block-iopolicy,", "", False),
        ("", "vif = ['bridge=br0,script=vif-openvswitch']\n", True),
    ],
)
def test_strict_needs_a_script(xen, script, more, is_found):
    xen.config(f"{script}phy:{xen.volume},xvda,w", more=more)
    xen.policy("strict: true")
    assert list(xen.doctor().cases) == ["xen-unscripted"] * is_found


def test_a_file_is_cached_until_the_policy_says_otherwise(xen):
    xen.config(f"tap:aio:{xen.image},xvda,w")
    assert xen.doctor().cases == {"image-file": ["db: xvda"], "cache-writeback": ["db: xvda"]}
    guest = xen.create(Disk(xen.image, script=STOCK))
    xen.runs("db", 7)
    xen.policy("disks: {xvda: {cache: none}}")
    assert xen.doctor().cases["cache-writeback"] == ["db: xvda until its next start"]
    xen.host.set(guest.loop(), "loop/dio", 1)
    assert list(xen.doctor().cases) == ["image-file"]


def test_a_running_qdisk(xen):
    xen.create(Disk(xen.image, qdisk="qcow2"))
    xen.runs("db", 7)
    assert xen.doctor().cases == {"cache-writeback": ["db: xvda"], "qcow2": ["db: xvda (qcow2)"]}


def test_an_hvm_guest_without_pv_drivers(xen):
    xen.config(f"phy:{xen.volume},hda,w", more="type = 'hvm'\n")
    assert xen.doctor().cases == {}
    guest = xen.create(Disk(xen.volume, "hda", STOCK), hvm=True, rings=0)
    xen.runs("db", 7)
    assert xen.doctor().cases == {"emulated-disk": ["db: hda (emulated)"]}
    guest.connect("hda")
    assert xen.doctor().cases == {}


@pytest.mark.parametrize(
    ("spec", "conf", "missing"),
    [
        ("mac=00:16:3e:00:00:01", "", "xenbr0"),
        ("mac=00:16:3e:00:00:01", 'vif.default.bridge="br0"', None),
        ("ip=192.0.2.9", 'vif.default.script="vif-route"', None),
        ("bridge=br0.5", "", "br0.5"),
        ("bridge=br0.5,script=vif-openvswitch", "", None),
        ("bridge=br9,backend=netdom", "", None),
    ],
)
def test_bridges(xen, spec, conf, missing):
    xen.host.write("etc/xen/xl.conf", conf)
    xen.config(more=f"vif = ['{spec}']\n")
    assert xen.doctor().cases.get("bridge-missing") == (missing and [f"db: the bridge {missing}"])


def test_memory_is_xens_and_not_dom0s(xen):
    xen.host.link("etc/xen/auto/db.cfg", xen.config(more="memory = '0x1c00'\n"))
    said = "the guests that run or start at boot have 7 GiB, and there is 6 GiB"
    assert xen.doctor().cases == {"memory-overcommit": [said]}
    xen.xl["info"] = xen.xl["info"].replace("dom0_mem=2G", "")
    assert xen.doctor().cases == {}


def test_xens_own_mitigations(xen):
    xen.xl["dmesg"] = (
        "(XEN)   Hardware features: IBPB IBRS L1D_FLUSH\n"
        "(XEN)   Xen settings: BTI-Thunk: RETPOLINE, SPEC_CTRL: IBRS- STIBP-, Other: IBPB\n"
        "(XEN)   XPTI (64-bit PV only): Dom0 enabled, DomU enabled (with PCID)\n"
    )
    assert xen.doctor().cases == {"mitigations": ["XPTI: Dom0 enabled, DomU enabled (with PCID)"]}


def test_a_broken_config_does_not_pass(xen):
    xen.config(f"file:{xen.image},xvda,w")
    xen.config(name="web", more="memory = True\n")
    seen = xen.doctor()
    assert (seen.status, seen.cases["image-file"]) == (1, ["db: xvda"])
    assert "web.cfg:2" in seen.unchecked["image-file"]


def test_without_xenstore(xen):
    xen.store.trouble = Unreachable("cannot open xenstore")
    seen = xen.doctor()
    assert (seen.status, list(seen.cases)) == (3, ["hypervisor"])
    xen.monkeypatch.setattr(os, "geteuid", lambda: 1000)
    seen = xen.doctor()
    assert (seen.status, seen.results["xen-scripts"]) == (1, "passed")
