"""calibrate on real disks. Its models go to a folder that the service does not watch."""

import json
from contextlib import contextmanager

import pytest

from vm_iopolicy.host.block.disk_knobs import CostControl

STATE = "/tmp/calibration"
CALIBRATE = f"vm-iopolicy --state-dir {STATE} calibrate --seconds 4 --size 64M"
GROUP = "/sys/fs/cgroup/load"
REQUEST_SIZE = "/sys/block/vdb/queue/max_sectors_kb"
WORKLOADS = {"randread": "4k", "randwrite": "4k", "read": "1m", "write": "1m"}


@pytest.fixture(scope="module")
def host(module_lab):
    host = module_lab.host()
    host.install()
    host.run(f"echo +io >/sys/fs/cgroup/cgroup.subtree_control; mkdir {GROUP}")
    return host


@pytest.fixture(scope="module")
def volume(host):
    """A guest's disk, full of data."""
    path = host.disk(size=64).source
    with host.unthrottled():
        host.run(f"fio --name=fill --filename={path} --rw=write --bs=1m --direct=1")
    return path


@pytest.fixture
def folder(host):
    """A filesystem on the disk, which other tests must not find to fall back on."""
    path = host.disk(backing="file", size=1).source.rpartition("/")[0]
    yield path
    host.run(["umount", path])


@pytest.fixture(autouse=True)
def stock_disk(host):
    request_size = host.read(REQUEST_SIZE)
    yield
    host.write(REQUEST_SIZE, request_size)
    host.run(
        f'echo "$(cat /sys/block/vdb/dev) enable=0" >/sys/fs/cgroup/io.cost.qos; rm -rf {STATE}'
    )


def calibrate(host, name):
    report = json.loads(host.run(f"{CALIBRATE} --json {name}").stdout)
    return {disk["name"]: disk["model"] for disk in report["disks"]}


def enable_iocost(host, model):
    number = host.read("/sys/block/vdb/dev").strip()
    rates = " ".join(f"{key}={rate}" for key, rate in model.items())
    host.write("/sys/fs/cgroup/io.cost.model", f"{number} {rates}")
    host.write("/sys/fs/cgroup/io.cost.qos", f"{number} {CostControl.line(model, adaptive=False)}")


def requests(host):
    fields = host.read("/sys/block/vdb/stat").split()
    return int(fields[0]) + int(fields[4])


@contextmanager
def load(host, volume, mode):
    before = requests(host)
    host.run(f"""
        echo $$ >{GROUP}/cgroup.procs
        setsid --fork fio --name=load --thread --filename={volume} --rw={mode} \
            --bs={WORKLOADS[mode]} --direct=1 --ioengine=libaio --iodepth=4 \
            --time_based --runtime=600 >/dev/null 2>&1
    """)
    try:
        host.wait_until(lambda: requests(host) > before + 20, "fio to reach the disk")
        yield
    finally:
        host.write(f"{GROUP}/cgroup.kill", "1")
        host.wait_until(f"grep 'populated 0' {GROUP}/cgroup.events")


def throughput(host, volume, mode):
    """Sectors a second. fio's own figure is a few percent off in so short a run."""
    sample = "cat /proc/uptime /sys/block/vdb/stat"
    with load(host, volume, mode):
        lines = host.run(f"sleep 1; {sample}; sleep 4; {sample}").stdout.splitlines()
    start, before, end, after = ([float(word) for word in line.split()] for line in lines)
    return (after[2] + after[6] - before[2] - before[6]) / (end[0] - start[0])


def scratch_volumes(host):
    return host.run("lvs --noheadings -o lv_name @vm-iopolicy-scratch").stdout.split()


def request_rates(model):
    return [rate for key, rate in model.items() if key.endswith("iops")]


def start_calibration(host):
    """Its process id, once fio is at work."""
    host.run(f"setsid --fork {CALIBRATE} lab >/tmp/calibrate.log 2>&1")
    host.wait_until("pgrep --exact fio")
    return host.run("pgrep --full '^/usr/bin/python3 .* calibrate'").stdout.strip()


@pytest.mark.parametrize(
    ("kibibytes", "modes"), [(1024, WORKLOADS), (256, ["read", "write"])], ids=["whole", "split"]
)
def test_the_model_keeps_the_throughput_and_the_data(host, volume, figures, kibibytes, modes):
    host.write(REQUEST_SIZE, str(kibibytes))
    checksum = f"dd if={volume} bs=1M iflag=direct | cksum"
    before = host.run(checksum).stdout
    model = calibrate(host, "vdb")["vdb"]
    figures("model", model)
    assert host.run(checksum).stdout == before
    assert not scratch_volumes(host)
    assert request_rates(model) == pytest.approx([96] * 4, abs=2)

    unmanaged = {mode: throughput(host, volume, mode) for mode in modes}
    enable_iocost(host, model)
    kept = {
        mode: round(100 * throughput(host, volume, mode) / unmanaged[mode], 1) for mode in modes
    }
    figures("throughput kept, %", kept)
    assert min(kept.values()) >= 93


def test_a_filesystem_is_measured_past_an_earlier_model(host, folder, figures):
    listing = host.run(["ls", "-A", folder]).stdout
    slow = {"bps": 10_000_000, "seqiops": 30, "randiops": 30}
    enable_iocost(host, {way + key: rate for way in "rw" for key, rate in slow.items()})
    model = calibrate(host, folder)["vdb"]
    figures("model", model)
    assert request_rates(model) == pytest.approx([96] * 4, abs=2)
    assert host.run(["ls", "-A", folder]).stdout == listing


def test_a_busy_disk_is_refused(host, volume):
    with load(host, volume, "randread"):
        result = host.run(f"{CALIBRATE} vdb", check=False)
    assert result.returncode == 1
    assert "vdb is busy with other I/O" in result.stderr


def test_a_disk_that_a_process_writes_directly_is_refused(host):
    result = host.run(f"exec 3<>/dev/vdb; {CALIBRATE} /dev/lab 3<&-", check=False)
    assert result.returncode == 1
    assert "may be a guest's own" in result.stderr


def test_nothing_is_left_by_a_kill_or_an_interruption(host):
    host.run(["kill", "-KILL", start_calibration(host)])
    host.wait_until("! pgrep --exact fio", timeout=20)
    [leftover] = scratch_volumes(host)

    pid = start_calibration(host)
    host.run(["kill", "-TERM", pid])
    host.wait_until(f"test ! -e /proc/{pid}")
    log = host.read("/tmp/calibrate.log")
    assert f"removed lab/{leftover}" in log
    assert "interrupted by SIGTERM" in log
    assert not scratch_volumes(host)
    assert not host.run(f"find {STATE} -type f", check=False).stdout


def test_both_members_of_a_mirror_get_a_model(host, figures):
    # Each disk takes one request at a time, for 20 ms.
    options = "add_host=2 per_host_store=1 dev_size_mb=160 max_queue=1 ndelay=20000000"
    host.run(f"modprobe scsi_debug {options}")
    # The kernel probes SCSI disks in the background, where `udevadm settle` does not see it.
    host.wait_until("grep -q '^[1-9]' /sys/block/sda/size && grep -q '^[1-9]' /sys/block/sdb/size")
    host.run("""
        udevadm settle
        mdadm --create /dev/md0 --run --level=1 --raid-devices=2 --assume-clean --bitmap=none \
            /dev/sda /dev/sdb
        vgcreate mirror /dev/md0
    """)
    models = calibrate(host, "mirror")
    figures("models", models)
    assert models.keys() == {"sda", "sdb"}
    for model in models.values():
        assert all(35 <= rate <= 50 for rate in request_rates(model))
