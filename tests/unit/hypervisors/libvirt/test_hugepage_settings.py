import shutil

import pytest

from tests.unit.hypervisors.libvirt.xml_bench import Bench, at, domain
from vm_iopolicy.engine.findings import ENFORCED, UNENFORCEABLE
from vm_iopolicy.hypervisors.libvirt.settings import render
from vm_iopolicy.hypervisors.libvirt.xml import guest_memory
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition

TWO_M, ONE_G = 2 << 20, 1 << 30
CELLS = "<cpu><numa><cell id='0' memory='1' unit='G'/><cell memory='1048576'/></numa></cpu>"


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


def backing(inside):
    return f"<memoryBacking>{inside}</memoryBacking>"


def pages(inside="<page size='2' unit='M'/>"):
    return backing(f"<hugepages>{inside}</hugepages>")


def module(mebibytes, model="dimm", source="", target=""):
    size = f"<size unit='MiB'>{mebibytes}</size><node>1</node>{target}"
    return f"<memory model='{model}'><source>{source}</source><target>{size}</target></memory>"


def required_pages(*parts, **named):
    found = guest_memory.page_requirements(Definition(domain(*parts, **named)))
    return [(each.size, each.pages, each.nodes) for each in found]


@pytest.mark.parametrize(
    ("before", "size", "after", "source"),
    [
        ("", "2M", ["2048"], []),
        ("", "1G", ["1048576"], ["memfd"]),
        (pages("<page size='1' unit='G' nodeset='0'/>"), "1G", ["1048576"], []),
        (pages(), "off", [], []),
        (backing("<hugepages/><access mode='shared'/>"), "off", [], ["memfd"]),
        (backing("<access mode='shared'/>"), "off", [], []),
    ],
)
def test_page_size_and_memory_source(bench, before, size, after, source):
    rendered = bench.render(domain(head=before), f"hugepages: {size}")
    assert at(rendered, "//page") == [{"size": each, "unit": "KiB"} for each in after]
    assert len(at(rendered, "//hugepages")) == len(after)
    assert at(rendered, "//memoryBacking/source/@type") == source


@pytest.mark.parametrize(
    ("xml", "reason"),
    [
        (domain(head=backing("<source type='anonymous'/>")), "anonymous"),
        (domain(head=backing("<allocation mode='ondemand'/>")), "on demand"),
        (domain(head=backing("<source type='file'/>")), "need memfd"),
        (domain(memory="<memory unit='MiB'>1536</memory>"), "whole number of 1G pages"),
        (domain(module(512), CELLS), "whole number of 1G pages"),
        (domain(module(1024, "virtio-mem", target="<block>2048</block>"), CELLS), "virtio-mem"),
    ],
)
def test_pages_that_would_stop_a_start_are_not_written(bench, xml, reason):
    state, why = bench.state_of(xml, "hugepages: 1G", "hugepages")
    assert (state, reason in why) == (UNENFORCEABLE, True)
    assert bench.revise(xml, "hugepages: 1G").targets == {}


def test_a_size_that_this_host_lacks_matters_only_for_this_host(bench):
    shutil.rmtree(bench.root / "sys/kernel/mm/hugepages/hugepages-1048576kB")
    assert (
        bench.state_of(domain(), "hugepages: 1G", "hugepages")[1] == "this host has no 1G hugepages"
    )
    assert bench.state_of(domain(), "hugepages: 1G", "hugepages", render.ANYWHERE)[0] == ENFORCED


@pytest.mark.parametrize(
    ("head", "size", "after"), [("", "2M", ["2048"]), ("", "1G", []), (CELLS, "2M", [])]
)
def test_an_arriving_guest_gets_pages_only_where_the_stream_allows(bench, head, size, after):
    arrived = bench.render(domain(head=head), f"hugepages: {size}", render.ARRIVING)
    assert at(arrived, "//page/@size") == after


@pytest.mark.parametrize(
    ("memory", "count"),
    [
        ("<memory>1048576</memory>", 512),
        ("<memory unit='G'>1</memory>", 512),
        ("<memory unit='GB'>1</memory>", 477),
        ("<memory unit='bytes'>2097153</memory>", 2),
        ("<memory unit='tib'>1</memory>", 524288),
    ],
)
def test_page_requirements_follow_the_unit_and_round_up(memory, count):
    assert required_pages(head=pages(), memory=memory) == [(TWO_M, count, None)]


def test_no_pages_require_nothing_and_no_size_means_the_hosts_default(bench):
    bench.write("proc/meminfo", "Hugepagesize: 1048576 kB")
    assert required_pages() == []
    assert required_pages(head=pages("")) == [(ONE_G, 2, None)]


def test_each_cell_has_its_own_size_and_nodes():
    sizes = pages("<page size='2048'/><page size='1' unit='GiB' nodeset='1'/>")
    tuning = "<numatune><memory nodeset='0-1'/><memnode cellid='1' nodeset='3'/></numatune>"
    assert required_pages(module(2048), sizes + CELLS + tuning) == [
        (TWO_M, 512, [0, 1]),
        (ONE_G, 1, [3]),
        (ONE_G, 2, [3]),
    ]


def test_a_cell_that_no_page_names_and_a_preferred_node_bind_nothing():
    tuning = "<numatune><memory mode='preferred' nodeset='1'/></numatune>"
    head = pages("<page size='2048' nodeset='1'/>") + CELLS + tuning
    assert required_pages(head=head) == [(TWO_M, 512, None)]


def test_modules_come_out_of_the_total_and_may_have_their_own_pages():
    own = module(1024, source="<pagesize unit='G'>1</pagesize><nodemask>2</nodemask>")
    small = module(256, source="<pagesize>4</pagesize>")
    modules = own + small + module(256, "nvdimm")
    assert required_pages(modules, pages()) == [(TWO_M, 256, None), (ONE_G, 1, [2])]
