"""On which NUMA nodes the `prepare` hook reserves a guest's hugepages."""

import pytest

from tests.unit.hypervisors.libvirt.test_hook import PAGES, SILENCE, site  # noqa: F401
from tests.unit.hypervisors.libvirt.xml_bench import Bench, domain
from vm_iopolicy.engine.findings import ENFORCED, UNENFORCEABLE

AUTO = "<vcpu placement='auto'>1</vcpu>"
PREFERRED = "<numatune><memory mode='preferred' nodeset='1'/></numatune>"


def tuned(attributes):
    return f"<numatune><memory {attributes}/></numatune>"


def pinned(*cpusets):
    pins = "".join(f"<vcpupin vcpu='{n}' cpuset='{each}'/>" for n, each in enumerate(cpusets))
    return f"<vcpu>2</vcpu><cputune>{pins}</cputune>"


@pytest.fixture
def prepare(site):  # noqa: F811
    """Prepares a guest of 8 pages on a host with CPUs 0-1 on node 0, and 2-3 on node 1."""
    site.host.boot_with(0, 0)
    site.host.write("sys/devices/system/node/node0/cpulist", "0-1")
    site.host.write("sys/devices/system/node/node1/cpulist", "2-3")
    site.policy("hugepages: 2M")

    def run(tuning):
        site.define(PAGES + tuning)
        assert site.call("prepare") == SILENCE
        return site.host.sizes()

    run.site, run.host = site, site.host
    return run


@pytest.mark.parametrize(
    ("tuning", "sizes"),
    [
        (PREFERRED, [0, 8]),
        (tuned("mode='interleave' nodeset='0-1'"), [4, 4]),
        (tuned("mode='restrictive' nodeset='1'"), [0, 8]),
        (pinned("2", "3"), [0, 8]),
        ("<vcpu cpuset='2-3'>2</vcpu>", [0, 8]),
        (pinned("2", "3") + tuned("mode='strict' nodeset='0'"), [8, 0]),
        (pinned("2"), [8, 0]),
        (AUTO + tuned("mode='preferred' placement='auto'"), [8, 0]),
        (
            pinned("0", "3") + "<cpu><numa><cell cpus='0' memory='4' unit='MiB'/>"
            "<cell cpus='1' memory='12' unit='MiB'/></numa></cpu>",
            [2, 6],
        ),
    ],
)
def test_pages_follow_the_definitions_placement(prepare, tuning, sizes):
    assert prepare(tuning) == sizes


def test_a_preferred_node_comes_before_free_pages_elsewhere(prepare):
    prepare.host.boot_with(8, 0)
    assert prepare(PREFERRED) == [8, 8]


def test_what_a_preferred_node_has_no_room_for_goes_elsewhere(prepare):
    prepare.host.write("sys/devices/system/node/node1/meminfo", "Node 1 MemFree: 6144 kB")
    assert prepare(PREFERRED) == [5, 3]


@pytest.mark.parametrize("tuning", [PREFERRED, AUTO, tuned("mode='interleave' nodeset='0-1'")])
def test_a_node_on_which_the_kernel_finds_no_pages_stops_no_guest_that_can_do_without(
    prepare, tuning
):
    prepare.host.boot_with(8, 0)
    prepare.host.numa[1].most = 0
    assert prepare(tuning) == [8, 0]


@pytest.mark.parametrize("tuning", [AUTO, tuned("mode='strict' placement='auto'")])
@pytest.mark.parametrize(("chosen", "kept"), [(0, [8, 0]), (1, [0, 8])])
def test_a_guest_starts_on_whichever_node_numad_chooses(prepare, tuning, chosen, kept):
    host, hooks = prepare.host, prepare.site
    assert prepare(tuning) == [8, 8]
    hooks.launch()
    host.take(hooks.process, 8, [chosen])
    assert hooks.call("started") == SILENCE
    assert host.sizes() == kept
    host.end(hooks.process)
    assert hooks.call("release") == SILENCE
    assert host.sizes() == [0, 0]


def test_a_node_that_cannot_hold_an_undecided_guest_is_not_filled(prepare):
    prepare.host.write("sys/devices/system/node/node0/meminfo", "Node 0 MemFree: 6144 kB")
    assert prepare(AUTO) == [0, 8]


@pytest.mark.parametrize(("gibibytes", "state"), [(1, UNENFORCEABLE), (4, ENFORCED)])
def test_a_guest_that_numad_must_spread_is_not_given_pages(tmp_path, monkeypatch, gibibytes, state):
    bench = Bench(tmp_path, monkeypatch)
    bench.write("sys/devices/system/node/has_memory", "0-1")
    for node in (0, 1):
        total = f"Node {node} MemTotal: {gibibytes << 20} kB"
        bench.write(f"sys/devices/system/node/node{node}/meminfo", total)
    assert bench.state_of(domain(head=AUTO), "hugepages: 2M", "hugepages")[0] == state
