"""What host.yaml's controller, latency and adaptive make of iocost's settings."""

import pytest

from tests.fakes import kvm_host
from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.host.block import disk_knobs

kvm = kvm_host.kvm
WEIGHT = "io: {weight: 400}"


def test_dm_band_charges_every_request_alike(kvm):
    kvm.disks(sda="{controller: dm-band}")
    kvm.boot("db", WEIGHT, on=["sda", "sdb"])
    band, plain = (kvm.host.cost("model", disk) for disk in (kvm.sda, kvm.sdb))
    assert {int(band[key]) for key in band if key.endswith("iops")} == {8000}
    assert band["rbps"] == band["wbps"] == str(10**15)
    assert {key: int(plain[key]) for key in kvm_host.MODEL} == kvm_host.MODEL
    assert kvm.findings("db") == {"io.weight": ("enforced", "dm-band on sda, iocost on sdb")}
    kvm.stop("db")
    assert kvm.is_clean()


@pytest.mark.parametrize(
    ("latency", "targets"),
    [(None, "rlat=25000 wpct=90.00 wlat=100000"), (500, "rlat=500 wpct=90.00 wlat=500")],
)
def test_the_default_target_is_ten_requests_time_and_at_least_25_ms(latency, targets):
    line = disk_knobs.CostControl.line({"rrandiops": 8000, "wrandiops": 100}, latency)
    assert line == f"enable=1 ctrl=user rpct=90.00 {targets} min=90.00 max=10000.00"


def test_a_guests_disk_keeps_the_target_after_it_and_loses_it_before_it(kvm):
    kvm.disks(sda="{latency: 2ms}")
    kvm.apply()
    kvm.boot("db", WEIGHT)
    kvm.stop("db")
    assert kvm.host.cost("qos", kvm.sda)["rlat"] == "2000"
    kvm.start("db")
    kvm.disks()
    kvm.apply()
    qos = kvm.host.cost("qos", kvm.sda)
    assert (qos["enable"], qos["rlat"]) == ("1", "25000")


def test_the_governor_is_told_which_disks_are_adaptive(kvm):
    kvm.disks(sdb="{adaptive: false}")
    kvm.boot("db", WEIGHT, on=["sda", "sdb"])
    found = {
        disk: qos_targets.RateSettings.of(*values)
        for disk, values in kvm.qos_targets(qos_targets.AdaptiveRate).items()
    }
    assert found == {
        "sda": qos_targets.RateSettings(adaptive=True),
        "sdb": qos_targets.RateSettings(adaptive=False),
    }
