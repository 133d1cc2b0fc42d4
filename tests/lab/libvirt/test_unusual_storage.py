"""Storage and hand tuning that real hosts have, and that the other tests' guests lack."""

import re
import time
from dataclasses import dataclass

import pytest

from tests.lab.harness import observe
from tests.lab.harness.domain import Disk
from tests.lab.harness.observe import HOST_WITH_MODEL, cli, configure, states

# With `random`, a request takes anything up to the disk's delay.
ADD_SCSI_DISK = """
[ -d /sys/module/scsi_debug ] || modprobe scsi_debug dev_size_mb=64 delay=0 random=1
modprobe sd_mod; sleep 1; udevadm settle
ls /sys/bus/pseudo/drivers/scsi_debug/adapter0/host*/target*/*/block
"""
SCSI_DELAY = "/sys/bus/pseudo/drivers/scsi_debug/delay"


@dataclass(frozen=True)
class OtherDisk(Disk):
    """`source` is the whole <source> element."""

    kind: str = "file"

    @property
    def xml(self):
        return f"""<disk type='{self.kind}' device='disk'>
            <driver name='qemu' type='{self.format}' {self.driver}/>{self.source}
            <target dev='{self.target}' bus='virtio'/><serial>{self.target}</serial>{self.extra}
            </disk>"""


@pytest.fixture
def scsi(host):
    """A second physical disk: an SSD that serves many requests at once."""
    return host.run(ADD_SCSI_DISK).stdout.strip()


def with_models(*names):
    entry = HOST_WITH_MODEL.partition("disks:\n")[2]
    return "disks:\n" + "".join(entry.replace("vdb", name) for name in names)


def device_number(host, path):
    return host.run(["lsblk", "--nodeps", "--noheadings", "--output=MAJ:MIN", path]).stdout.strip()


def controlled(host):
    lines = host.read("/sys/fs/cgroup/io.cost.qos").splitlines()
    return {line.split()[0] for line in lines if "enable=1" in line}


def throttle(guest):
    return observe.monitor(guest, "query-block")[0]["inserted"]


def reads_in(host, path, seconds):
    look = f"cat /proc/uptime /sys/dev/block/{device_number(host, path)}/stat"
    first, last = host.run(f"{look}; sleep {seconds}; echo =; {look}").stdout.split("=")
    (began, _, before, *_), (ended, _, after, *_) = first.split(), last.split()
    return int(after) - int(before), float(ended) - float(began)


def test_a_network_disk_with_its_owners_limit_gets_a_total_and_a_burst(host, figures):
    volume = host.disk().source
    server = ["qemu-nbd", "--bind=127.0.0.1", "--format=raw", "--cache=none", volume]
    host.run(["systemd-run", "--collect", *server])
    host.wait_until("ss -ltn | grep :10809")
    source = "<source protocol='nbd'><host name='127.0.0.1' port='10809'/></source>"
    own = "<iotune><total_iops_sec>5000</total_iops_sec></iotune>"
    disk = OtherDisk("vda", source, extra=own, kind="network")
    guest = host.guest("cloud", "randread", disks=[disk]).start()
    definition = guest.dumpxml(inactive=True)

    cli(host, "override", "cloud", "io.limit.iops=20", "--for", "2h")
    count, seconds = reads_in(host, volume, 6)
    figures("IOPS under an override of 20", count / seconds)
    assert count / seconds == pytest.approx(20, abs=3)
    cli(host, "override", "--end", "cloud")
    assert throttle(guest)["iops"] == 5000

    guest.work("idle")
    host.drop_policy("cloud", "io: {limit: {iops: 20}, burst: {iops: 40, for: 10s}}")
    assert states(guest) == {"io.limit": "enforced", "io.burst": "enforced"}
    guest.work("randread")
    count, seconds = reads_in(host, volume, 22)
    burst_seconds = (count - 20 * seconds) / (40 - 20)
    figures("seconds of a 10 s burst", burst_seconds)
    assert burst_seconds == pytest.approx(10, abs=2)
    host.remove_policy("cloud")
    assert (throttle(guest)["iops"], guest.dumpxml(inactive=True)) == (5000, definition)
    guest.destroy()


def test_a_realtime_guest_keeps_the_host_waiting_only_briefly(host, scsi, figures):
    def slowest_read(count):
        read = f"dd if=/dev/{scsi} of=/dev/null bs=4k count=1 iflag=direct 2>&1"
        output = host.run("; ".join([read] * count)).stdout
        return max(map(float, re.findall(r"copied, (\S+) s", output)))

    wait_file = f"/sys/block/{scsi}/queue/iosched/prio_aging_expire"
    guest = host.guest("urgent", disks=[Disk("vda", f"/dev/{scsi}")])
    host.drop_policy("urgent", "io: {class: realtime}")
    guest.start()
    assert states(guest) == {"io.class": "enforced"}
    host.write(SCSI_DELAY, "200")
    try:
        guest.work("randread", depth=32)
        guest.wait_for_progress()
        ours, short_wait = slowest_read(5), host.read(wait_file)
        host.write(wait_file, "10000")
        figures("the host's slowest read in s, and with the kernel's wait", (ours, slowest_read(1)))
        host.write(wait_file, short_wait)
    finally:
        guest.work("idle")
        host.wait_until(f"echo 0 >{SCSI_DELAY}")
    assert ours < 2

    configure(host, settings=with_models(scsi), urgent="io: {weight: 25, class: idle}")
    assert observe.io_classes(guest) == {"none: prio 0"}


def test_the_controller_follows_a_snapshot_and_a_pivot(host, scsi, figures):
    base = f"/dev/{scsi}"
    overlay = host.disk(backing="file", size=1).source + "-overlay"
    guest = host.guest("moving", disks=[Disk("vda", base)])
    configure(host, settings=with_models("vdb", scsi), moving="io: {weight: 300}")
    guest.virsh("start", "--paused")
    assert controlled(host) == {device_number(host, base)}
    snapshot = ["--disk-only", "--no-metadata", "--diskspec", f"vda,file={overlay}"]
    for command, disk in (
        (["snapshot-create-as", *snapshot], "/dev/vdb"),
        (["blockcommit", "vda", "--active", "--pivot"], base),
    ):
        wanted = {device_number(host, disk)}
        with host.unthrottled():
            guest.virsh(*command)
        began = time.monotonic()
        host.wait_until(lambda wanted=wanted: controlled(host) == wanted, f"iocost on {disk}", 15)
        figures(f"seconds after {command[0]}", time.monotonic() - began)


def test_a_data_stores_disk_gets_the_controller(host, release):
    if release == 12:
        pytest.skip("libvirt has <dataStore> since 10.10")
    data, image = host.disk().source, "/var/tmp/metadata.qcow2"
    host.run(["qemu-img", "create", "-f", "qcow2", "-o", f"data_file={data}", image, "32M"])
    disk = OtherDisk("vda", f"<source file='{image}'/>", format="qcow2")
    guest = host.guest("split", disks=[disk])
    configure(host, settings=HOST_WITH_MODEL, split="io: {weight: 300}")
    guest.virsh("start", "--paused")
    assert states(guest) == {"io.weight": "enforced"}
    assert controlled(host) == {device_number(host, "/dev/vdb")}


def test_a_scsi_pools_volume_gets_its_weight(host, scsi, release):
    if release != 12:
        pytest.skip("only the lab's Debian 12 has libvirt's driver for SCSI pools")
    adapter = re.search(r"host\d+", host.run(["realpath", f"/sys/block/{scsi}"]).stdout)[0]
    host.run(f"virsh pool-create-as luns scsi --adapter-name scsi_{adapter} --target /dev")
    try:
        disk = OtherDisk("vda", "<source pool='luns' volume='unit:0:0:0'/>", kind="volume")
        guest = host.guest("pooled", disks=[disk])
        configure(host, settings=with_models(scsi), pooled="io: {weight: 300}")
        guest.virsh("start", "--paused")
        assert states(guest) == {"io.weight": "enforced"}
        assert controlled(host) == {device_number(host, f"/dev/{scsi}")}
    finally:
        host.run("virsh pool-destroy luns")


def test_a_disks_weight_lands_on_a_multipath_device_with_one_path(host, scsi, figures):
    table = f"0 131072 multipath 2 queue_mode mq 0 1 1 round-robin 0 1 1 /dev/{scsi} 1"
    host.run("modprobe --all dm-multipath dm-round-robin")
    host.run(["dmsetup", "create", "paths", "--uuid", "mpath-lab", "--table", table])
    guest = host.guest("lone", disks=[Disk("vda", "/dev/mapper/paths")])
    try:
        configure(host, settings=with_models("mapper/paths"), lone="disks: {vda: {weight: 300}}")
        guest.virsh("start", "--paused")
        host.run("systemctl daemon-reload")
        number = device_number(host, "/dev/mapper/paths")
        assert observe.weight(host, guest.cgroup()) == {"default": 100, number: 300}
        assert states(guest) == {"disks.vda.weight": "enforced"}
        show = "cat /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/io.weight"
        scope = ["systemd-run", "--scope", f"--property=IODeviceWeight=/dev/block/{number} 300"]
        by_systemd = host.run([*scope, "sh"], stdin=show).stdout.splitlines()
        figures(f"what systemd makes of a weight on {number}", by_systemd)
        host.remove_policy("lone")
        assert observe.weight(host, guest.cgroup()) == {"default": 100}
    finally:
        guest.virsh("destroy", check=False)
        host.run("dmsetup remove --retry paths")


def test_status_is_true_of_a_transient_guest_that_fell_back_to_threads(host, release):
    if release == 12:
        pytest.skip("QEMU 7.2 refuses to start without room for native AIO")
    disk = host.disk(driver="cache='none' io='native'")
    guest = host.guest("one-7", "randread", disks=[disk], define=False)
    limit = host.read("/proc/sys/fs/aio-max-nr")
    host.write("/proc/sys/fs/aio-max-nr", "1")
    try:
        host.run(["virsh", "create", "/dev/stdin"], stdin=guest.xml)
        # QEMU sets up native AIO at the guest's first request.
        guest.wait_for_progress()
    finally:
        host.write("/proc/sys/fs/aio-max-nr", limit)
    host.drop_policy("one-7", "disks: {vda: {aio: native, discard: unmap}, sda: {cache: none}}")
    report = cli(host, "status", expect=3).stdout
    assert re.search(r"aio .* unenforceable .*fell back to threads", report), report
    assert re.search(r"discard .* unenforceable .*the domain is transient", report), report
    assert "disks.sda matches nothing" in report
