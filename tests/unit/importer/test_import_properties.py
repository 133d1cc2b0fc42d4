"""Any guest can be imported, and that changes nothing. A failure's test name gives its seed."""

import os
import random

import pytest
from lxml import etree

from tests.unit.hypervisors.libvirt.xml_random import random_domain
from tests.unit.hypervisors.xl import xl_random
from tests.unit.importer.hand_made import EVERYTHING, imported
from vm_iopolicy.host.net import shaping
from vm_iopolicy.hypervisors.xen.xl import config, disk_spec
from vm_iopolicy.util.errors import Refused

pytestmark = pytest.mark.parametrize("seed", range(int(os.environ.get("IMPORT_SEEDS", "25"))))


def keys_in(xml):
    """Read by another parser than the product's."""
    root, keys = etree.fromstring(xml.encode()), set()
    of_disks = {"cache": "driver/@cache", "aio": "driver/@io", "discard": "driver/@discard"}
    for key, path in (of_disks | {"limit": "iotune"}).items():
        keys |= {f"disks.{dev}.{key}" for dev in root.xpath(f"//disk[{path}]/target/@dev")}
    for disk in root.xpath("//disk[target/@bus='virtio'][driver/@queues]"):
        keys.add(f"disks.{disk.find('target').get('dev')}.queues")
    for disk in root.xpath("//disk[target/@bus='scsi']"):
        index = disk.find("address").get("controller")
        if root.xpath(f"//controller[@type='scsi'][@index={index}]/driver/@queues"):
            keys.add(f"disks.{disk.find('target').get('dev')}.queues")
    for key, tag in (("egress", "outbound"), ("ingress", "inbound")):
        macs = root.xpath(f"//interface[bandwidth/{tag}]/mac/@address")
        keys |= {f"network.{mac}.{key}" for mac in macs}
    of_domain = {"iothreads.count": "iothreads", "iothreads.cpus": "cputune/iothreadpin"}
    of_domain |= {"hugepages": "*/hugepages", "group": "*/partition", "io.weight": "*/weight"}
    return keys | {key for key, path in of_domain.items() if root.xpath(path)}


def shape(kvm, rng, xml):
    """As libvirt does, though someone may have taken a rate off with tc since."""
    for nic in etree.fromstring(xml.encode()).xpath("//interface[target/@dev]"):
        kvm.host.network.add(tap := nic.find("target").get("dev"))
        for knob, tag in ((shaping.ToGuest, "inbound"), (shaping.FromGuest, "outbound")):
            for average in nic.xpath(f"bandwidth/{tag}/@average") if rng.random() < 0.8 else ():
                knob(tap, "").write(int(average) * 8000)


@pytest.mark.parametrize("running", [False, True])
def test_a_definition(kvm, seed, running):
    rng = random.Random(seed)
    kvm.host.boot_with(rng.choice([0, 2048]))
    weight = rng.choice(["", "<blkiotune><weight>300</weight></blkiotune>"])
    domain = kvm.libvirt.defineXML(random_domain(rng).replace("<vcpu>", f"{weight}<vcpu>"))
    if running:
        domain.create()
        kvm.host.spawn(domain.name(), domain.UUIDString())
        shape(kvm, rng, domain.XMLDesc(0))
    (report,) = imported(kvm)
    accounted = [each["key"] for each in report["imported"] + report["left_out"]]
    assert sorted(accounted) == sorted(keys_in(domain.XMLDesc(EVERYTHING)))
    states = {each["state"] for each in kvm.report("status")["domains"][0]["settings"]}
    assert states <= {"enforced" if running else "pending"}


def valid_spec(rng, vdev):
    while True:
        try:
            return disk_spec.parse(xl_random.spec(rng, vdev)).text
        except Refused:
            continue


def test_an_xl_config(site, seed):
    rng = random.Random(seed)
    vdevs = rng.sample(["xvda", "xvda2", "xvdb", "hdc", "51712", "d0p1"], k=rng.randint(0, 4))
    text = xl_random.config(rng, [valid_spec(rng, vdev) for vdev in vdevs]) + "\nname = 'db'\n"
    site.config().write_bytes(config.encode(text))
    (report,) = imported(site)
    (domain,) = site.report("status")["domains"]
    assert {each["state"] for each in domain["settings"]} <= {"pending"}
    held = {each["key"] for each in domain["settings"] if not each["key"].endswith(".cache")}
    assert held == {each["key"] for each in report["imported"]}
