"""Why this host could not run another's domain."""

from types import SimpleNamespace

import libvirt
import pytest

from tests.fakes.host import POOL, FakeHost
from vm_iopolicy.hypervisors.libvirt.migrate import compatibility
from vm_iopolicy.hypervisors.migration_driver import OFF, RUNNING, Manifest

UUID = "5b1f0c1e-8a57-4c39-9d0e-3f6a2c7b9e41"
DOMAIN = """<domain type='{kind}'>
  <name>db</name><uuid>{uuid}</uuid><memory unit='MiB'>{mib}</memory>
  <os><type arch='x86_64' machine='{machine}'>hvm</type>{boot}</os>{extra}
  <devices>{devices}</devices>
</domain>"""
USUAL = {"kind": "kvm", "machine": "pc-q35-7.2", "boot": "", "extra": "", "devices": "", "mib": 64}
PAGES = "<memoryBacking><hugepages><page size='{}' unit='MiB'/></hugepages></memoryBacking>"
ON_NODE = "<numatune><memory mode='strict' nodeset='{}'/></numatune>"
PINNED = "<cputune><vcpupin vcpu='0' cpuset='{}'/></cputune>"
PASSTHROUGH = "<cpu mode='host-passthrough'/>"
NAMED_CPU = "<cpu mode='custom'><model>EPYC</model><topology sockets='1'/></cpu>"


def capabilities(uuid, *features):
    flags = "".join(f"<feature name='{name}'/>" for name in features)
    return (
        f"<capabilities><host><uuid>{uuid}</uuid>"
        f"<cpu><model>Skylake</model><vendor>Intel</vendor>{flags}</cpu></host>"
        "<guest><arch name='x86_64'><machine>pc-q35-7.2</machine><domain type='kvm'/></arch>"
        "</guest></capabilities>"
    )


def nic(kind, name):
    source = f"<source {'dev' if kind == 'direct' else kind}='{name}'/>"
    return f"<interface type='{kind}'><mac address='52:54:00:00:00:01'/>{source}</interface>"


class Handle:
    def __init__(self):
        self.domains, self.features, self.compared = {}, ["aes", "avx2"], []
        self.cpu_error = None

    def listAllDomains(self):
        return [
            SimpleNamespace(name=name.__str__, UUIDString=uuid.__str__)
            for name, uuid in self.domains.items()
        ]

    def getCapabilities(self):
        return capabilities("here", *self.features)

    def listNetworks(self):
        return ["default"]

    def compareHypervisorCPU(self, emulator, arch, machine, kind, cpu, flags):
        self.compared.append(cpu)
        if self.cpu_error:
            error = libvirt.libvirtError("the CPU lacks svm")
            error.err = (self.cpu_error,)
            raise error

    def incompatibilities(self, state=RUNNING, source="there", stored=None, **changes):
        def xml(parts):
            return DOMAIN.format(uuid=UUID, **USUAL | parts)

        details = {
            "live": None if state == OFF else xml(changes),
            "stored": xml(stored or changes),
            "host": capabilities(source, "aes", "avx2"),
        }
        guest = Manifest("qemu", "db", UUID, state, (USUAL | changes)["mib"] << 20, [], [], details)
        return list(dict.fromkeys(compatibility.incompatibilities(self, guest, None, {})))


@pytest.fixture
def here(tmp_path, monkeypatch):
    """With br0, 1 GiB to spare, and 32 hugepages."""
    host = FakeHost(tmp_path, monkeypatch)
    host.boot_with(32, spare_pages=512)
    host.write(f"sys/kernel/mm/{POOL}/free_hugepages", 32)
    host.write("sys/class/net/br0/ifindex", 3)
    return Handle()


@pytest.mark.parametrize(
    "changes",
    [
        {"mib": 1024},
        {"extra": PAGES.format(2)},
        {"extra": PAGES.format(2) + ON_NODE.format(0) + PINNED.format("3-9")},
        {"extra": PASSTHROUGH},
        {"devices": nic("bridge", "br0")},
        {"devices": nic("network", "default")},
    ],
)
def test_a_domain_that_fits(here, changes):
    here.domains["web"] = "another"
    assert here.incompatibilities(**changes) == []


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"source": "here"}, "both hosts have the same UUID"),
        ({"kind": "qemu"}, "cannot run qemu domains for x86_64"),
        ({"machine": "pc-q35-10.0"}, "machine type pc-q35-10.0"),
        ({"devices": "<emulator>/nonexistent/qemu</emulator>"}, "/nonexistent/qemu is missing"),
        ({"boot": "<kernel>/nonexistent/vmlinuz</kernel>"}, "/nonexistent/vmlinuz is missing"),
        ({"devices": nic("bridge", "br1")}, "the bridge br1 is missing"),
        ({"devices": nic("direct", "eth9")}, "the interface eth9 is missing"),
        ({"devices": nic("network", "shop")}, "the network shop is missing"),
        ({"stored": {"devices": nic("bridge", "br1")}}, "the bridge br1 is missing"),
        ({"extra": ON_NODE.format("0-1")}, "NUMA node 1, which is missing"),
        ({"extra": PINNED.format("8-9")}, "CPU 8-9, of which none is online"),
        ({"mib": 2048}, "needs 2 GiB of memory, and 1 GiB is spare"),
        ({"mib": 66, "extra": PAGES.format(2)}, "33 hugepages of 2M, and 32 are free"),
        ({"mib": 1024, "extra": PAGES.format(1024)}, "1G hugepages, which this CPU or kernel"),
    ],
)
def test_one_that_does_not(here, changes, cause):
    (objection,) = here.incompatibilities(**changes)
    assert cause in objection


def test_a_full_node_is_refused_though_another_has_the_pages(tmp_path, monkeypatch):
    host = FakeHost(tmp_path, monkeypatch)
    host.boot_with(64, 8)
    host.write(f"sys/kernel/mm/{POOL}/free_hugepages", 72)
    assert Handle().incompatibilities(extra=PAGES.format(2) + ON_NODE.format("0-1")) == []
    assert Handle().incompatibilities(extra=PAGES.format(2) + ON_NODE.format(1)) == [
        "it needs 32 hugepages of 2M on NUMA node 1, and 8 are available there"
    ]


@pytest.mark.parametrize(("name", "uuid"), [("db", "another"), ("web", UUID)])
def test_its_name_or_uuid_is_in_use(here, name, uuid):
    here.domains[name] = uuid
    assert here.incompatibilities() == [f"the domain {name} has its name or UUID"]


def test_a_cpu_that_is_passed_through_must_be_matched(here):
    here.features = ["aes", "sha-ni"]
    (objection,) = here.incompatibilities(extra=PASSTHROUGH)
    assert "this one lacks avx2;" in objection


def test_libvirt_checks_a_named_cpu_by_its_model_alone(here):
    here.cpu_error = libvirt.VIR_ERR_CPU_INCOMPATIBLE
    assert here.incompatibilities(extra=NAMED_CPU) == ["the CPU lacks svm"]
    assert "EPYC" in here.compared[0] and "topology" not in here.compared[0]
    here.cpu_error = libvirt.VIR_ERR_NO_SUPPORT
    assert here.incompatibilities(extra=NAMED_CPU) == []


def test_all_are_listed_and_a_stopped_guest_needs_neither_cpu_nor_memory(here):
    here.features = []
    changes = {"mib": 2048, "extra": PASSTHROUGH, "devices": nic("bridge", "br1")}
    assert len(here.incompatibilities(**changes)) == 3
    assert here.incompatibilities(OFF, **changes) == ["the bridge br1 is missing"]
