"""The whole command, on simulated disks."""

import json
import os

import pytest
import yaml

from tests.fakes.disks import FakeDisks
from tests.fakes.lvm import MIB, FakeLvm
from vm_iopolicy.calibration import counters, fio, idle_check, procedure, signals
from vm_iopolicy.calibration.counters import Counters
from vm_iopolicy.cli import app
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import cost_models, disks
from vm_iopolicy.util import files
from vm_iopolicy.util.paths import Paths

WHOLE_DISK = 1 << 40


class Simulation:
    """Stands in for fio and for the passing of time."""

    def __init__(self):
        self.runs = []
        self.background_depth = 0
        self.depth = 16
        self.clock = 0
        self.iops = lambda disk, options: 100
        self.others = lambda options: {}

    def read(self, disk):
        self.clock += 1
        return Counters(self.clock, 0, 0, 0, 0, self.clock * self.background_depth)

    def run(self, scratch, options, timeout):
        options = dict(option.removeprefix("--").partition("=")[::2] for option in options)
        self.runs.append(options | {"is_read_only": scratch.is_read_only})
        size = MIB if options["bs"] == "1m" else 4096
        seconds = int(options.get("runtime", "1000ms").removesuffix("ms")) / 1000
        samples = {
            disk: self._samples(self.iops(disk.name, options), size, seconds, options)
            for disk in scratch.disks
        }
        # fio's count includes the burst.
        requests = sum(self.iops(disk.name, options) for disk in scratch.disks) * (seconds + 1)
        return fio.Run(requests, requests * size, samples)

    def _samples(self, iops, size, seconds, options):
        """A second to start, then a burst, the run, and a second to finish."""
        rates = dict.fromkeys(Counters._fields[1:], 0) | {"queued_seconds": self.depth}
        count, volume = ("reads", "read_bytes")
        if "write" in options["rw"]:
            count, volume = ("writes", "written_bytes")
        rates |= {count: iops, volume: iops * size}
        for key, rate in self.others(options).items():
            rates[key] += rate
        times = [step / 10 for step in range(int(seconds * 10) + 20)]
        busy = [min(time, seconds + 1) if time > 1 else 0 for time in times]
        return [
            Counters(time, *(rate * spent for rate in rates.values()))
            for time, spent in zip(times, busy, strict=True)
        ]


@pytest.fixture
def fake(tmp_path, monkeypatch):
    fake = FakeDisks(tmp_path, monkeypatch)
    fake.write("sys/fs/cgroup/cgroup.procs", "")
    for name in ("sda", "sdb", "sdc"):
        fake.disk(name, {"serial": name})
        os.truncate(fake.node(name), WHOLE_DISK)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    return fake


@pytest.fixture(autouse=True)
def lvm(fake, monkeypatch):
    lvm = FakeLvm(fake, monkeypatch)
    lvm.physical("sda", "vg0")
    lvm.logical("vg0", "db1")
    return lvm


@pytest.fixture(autouse=True)
def simulation(monkeypatch):
    simulation = Simulation()
    monkeypatch.setattr(fio, "run", simulation.run)
    monkeypatch.setattr(counters, "read", simulation.read)
    monkeypatch.setattr(idle_check, "IDLE_SECONDS", 0)
    return simulation


def calibrate(*arguments):
    return app.main(["--state-dir", kernel_files.path("/state"), "calibrate", *arguments])


def saved(name="sda"):
    return cost_models.load(Paths(state=kernel_files.path("/state")), disks.describe(name))


def test_it_saves_a_model_and_prints_it_for_host_yaml(fake, lvm, capsys):
    fake.link("dev/disk/by-id/lvm-pv-uuid-1", "dev/sda")
    fake.link("dev/disk/by-id/wwn-0x5000", "dev/sda")
    assert calibrate("vg0", "--size", "1G") == 0
    printed = yaml.safe_load(capsys.readouterr().out)
    assert printed == {"disks": {"/dev/disk/by-id/wwn-0x5000": {"model": saved()}}}
    assert {rate for key, rate in saved().items() if key.endswith("iops")} == {96}
    assert (lvm.created, lvm.names()) == ([("sda", 1024)], ["db1"])


def test_json_has_the_measurements_too(capsys):
    assert calibrate("sda", "--json", "--seconds", "3") == 0
    [report] = json.loads(capsys.readouterr().out)["disks"]
    assert (report["name"], report["model"]) == ("sda", saved())
    assert report["measured"]["write"]["large"] == {"iops": 100, "bps": 100 * MIB}


def test_all_of_the_space_is_written_before_any_is_read(simulation):
    calibrate("sda")
    assert (simulation.runs[0]["rw"], simulation.runs[0]["size"]) == ("write", str(4096 * MIB))


@pytest.mark.parametrize(("whole_disk", "modelled"), [(150, 144), (9000, 528), (540, 528)])
def test_long_seeks_lower_the_random_rates_and_nothing_raises_them(
    simulation, whole_disk, modelled
):
    simulation.iops = lambda _, options: whole_disk if int(options["size"]) == WHOLE_DISK else 550
    calibrate("sda")
    assert [saved()[f"{way}randiops"] for way in "rw"] == [modelled, modelled]
    assert saved()["rseqiops"] == 528


def test_the_whole_disk_is_only_read(simulation):
    calibrate("sda")
    (run,) = (each for each in simulation.runs if int(each["size"]) == WHOLE_DISK)
    assert (run["rw"], run["is_read_only"]) == ("randread", True)


def test_a_model_that_cannot_be_tried_is_saved_and_the_cause_is_given(capsys):
    assert calibrate("sda", "--json") == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["disks"][0]["trial"] is None
    assert "the model was not tested: vm-iopolicy.service is not running" in printed.err
    assert saved()


def test_a_fast_disk_is_driven_from_every_cpu(simulation, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4))
    simulation.iops = lambda _, options: (
        500 if options["bs"] == "1m" else 100_000 * int(options["numjobs"])
    )
    calibrate("sda")
    assert saved()["rrandiops"] == 384_000


def test_each_member_of_a_mirror_is_measured(fake, lvm, simulation):
    fake.virtual("md0", ["sdb", "sdc"], {"md/level": "raid1"})
    lvm.physical("md0", "mirror")
    simulation.iops = lambda name, options: (
        0 if (name, options["rw"], options.get("numjobs")) == ("sdc", "read", "1") else 100
    )
    assert calibrate("mirror") == 0
    assert saved("sdb") == saved("sdc") is not None


@pytest.mark.parametrize(("depth", "status"), [(0.9, 0), (0.1, 1)])
def test_a_member_that_mostly_waits_is_not_measured(fake, lvm, simulation, depth, status):
    fake.virtual("md0", ["sdb", "sdc"], {"md/level": "raid1"})
    lvm.physical("md0", "mirror")
    simulation.depth = depth
    assert calibrate("mirror") == status


def test_no_model_is_saved_unless_all_are(lvm, simulation, capsys):
    lvm.physical("sdb", "vg0")
    simulation.iops = lambda name, _: 100 if name == "sda" else 0
    assert calibrate("vg0") == 1
    assert "did not keep sdb busy" in capsys.readouterr().err
    assert (saved(), lvm.names()) == (None, ["db1"])


def test_a_busy_disk_is_refused_before_anything_is_allocated(lvm, simulation, capsys):
    simulation.background_depth = 0.2
    assert calibrate("sda") == 1
    assert "sda is busy with other I/O" in capsys.readouterr().err
    assert lvm.created == []


@pytest.mark.parametrize("direction", ["reads", "writes"])
def test_other_io_in_the_middle_spoils_the_run(lvm, simulation, capsys, direction):
    simulation.others = lambda options: {direction: 20} if options["rw"] == "randwrite" else {}
    assert calibrate("sda") == 1
    assert "other I/O reached sda during the 4 KiB random writes" in capsys.readouterr().err
    assert (saved(), lvm.names()) == (None, ["db1"])


def test_a_cache_above_the_disk_is_noticed(simulation, capsys):
    simulation.others = lambda _: {"read_bytes": -90 * 4096}
    assert calibrate("sda") == 1
    assert "never reached a disk" in capsys.readouterr().err


def test_an_interruption_removes_the_volume(lvm, simulation):
    def interrupt(*_):
        raise signals.Interrupted(15)

    simulation.iops = interrupt
    assert calibrate("sda") == 143
    assert (len(lvm.created), lvm.names(), saved()) == (1, ["db1"], None)


def test_a_half_made_volume_is_removed(lvm):
    lvm.failing = "lvcreate"
    assert calibrate("sda") == 1
    assert lvm.names() == ["db1"]


def test_a_volume_that_will_not_go_needs_the_administrator(lvm, capsys):
    lvm.failing = "lvremove"
    assert calibrate("sda") == 5
    assert f"run: lvremove vg0/{lvm.names()[1]}" in capsys.readouterr().err


def test_only_this_hosts_own_leftovers_are_removed(lvm):
    tag = "vm-iopolicy-scratch"
    lvm.logical("vg0", f"{tag}-untagged")
    lvm.logical("vg0", "renamed", tags=tag)
    lvm.logical("vg0", f"{tag}-theirs", tags=tag, host="another-host")
    others = lvm.names()
    lvm.logical("vg0", f"{tag}-ours", tags=tag)
    assert calibrate("sda") == 0
    assert lvm.names() == others


def test_one_calibration_runs_at_a_time(capsys):
    with files.Lock(kernel_files.path(procedure.LOCK)):
        assert calibrate("sda") == 1
    assert "another calibration is running" in capsys.readouterr().err


@pytest.mark.parametrize(
    "option", ["--seconds=0", "--seconds=x", "--seconds=٣", "--size=1M", "--size=100", "--size=-1G"]
)
def test_bad_numbers_are_usage_errors(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        calibrate("sda", option)
    assert option.partition("=")[2] in capsys.readouterr().err
