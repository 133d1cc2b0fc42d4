"""Rates for an interface on a libvirt network."""

import pytest

from tests.unit.hypervisors.libvirt.xml_bench import Bench, at, domain
from vm_iopolicy.engine.findings import UNENFORCEABLE
from vm_iopolicy.hypervisors.libvirt.settings import render

EGRESS = "network: {'*': {egress: 100Mbit/s}}"
STORED, RUNNING = "etc/libvirt/qemu/networks/pool.xml", "run/libvirt/network/pool.xml"
GROUPS = """
<portgroup name='slow'><bandwidth><inbound average='10' peak='20'/></bandwidth></portgroup>
<portgroup name='usual' default='yes'>
  <bandwidth><inbound average='500'/><outbound average='600'/></bandwidth>
</portgroup>"""


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


def network(inside):
    return f"<network><name>pool</name>{inside}</network>"


def guest(source="", inside=""):
    source = f"<source network='pool' {source}/>"
    return domain(f"<interface type='network'>{source}{inside}</interface>")


@pytest.mark.parametrize("use", [render.STORED, render.ANYWHERE, render.ARRIVING])
@pytest.mark.parametrize(
    ("path", "frame"), [(STORED, "{}"), (RUNNING, "<networkstatus>{}</networkstatus>")]
)
def test_a_network_of_passed_through_devices_gets_no_bandwidth(bench, path, frame, use):
    bench.write(path, frame.format(network("<forward mode='hostdev'/>")))
    state, reason = bench.state_of(guest(), EGRESS, "network.net0.egress", use)
    assert (state, "the network pool passes a PCI device" in reason) == (UNENFORCEABLE, True)
    assert bench.revise(guest(), EGRESS, use).targets == {}


@pytest.mark.parametrize(
    "content", [network("<forward mode='nat'/>"), network("<forward mode='passthrough'/>"), "<net"]
)
def test_any_other_network_is_shaped(bench, content):
    bench.write(STORED, content)
    assert at(bench.render(guest(), EGRESS), "//outbound") == [{"average": "12500"}]


def test_a_rate_goes_when_the_network_starts_to_pass_devices_through(bench):
    shaped = bench.render(guest(), EGRESS)
    bench.write(STORED, network("<forward mode='hostdev'/>"))
    assert at(bench.render(shaped, EGRESS), "//bandwidth") == []


@pytest.mark.parametrize(
    ("xml", "inbound"),
    [
        (guest(), [{"average": "500"}]),
        (guest("portgroup='slow'"), [{"average": "10", "peak": "20"}]),
        (guest(inside="<bandwidth><outbound average='1'/></bandwidth>"), []),
    ],
)
def test_a_rate_in_one_direction_keeps_the_port_groups_rate_in_the_other(bench, xml, inbound):
    bench.write(STORED, network(GROUPS))
    rendered = bench.render(xml, EGRESS)
    assert at(rendered, "//inbound") == inbound
    assert at(rendered, "//outbound") == [{"average": "12500"}]
    assert bench.render(rendered, EGRESS) == rendered
    assert at(bench.render(rendered, None), "//bandwidth/*") == at(xml, "//bandwidth/*")
