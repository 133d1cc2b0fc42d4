"""queues, on_error, iothreads on the emulator's CPUs, network bursts, and limits during a job."""

import pytest

from tests.unit.hypervisors.libvirt.xml_bench import Bench, at, disk, domain, edited, limits, nic
from vm_iopolicy.hypervisors.libvirt.settings import queues, render
from vm_iopolicy.hypervisors.libvirt.settings.limits import qemu_enforces_io_limit
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition

SPREAD = "{profile: database, disks: {'*': {queues: auto}}}"
SCSI = (
    disk("sda", bus="scsi")
    + disk("sdb", bus="scsi")
    + "<controller type='scsi' index='0' model='virtio-scsi'/>"
)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


@pytest.fixture
def modern(bench):
    flags = "".join(f"<flag name='{flag}'/>" for flag in queues.FLAGS.values())
    bench.write(f"{queues.CAPABILITIES[1:]}/qemu.xml", flags)
    return bench


def test_queues_use_both_iothreads_for_one_disk_and_can_be_undone(modern):
    xml = domain(disk(), "<vcpu>4</vcpu>")
    rendered = modern.render(xml, SPREAD)
    assert at(rendered, "//disk/driver/iothreads/iothread/@id") == ["1", "2"]
    assert at(rendered, "//disk/driver/@iothread | //disk/driver/@queues") == []
    assert modern.render(rendered, SPREAD) == rendered
    assert modern.render(rendered, None) == Definition(xml).xml()


def test_queues_stay_on_one_iothread_with_one_vcpu_or_an_older_qemu(bench, request):
    xml = domain(disk(), "<vcpu>4</vcpu>")
    assert at(bench.render(xml, SPREAD), "//disk/driver/@iothread") == ["1"]
    assert "on one iothread" in bench.state_of(xml, SPREAD, "disks.vda.queues")[1]
    rendered = request.getfixturevalue("modern").render(domain(disk()), SPREAD)
    assert at(rendered, "//disk/driver/@iothread") == ["1"]


def test_a_controller_gets_the_most_queues_that_its_disks_ask_for(modern):
    policy = (
        "{iothreads: {count: 4}, disks: {sda: {queues: 2}, sdb: {queues: 3}, hda: {queues: 2}}}"
    )
    xml = domain(SCSI + disk("hda", bus="ide"))
    rendered = modern.render(xml, policy)
    assert at(rendered, "//controller/driver") == [{"queues": "3"}]
    assert at(rendered, "//controller//iothread/@id") == ["1", "2", "3"]
    assert modern.state_of(xml, policy, "disks.hda.queues")[0] == "not-applicable"


def test_an_arriving_guest_keeps_its_number_of_queues(modern):
    policy = "disks: {vda: {queues: 2, on_error: stop}}"
    (driver,) = at(modern.render(domain(disk()), policy, render.ARRIVING), "//disk/driver")
    assert driver == {"name": "qemu", "error_policy": "stop"}


def test_iothreads_follow_the_emulators_pin_if_there_is_one(bench):
    policy, pin = "iothreads: {cpus: emulator}", "<cputune><emulatorpin cpuset='2-3'/></cputune>"
    assert at(bench.render(domain(disk(), pin), policy), "//iothreadpin/@cpuset") == ["2-3"]
    assert bench.state_of(domain(disk()), policy, "iothreads.cpus")[0] == "not-applicable"


def test_a_network_burst_is_in_both_directions_and_needs_a_rate(bench):
    xml = domain(nic("01"))
    rendered = bench.render(xml, "network: {'*': {egress: 8Mbit/s, ingress: 16Mbit/s, burst: 1M}}")
    assert at(rendered, "//outbound") == [{"average": "1000", "burst": "1024"}]
    assert at(rendered, "//inbound") == [{"average": "2000", "burst": "1024", "peak": "1250000"}]
    assert (
        bench.state_of(xml, "network: {'*': {burst: 1M}}", "network.net0.burst")[0]
        == "not-applicable"
    )


def test_our_limit_is_removed_from_a_disk_that_has_moved_to_another_bus(bench):
    rendered = bench.render(domain(disk("sda", bus="sata")), "disks: {'*': {limit: {iops: 5}}}")
    moved = edited(edited(rendered, "dev='sda'", "dev='vda'"), "'sata'", "'virtio'")
    assert (limits(moved), limits(bench.render(moved, None))) == ({"total_iops_sec": "5"}, {})


def test_during_a_job_qemu_takes_over_a_limit_that_the_kernel_holds(bench):
    policy = bench.policy("{io: {limit: {iops: 50}}, disks: {vdb: {limit: {iops: 20}}}}")
    live = Definition(domain(disk() + disk("vdb")))
    for has_jobs, first in ((True, {"total_iops_sec": "50"}), (False, {})):
        live.has_jobs = has_jobs
        render.revise(live, policy, {}, render.RUNNING).write_to(live)
        assert qemu_enforces_io_limit(live, policy) == has_jobs
        assert (limits(live.xml()), limits(live.xml(), "vdb")) == (first, {"total_iops_sec": "20"})


def test_on_open_vswitch_the_rate_is_also_the_peak(bench):
    port = nic("01").replace("</interface>", "<virtualport type='openvswitch'/></interface>")
    rendered = bench.render(domain(port), "network: {'*': {ingress: 8Mbit/s, burst: 1M}}")
    assert at(rendered, "//inbound/@*") == ["1000", "1000"]
