"""The lab does what the other tests rely on. None of this needs the package."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab.harness.errors import CommandError, EmulatorError, NoProgressError
from tests.lab.harness.host import Host
from tests.lab.harness.lab import Lab


@pytest.fixture(scope="module")
def module_host(module_lab):
    return module_lab.host()


@pytest.fixture
def bare_host(module_host):
    module_host.reset()
    return module_host


def test_commands_and_files(bare_host):
    bare_host.write("/tmp/a b/it's", "$HOME\n")
    assert bare_host.read("/tmp/a b/it's") == "$HOME\n"
    assert bare_host.run("false; true", check=False).returncode == 1
    with pytest.raises(CommandError, match="No such file"):
        bare_host.read("/absent")
    assert "libvirtd (enforce)" in bare_host.read("/sys/kernel/security/apparmor/profiles")
    assert bare_host.run(["systemctl", "--failed", "--no-legend"]).stdout == ""


def test_weights_set_by_hand_divide_the_disk(bare_host, figures):
    guests = [bare_host.guest(f"guest{n}", "randread") for n in range(3)]
    bare_host.start_guests(guests)
    disk = bare_host.read("/sys/block/vdb/dev").strip()
    model = " ".join(f"{d}bps=1000000000 {d}seqiops=96 {d}randiops=96" for d in "rw")
    qos = "enable=1 ctrl=user rpct=0 rlat=25000 wpct=0 wlat=25000 min=100 max=100"
    bare_host.write("/sys/fs/cgroup/io.cost.model", f"{disk} ctrl=user model=linear {model}")
    bare_host.write("/sys/fs/cgroup/io.cost.qos", f"{disk} {qos}")
    for guest, weight in zip(guests, (400, 200, 100), strict=True):
        scope = Path(guest.cgroup()).name
        bare_host.run(["systemctl", "set-property", "--runtime", scope, f"IOWeight={weight}"])
    found = bare_host.measure(guests, 15, settle=8)
    bare_host.write("/sys/fs/cgroup/io.cost.qos", f"{disk} enable=0")
    figures("400:200:100", found)
    assert found.shares == pytest.approx([57.1, 28.6, 14.3], abs=1)
    assert found.iops == pytest.approx(96, abs=3)
    assert found.idle > 5


def test_each_workload_on_plugged_devices_and_after_a_save(bare_host, figures):
    guest = bare_host.guest("busy guest", disks=[bare_host.disk("sda", "file")]).start()
    bare_host.throttle(iops=100, bps=20 << 20)
    for workload, rate, wanted in [
        ("randread", "read_iops", 100),
        ("randwrite", "write_iops", 100),
        ("read", "read_bps", 20 << 20),
        ("write", "write_bps", 20 << 20),
    ]:
        guest.work(workload)
        guest.wait_for_progress()
        found = bare_host.measure([guest], 3, settle=1)
        figures(workload, found)
        assert getattr(found[guest.name], rate) == pytest.approx(wanted, rel=0.15)
    guest.work("idle")

    guest.attach_nic()
    for workload, rate in [("send", "sent_bps"), ("receive", "received_bps")]:
        guest.work(workload)
        guest.wait_for_progress()
        speed = getattr(bare_host.measure([guest], 3)[guest.name], rate)
        figures(f"{workload}, MB/s", speed / 1e6)
        assert speed > 100_000
    guest.work("idle", "eth0")

    guest.attach_disk(bare_host.disk("vdc"))
    guest.work("randread", "vdc")
    before = guest.wait_for_progress()
    guest.virsh("managedsave")
    with pytest.raises(NoProgressError):
        guest.progress(timeout=2)
    after = guest.start().progress()
    assert (after.boot, after.errors) == (before.boot, 0)
    assert after.requests > before.requests


def test_a_guest_works_on_after_migration(lab):
    source, destination = lab.pair()
    guest = source.guest("mover", "randwrite").start()
    before = guest.progress()
    guest.migrate(destination)
    after = guest.wait_for_progress()
    assert (after.boot, after.errors) == (before.boot, 0)
    assert destination.measure([guest], 3).iops > 50


def test_two_cpus_a_reboot_and_a_panic(lab):
    host = lab.host(cpus=2, numa_nodes=2)
    assert host.read("/sys/devices/system/node/node1/cpulist") == "1\n"
    guest = host.guest("early", "randread")
    guest.virsh("autostart")
    host.reboot()
    assert guest.wait_for_progress().errors == 0
    with pytest.raises(EmulatorError, match="Kernel panic"):
        host.run("echo c >/proc/sysrq-trigger")


def test_hosts_end_with_a_killed_process(release, bare_host):
    script = f"from {Lab.__module__} import Lab; lab = Lab({release}); print(lab.host().directory)"
    command = [sys.executable, "-uc", f"{script}; input()"]
    root = Path(__file__).parents[3]
    with subprocess.Popen(
        command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        orphan = Host(Path(owner.stdout.readline().decode().strip()))
        assert orphan.alive()
        owner.send_signal(signal.SIGKILL)
    assert bare_host.wait_until(lambda: not orphan.alive(), "the emulator to end", timeout=10)
