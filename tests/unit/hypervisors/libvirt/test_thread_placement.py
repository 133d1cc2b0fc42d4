"""The iothreads that we add: which devices can have one, and on which CPUs they run."""

import pytest

from tests.unit.hypervisors.libvirt.xml_bench import Bench, at, disk, domain
from vm_iopolicy.engine.findings import UNENFORCEABLE
from vm_iopolicy.hypervisors.libvirt.settings import render

NATIVE = "cache='none' io='native'"
REAL_TIME = """<vcpu>2</vcpu><cputune><vcpupin vcpu='0' cpuset='2'/><vcpupin vcpu='1' cpuset='3'/>
<emulatorpin cpuset='0-1'/>{}</cputune>"""
AUTO = "iothreads: {cpus: auto}"
SLICE_CPUS = "sys/fs/cgroup/machine.slice/cpuset.cpus.effective"
QEMU = "xmlns:q='http://libvirt.org/schemas/domain/qemu/1.0'"
OVERRIDE = f"""<q:override {QEMU}><q:device alias='ua-a'><q:frontend>
<q:property name='ioeventfd' type='bool' value='false'/></q:frontend></q:device></q:override>"""
ARGUMENTS = f"""<q:commandline {QEMU}><q:arg value='-global'/>
<q:arg value='virtio-blk-pci.ioeventfd=off'/></q:commandline>"""


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


def pins(xml):
    return {each["iothread"]: each["cpuset"] for each in at(xml, "//iothreadpin")}


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("io: {weight: 300}", {"1": "0-1"}),
        ("iothreads: {count: 2}", {"1": "0-1", "2": "0-1"}),
        ("iothreads: {count: 1, cpus: 5}", {"1": "5"}),
    ],
)
def test_an_added_thread_runs_with_the_emulator_unless_the_policy_pins_it(bench, policy, expected):
    rendered = bench.render(domain(disk(driver=NATIVE), REAL_TIME.format("")), policy)
    assert pins(rendered) == expected
    assert bench.render(rendered, policy) == rendered
    assert at(bench.render(rendered, None), "//iothreadpin | //iothreads") == []


def test_the_owners_threads_keep_their_place(bench):
    head = "<iothreads>2</iothreads>" + REAL_TIME.format("<iothreadpin iothread='1' cpuset='6'/>")
    assert pins(bench.render(domain(disk(), head), "iothreads: {count: 3}")) == {
        "1": "6",
        "3": "0-1",
    }


def test_a_running_guests_unpinned_thread_of_ours_is_moved_to_the_emulator(bench):
    started = bench.render(domain(disk(), "<cputune><!-- --></cputune>"), "iothreads: {count: 1}")
    pinned = started.replace("<!-- -->", "<emulatorpin cpuset='1'/>")
    revision = bench.revise(pinned, "iothreads: {count: 1}", render.RUNNING)
    assert revision.targets == {"iothread/1/pin": "1"}


def test_only_the_emulators_usable_cpus_are_taken_on_this_host(bench):
    xml = domain(disk(), "<cputune><emulatorpin cpuset='7-9'/></cputune>")
    assert pins(bench.render(xml, "iothreads: {count: 1}")) == {"1": "7"}
    assert pins(bench.render(xml, "iothreads: {count: 1}", render.ANYWHERE)) == {"1": "7-9"}


@pytest.mark.parametrize(
    ("head", "named"),
    [
        ("<cputune><emulatorsched scheduler='fifo' priority='1'/></cputune>", "<emulatorsched>"),
        ("<cputune><emulator_quota>5000</emulator_quota></cputune>", "<emulator_quota>"),
        ("<defaultiothread thread_pool_max='4'/>", "<defaultiothread>"),
    ],
)
def test_tuning_that_an_added_thread_escapes_is_named(bench, head, named):
    (warning,) = bench.revise(domain(disk(), head), "iothreads: {count: 1}").required.warnings
    assert warning.startswith(f"{named} does not reach the added iothread 1")
    own_thread = domain(disk(), head + "<iothreads>1</iothreads>")
    assert bench.revise(own_thread, "iothreads: {count: 1}").required.warnings == []


@pytest.mark.parametrize(
    ("vcpus", "tuning", "expected"),
    [
        ("<vcpu cpuset='1'>1</vcpu>", "", "0,2-7"),
        ("<vcpu cpuset='0-3,^2'>2</vcpu>", "<vcpupin vcpu='0' cpuset='7'/>", "2,4-6"),
        ("<vcpu cpuset='0-3'>1</vcpu>", "<vcpupin vcpu='0' cpuset='7'/>", "0-6"),
        ("<vcpu placement='auto' cpuset='1'>1</vcpu>", "", "0-7"),
    ],
)
def test_auto_keeps_away_from_every_cpu_that_a_vcpu_is_held_to(bench, vcpus, tuning, expected):
    xml = domain(disk(), f"{vcpus}<cputune>{tuning}</cputune>")
    assert pins(bench.render(xml, AUTO)) == {"1": expected}


def test_auto_keeps_off_isolated_cpus_and_within_machine_slice(bench):
    bench.write("sys/devices/system/cpu/isolated", "6-7")
    bench.write(SLICE_CPUS, "2-7")
    assert pins(bench.render(domain(disk()), AUTO)) == {"1": "2-5"}


def test_cpus_outside_machine_slice_are_not_written(bench):
    bench.write(SLICE_CPUS, "2-7")
    policy = "iothreads: {count: 1, cpus: 0-1}"
    found = bench.state_of(domain(disk()), policy, "iothreads.cpus")
    assert found == (UNENFORCEABLE, "machine.slice allows guests only CPU 2-7")
    assert pins(bench.render(domain(disk()), policy)) == {}


@pytest.mark.parametrize(
    ("device", "head"),
    [
        (disk(driver="ioeventfd='off'"), ""),
        (
            disk("sda", bus="scsi") + "<controller type='scsi' index='0' model='virtio-scsi'>"
            "<driver ioeventfd='off'/></controller>",
            "",
        ),
        (disk(inside="<alias name='ua-a'/>"), OVERRIDE),
        (disk(), ARGUMENTS),
    ],
)
def test_a_device_without_ioeventfd_gets_no_thread(bench, device, head):
    assert at(bench.render(domain(device, head), "profile: general"), "//driver/@iothread") == []


def test_an_override_of_one_device_leaves_the_others_their_threads(bench):
    xml = domain(disk(inside="<alias name='ua-a'/>") + disk("vdb"), OVERRIDE)
    rendered = bench.render(xml, "profile: general")
    assert at(rendered, "//disk[driver/@iothread]/target/@dev") == ["vdb"]


@pytest.mark.parametrize(
    ("value", "threads"),
    [
        ("iothread,id=iothread1", []),
        ('{"qom-type":"iothread","id":"iothread1"}', []),
        ("iothread,id=iothread12,poll-max-ns=0", ["1"]),
    ],
)
def test_no_thread_is_added_whose_name_the_command_line_has_taken(bench, value, threads):
    own = f"<q:commandline {QEMU}><q:arg value='-object'/><q:arg value='{value}'/></q:commandline>"
    rendered = bench.render(domain(disk(), own), "profile: general")
    assert at(rendered, "//iothreads/text()") == at(rendered, "//driver/@iothread") == threads
