"""What a migration reads from a domain's XML, and how --map changes that XML."""

import os

import pytest

from vm_iopolicy.hypervisors.libvirt.migrate import manifest, sockets
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.hypervisors.migration_driver import RUNNING, Manifest, Renames

XML = """<domain><name>db</name><os><nvram>/old/vars</nvram></os><devices>
  <disk type='file'><driver type='qcow2'/><source file='/old/top'/>
    <backingStore type='block'><format type='raw'/><source dev='/dev/vg0/base'/><backingStore/>
    </backingStore><target dev='vda'/><alias name='ua-root'/></disk>
  <disk type='volume'><source pool='fast' volume='fast'/><target dev='vdb'/>
    <alias name='virtio-disk1'/></disk>
  <interface type='network'><source network='lan' portid='1'/></interface>
  <interface type='bridge'><source bridge='br0'/></interface>
</devices></domain>"""


def guest(xml=XML, name="db"):
    details = {"live": xml, "stored": None, "running": xml}
    return Manifest("qemu", name, "1" * 36, RUNNING, 1, [], [], details)


def test_a_running_guests_chain_comes_from_its_xml():
    top, volume = manifest._drives(Definition(XML), is_live=True)
    assert (top.backing, top.pool, volume.pool) == ([["/dev/vg0/base", "raw"]], None, "fast")


def test_every_use_of_a_name_or_a_path_is_renamed_and_nothing_else():
    paths = {"/old/top": "/new/<top>", "/dev/vg0/base": "/dev/vg1/base", "/old/vars": "/new/vars"}
    names = {"fast": "slow", "lan": "wan", "br0": "br1"}
    assert manifest.names_on_host(guest()) == names.keys()
    root = Definition(manifest.renamed(guest(), Renames(paths, names)).details["live"]).root
    assert [source.attrib for source in root.iter("source")] == [
        {"file": "/new/<top>"},
        {"dev": "/dev/vg1/base"},
        {"pool": "slow", "volume": "fast"},
        {"network": "wan"},
        {"bridge": "br1"},
    ]
    assert root.findtext("os/nvram") == "/new/vars"


def test_an_export_is_named_after_its_disks_alias():
    assert manifest.exports(guest()) == {"drive-ua-root": "vda", "drive-virtio-disk1": "vdb"}


def test_what_libvirt_would_refuse_is_an_obstacle():
    xml = XML.replace("<alias name='ua-root'/>", "<transient/>").replace(
        "<os>", "<cpu><feature policy='require' name='invtsc'/></cpu><os>"
    )
    transient, clock = manifest.obstacles(guest(xml))
    assert "transient disk vda" in transient and "invtsc" in clock


def test_a_name_stays_text_in_a_sockets_uri():
    assert sockets.uri(guest(name="a b?c"), sockets.DISKS).endswith(".dest.a%20b%3Fc")


@pytest.mark.parametrize("length", [59, 60, 200])
@pytest.mark.parametrize("model", ["dac", "apparmor"])
def test_only_apparmor_limits_the_length_of_a_name(length, model):
    xml = XML.replace("<os>", f"<seclabel type='dynamic' model='{model}'/><os>")
    named = guest(xml, "x" * length)
    assert len(sockets.path(named, sockets.MEMORY)) <= 107
    assert bool(sockets.obstacles(named)) == (model == "apparmor" and length > 59)


def test_guests_with_similar_uuids_have_folders_of_their_own():
    one, other = (sockets.path(guest(name=name), sockets.MEMORY) for name in "ab")
    assert os.path.dirname(one) != os.path.dirname(other)
