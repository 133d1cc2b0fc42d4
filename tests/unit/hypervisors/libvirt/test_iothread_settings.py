from types import SimpleNamespace

import pytest

from tests.unit.hypervisors.libvirt.xml_bench import Bench, at, disk, domain, edited
from tests.unit.hypervisors.libvirt.xml_oracle import through_libvirt
from vm_iopolicy.engine.findings import UNENFORCEABLE
from vm_iopolicy.host.block import disks
from vm_iopolicy.hypervisors.libvirt.settings import render
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.util.errors import Refused

SCSI = "<controller type='scsi' index='0' model='virtio-scsi'/>"
NATIVE = "cache='none' io='native'"


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


def threads(xml):
    return at(xml, "//driver/@iothread")


def test_virtio_devices_are_spread_around_the_administrators_choice(bench):
    devices = (
        disk() + disk("vdb", "iothread='1'") + disk("sda", bus="scsi") + disk("sdb", bus="sata")
    )
    xml = domain(devices + SCSI, "<iothreads>1</iothreads>")
    rendered = bench.render(xml, "iothreads: {count: 3}")
    assert at(rendered, "/*/iothreads/text()") == ["3"]
    assert threads(rendered) == ["2", "1", "3"]
    assert "not sdb" in bench.state_of(xml, "iothreads: {count: 3}", "iothreads.count")[1]


def test_a_new_disk_moves_no_other(bench):
    xml = bench.render(domain(disk("vdb") + disk("vdc") + disk("vdd")), "iothreads: {count: 2}")
    grown = edited(xml, "<devices>", "<devices>" + disk())
    assert threads(bench.render(grown, "iothreads: {count: 2}")) == ["2", "1", "2", "1"]


def test_a_controller_without_an_index_gets_the_first_free_one(bench):
    xml = domain("<controller type='scsi' model='virtio-scsi'/>" + SCSI)
    assert threads(bench.render(xml, "iothreads: {count: 2}")) == ["1", "2"]


@pytest.mark.parametrize(
    "device",
    [
        disk(inside="<address type='virtio-mmio'/>"),
        disk(kind="vhostuser"),
        disk().replace("/>", "><iothreads><iothread id='1'/></iothreads></driver>", 1),
        "<controller type='scsi' index='0' model='lsilogic'/>",
    ],
)
def test_a_device_that_cannot_take_a_thread_gets_none(bench, device):
    xml = domain(device, "<iothreads>1</iothreads>")
    assert threads(bench.render(xml, "iothreads: {count: 2}")) == []


PINNED = "<iothreads>2</iothreads><cputune><iothreadpin iothread='2' cpuset='5'/></cputune>"


def test_a_dropped_thread_hands_over_its_disk_and_loses_its_pin(bench):
    rendered = bench.render(domain(disk(driver="iothread='2'"), PINNED), "iothreads: {count: 1}")
    assert (threads(rendered), at(rendered, "//cputune")) == (["1"], [])


def test_a_running_thread_keeps_its_pin_until_it_goes(bench):
    assert bench.revise(domain(head=PINNED), "iothreads: {count: 1}", render.RUNNING).targets == {}


def test_a_running_guest_has_all_its_present_threads_pinned(bench):
    revision = bench.revise(domain(head=PINNED), "iothreads: {count: 3, cpus: 1}", render.RUNNING)
    assert revision.targets == {"iothread/1/pin": "1", "iothread/2/pin": "1"}


def test_a_thread_with_a_scheduler_of_its_own_is_not_dropped(bench):
    head = "<iothreads>2</iothreads><cputune><iothreadsched iothreads='2'/></cputune>"
    state, why = bench.state_of(domain(head=head), "iothreads: {count: 1}", "iothreads.count")
    assert (state, why) == (UNENFORCEABLE, "the definition has settings of its own for iothread 2")


def test_a_weighted_disk_left_without_a_thread_is_a_warning(bench):
    head = "<iothreads>2</iothreads><cputune><iothreadsched iothreads='2'/></cputune>"
    policy = "{io: {weight: 50}, iothreads: {count: 1}}"
    (warning,) = bench.revise(domain(disk(driver=NATIVE), head), policy).required.warnings
    assert warning.startswith("no disk is given an iothread")


def test_threads_added_beside_declared_ones_go_again(bench):
    xml = domain(head="<iothreadids><iothread id='5'/></iothreadids>")
    grown = through_libvirt(bench.render(xml, "iothreads: {count: 3}"))
    assert sorted(Definition(grown).iothread_ids()) == [1, 2, 5]
    assert Definition(through_libvirt(bench.render(grown, None))).iothread_ids() == [5]


def test_removal_reads_back_after_the_administrator_has_raised_the_count(bench):
    xml = domain(head="<iothreadids><iothread id='5'/></iothreadids>")
    grown = bench.render(xml, "iothreads: {count: 2}")
    raised = through_libvirt(edited(grown, "<iothreads>2", "<iothreads>3"))
    dumped = Definition(through_libvirt(bench.render(raised, None)))
    assert bench.revise(raised, None).changes(dumped) == {}


def test_a_weight_gives_a_thread_to_disks_that_would_stall_the_monitor(bench):
    xml = domain(disk(driver=NATIVE) + disk("vdb") + disk("sda", NATIVE, bus="sata"))
    rendered = bench.render(xml, "io: {weight: 50}")
    assert at(rendered, "//disk[driver/@iothread='1']/target/@dev") == ["vda"]
    (warning,) = bench.revise(xml, "io: {weight: 50}").required.warnings
    assert warning.startswith("sda cannot have an iothread")
    assert bench.revise(xml, "io: {class: idle}").targets == {}


def test_cpus_alone_bring_one_thread(bench):
    rendered = bench.render(domain(disk()), "iothreads: {cpus: '3,2'}")
    assert at(rendered, "//iothreadpin") == [{"iothread": "1", "cpuset": "2-3"}]
    assert threads(rendered) == ["1"]


def test_an_offline_cpu_is_refused(bench):
    with pytest.raises(Refused, match="names CPU 8-9, and this host has only 0-7 online"):
        bench.revise(domain(), "iothreads: {cpus: 7-9}").check()


@pytest.mark.parametrize(
    ("node", "vcpus", "allowed", "chosen"),
    [
        (1, "0", None, "4-7"),
        (1, "4-5", None, "6-7"),
        (1, "4-7", None, "0-3"),
        (None, "0-1", None, "2-7"),
        (1, "0-7", None, "4-7"),
        (1, "0", "3-4,9", "4"),
        (1, "0-1", "0-1", "0-1"),
    ],
)
def test_auto_is_near_the_disk_and_away_from_vcpus(
    bench, monkeypatch, node, vcpus, allowed, chosen
):
    storage = SimpleNamespace(disks=[SimpleNamespace(numa_node=node)])
    monkeypatch.setattr(disks, "locate", {"/image": storage}.get)
    if allowed:
        bench.write("etc/host.yaml", f"io_cpus: '{allowed}'")
    head = f"<cputune><vcpupin vcpu='0' cpuset='{vcpus}'/></cputune>"
    xml = domain(disk(inside="<source file='/image'/>"), head)
    assert at(bench.render(xml, "iothreads: {cpus: auto}"), "//iothreadpin/@cpuset") == [chosen]
