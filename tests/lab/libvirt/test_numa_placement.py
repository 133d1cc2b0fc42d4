"""Where pages and iothreads land, on a host with two NUMA nodes of one CPU each."""

import pytest

from tests.lab.harness import observe
from tests.lab.harness.observe import POOL, configure

ON_NODE_1 = "<numatune><memory mode='strict' nodeset='1'/></numatune>"
ON_CPU_1 = "<vcpu>1</vcpu><cputune><vcpupin vcpu='0' cpuset='1'/>{}</cputune>"
# By name: the tuning of a guest of 80 pages, and its pages on each node.
PLACEMENTS = {
    "preferred": ("<numatune><memory mode='preferred' nodeset='1'/></numatune>", [0, 80]),
    "interleaved": ("<numatune><memory mode='interleave' nodeset='0-1'/></numatune>", [40, 40]),
    "pinned": (ON_CPU_1.format("<emulatorpin cpuset='0'/>"), [0, 80]),
    "auto": ("<vcpu placement='auto'>1</vcpu>", [0, 80]),
}


@pytest.fixture(scope="module")
def two_nodes(module_lab, shared_host):
    shared_host.end()
    host = module_lab.host(cpus=2, numa_nodes=2, memory=6144)
    # Early, while a whole gigabyte is still in one piece. The product must use it as it is.
    host.write(POOL.format(1, 1048576, "nr"), "1")
    host.install()
    # libvirt runs this after the `prepare` hook. The real numad might choose either node.
    host.write("/usr/bin/numad", "#!/bin/sh\necho 1\n", 0o755)
    host.drop_policy("paged", "match: 'paged-*'\nhugepages: 2M")
    return host


@pytest.fixture
def host(two_nodes):
    two_nodes.run("for name in $(virsh list --name); do virsh destroy $name; done")
    return two_nodes


def pools(host, kind="nr"):
    return [observe.pages(host, node, kind) for node in (0, 1)]


@pytest.mark.parametrize("name", PLACEMENTS)
def test_pages_are_reserved_and_taken_where_the_definition_puts_the_memory(host, name):
    tuning, pages = PLACEMENTS[name]
    guest = host.guest(f"paged-{name}", disks=[], extra=tuning)
    host.wait_until(lambda: "<hugepages>" in guest.dumpxml(), "the service to edit the guest")
    guest.virsh("start", "--paused")
    assert (pools(host), pools(host, "free")) == (pages, [0, 0])
    guest.destroy()
    assert pools(host) == [0, 0]


def test_pages_and_iothreads_land_on_the_right_node_and_cpu(host):
    vcpu = "<vcpu>1</vcpu><cputune><vcpupin vcpu='0' cpuset='0'/></cputune>"
    guest = host.guest("placed", extra=ON_NODE_1 + vcpu)
    giant = host.guest("giant", memory=1024, extra=ON_NODE_1)
    configure(
        host, placed="hugepages: 2M\niothreads: {count: 1, cpus: auto}", giant="hugepages: 1G"
    )

    guest.start()
    assert [observe.pages(host, node) for node in (0, 1)] == [0, 80]
    assert observe.pages(host, 1, "free") == 0
    assert observe.iothread_cpus(guest) == ["1"]
    host.drop_policy("placed", "hugepages: 2M\niothreads: {count: 1, cpus: 0}")
    assert observe.iothread_cpus(guest) == ["0"]
    assert "share CPU 0 with pinned vCPUs" in observe.cli(host, "status").stdout
    host.drop_policy("placed", "hugepages: 2M\niothreads: {count: 1}")
    assert observe.iothread_cpus(guest) == ["0-1"]
    assert set(observe.states(guest).values()) == {"enforced"}
    guest.destroy()
    assert [observe.pages(host, node) for node in (0, 1)] == [0, 0]

    giant.start()
    assert [observe.pages(host, 1, kind, 1048576) for kind in ("nr", "free")] == [1, 0]
    giant.destroy()
    assert observe.pages(host, 1, size=1048576) == 1


def test_added_iothreads_keep_off_the_cpus_of_the_vcpus(host):
    native = host.disk(driver="cache='none' io='native'")
    rt = host.guest("rt", disks=[native], extra=ON_CPU_1.format("<emulatorpin cpuset='0'/>"))
    fenced = host.guest("fenced", extra="<vcpu placement='static' cpuset='1'>1</vcpu>")
    configure(host, rt="io: {weight: 300}", fenced="iothreads: {cpus: auto}")
    for guest in (rt, fenced):
        guest.virsh("start", "--paused")
        assert observe.iothread_cpus(guest) == ["0"], guest.name
