"""An imitation host, and policies that go through the real policy layer."""

import json
import marshal
from pathlib import Path

from lxml import etree

from vm_iopolicy.host import kernel_files
from vm_iopolicy.hypervisors.libvirt.settings import render
from vm_iopolicy.hypervisors.libvirt.settings.render import STORED
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.policy import store
from vm_iopolicy.policy.compile import worker, worker_main
from vm_iopolicy.policy.runtime.domain_id import DomainId
from vm_iopolicy.util.paths import Paths


class Bench:
    """Eight CPUs on two nodes, with 2M pages as the default and 1G pages besides."""

    def __init__(self, root, monkeypatch):
        self.root = root
        self.paths = Paths(str(root / "etc"), str(root / "state"))
        self.host = {}
        monkeypatch.setattr(kernel_files, "ROOT", str(root))
        monkeypatch.setattr(worker, "call", _in_this_process)
        self.write("sys/devices/system/cpu/online", "0-7")
        self.write("sys/devices/system/node/node0/cpulist", "0-3")
        self.write("sys/devices/system/node/node1/cpulist", "4-7")
        self.write("proc/meminfo", "Hugepagesize: 2048 kB")
        for size in (2048, 1048576):
            self.write(f"sys/kernel/mm/hugepages/hugepages-{size}kB/nr_hugepages", "0")
        self.write("etc/groups.d/acme.yaml", "io: {weight: 200}")

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content + "\n", encoding="utf-8")

    def policy(self, content):
        """Return a policy for every domain, from YAML or from a document."""
        self.write(
            "etc/domains.d/it.yaml", content if isinstance(content, str) else json.dumps(content)
        )
        policies = store.preview(self.paths)
        assert policies.problems == []
        self.host = policies.host
        return policies.resolve(DomainId("it"))

    def revise(self, xml, policy, use=STORED):
        policy = self.policy(policy) if isinstance(policy, str) else policy
        return render.revise(Definition(xml), policy, self.host, use)

    def render(self, xml, policy, use=STORED):
        definition = Definition(xml)
        self.revise(xml, policy, use).write_to(definition)
        return definition.xml()

    def state_of(self, xml, policy, key, use=STORED):
        """The state that a key will have, and why."""
        (setting,) = (s for s in self.revise(xml, policy, use).required.settings if s.key == key)
        return setting.state, setting.reason


def _in_this_process(job, *arguments):
    return marshal.loads(marshal.dumps(worker_main.run(job, *arguments)))


def domain(devices="", head="", memory="<memory unit='GiB'>2</memory>"):
    return (
        f"<domain type='kvm'><name>it</name>{memory}{head}"
        f"<os><type>hvm</type></os><devices>{devices}</devices></domain>"
    )


def disk(dev="vda", driver="", inside="", bus="virtio", device="disk", kind="file"):
    return (
        f"<disk type='{kind}' device='{device}'><driver name='qemu' {driver}/>"
        f"<target dev='{dev}' bus='{bus}'/>{inside}</disk>"
    )


def nic(mac=None, inside="", kind="bridge"):
    address = f"<mac address='52:54:00:00:00:{mac}'/>" if mac else ""
    return f"<interface type='{kind}'>{address}<source bridge='br0'/>{inside}</interface>"


def iotune(**fields):
    return "<iotune>" + "".join(f"<{k}>{v}</{k}>" for k, v in fields.items()) + "</iotune>"


def tree(xml):
    return etree.fromstring(xml.encode())


def at(xml, path):
    """Read the XML without the product's parser. An element is returned as its attributes."""
    return [each if isinstance(each, str) else dict(each.attrib) for each in tree(xml).xpath(path)]


def limits(xml, dev="vda"):
    return {
        each.tag: each.text for each in tree(xml).xpath(f"//disk[target/@dev='{dev}']/iotune/*")
    }


def edited(xml, old, new):
    assert old in xml
    return xml.replace(old, new, 1)


def sample(name):
    return (Path(__file__).parent / "samples" / name).read_text(encoding="utf-8")
