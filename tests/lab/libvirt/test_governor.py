"""Rate control when the model is wrong, the service is stuck, or /run is full."""

import json

import pytest

from tests.lab.harness.disk_loads import GROUPS, WEIGHTS, Loads, path_of
from tests.lab.harness.observe import cli, configure

DISK = "ssd"
MODEL = {"rbps": 67_000_000, "rseqiops": 343, "rrandiops": 343}
MODEL |= {"wbps": 42_000_000, "wseqiops": 185, "wrandiops": 185}
IS_UNGOVERNED = "grep -q 'enable=1.* min=90.00 max=10000.00' /sys/fs/cgroup/io.cost.qos"
CRITICAL, WARNING = 2, 1


@pytest.fixture(scope="module")
def host(module_lab):
    host = module_lab.host(modelled=[DISK])
    host.install()
    return host


@pytest.fixture(scope="module")
def loads(host):
    loads = Loads(host)
    pairs = zip(GROUPS, WEIGHTS, strict=True)
    configure(host, **{f"group_{group}": f"io: {{weight: {weight}}}" for group, weight in pairs})
    loads.start(**dict.fromkeys(GROUPS, ("random", 16)))
    return loads


def set_model(host, factor=1.0, **more):
    model = {key: round(factor * rate) for key, rate in MODEL.items()}
    configure(host, settings=json.dumps({"disks": {path_of(DISK): {"model": model, **more}}}))


def allowed_iops(host):
    return int(host.read("/sys/fs/cgroup/io.cost.model").partition("rrandiops=")[2].split()[0])


def limit_to_a_slow_disk(host, loads):
    set_model(host)
    loads.slow_down(3)
    host.wait_until(lambda: allowed_iops(host) < MODEL["rrandiops"] / 2, "a low limit")


def check(host):
    return host.run("vm-iopolicy status --check", check=False)


def test_a_stopped_service_is_reported_and_restarted_and_its_limit_lapses(host, loads, figures):
    limit_to_a_slow_disk(host, loads)
    stopped = host.run("systemctl show --value -p MainPID vm-iopolicy").stdout.strip()
    host.run(["kill", "-STOP", stopped])
    loads.slow_down(1)
    host.run("sleep 19")
    found = check(host)
    assert (found.returncode, "the governor has done nothing" in found.stdout) == (CRITICAL, True)
    host.wait_until(f"test ! -e /proc/{stopped}", "the watchdog", 30)
    found = loads.measure(10, settle=25)
    figures("after the restart: iops, error", (found.total(DISK), found.error(DISK)))
    assert found.total(DISK) > 0.85 * MODEL["rrandiops"]
    assert check(host).returncode == 0


def test_a_full_run_directory_is_reported_and_the_limit_lapses(host, loads, figures):
    limit_to_a_slow_disk(host, loads)
    host.run("cat /dev/zero >/run/filler || true")
    try:
        loads.slow_down(1)
        host.wait_until(IS_UNGOVERNED, "the limit to be removed", 40)
        found = loads.measure(8, settle=2)
        figures("with /run full: iops", found.total(DISK))
        assert found.total(DISK) > 0.85 * MODEL["rrandiops"]
        found = check(host)
        assert (found.returncode, "/run/vm-iopolicy is full" in found.stdout) == (CRITICAL, True)
        assert "vm_iopolicy_service_up 0" in cli(host, "metrics").stdout
    finally:
        host.run("rm /run/filler")
    host.wait_until(f"! {IS_UNGOVERNED}", "the service to take over again", 30)


@pytest.mark.parametrize(("factor", "word"), [(0.01, "faster"), (100, "slower")])
def test_a_wrong_model_is_corrected_and_reported(host, loads, figures, factor, word):
    set_model(host, factor)
    found = loads.measure(12, settle=15)
    figures(f"model times {factor}: iops, error", (found.total(DISK), found.error(DISK)))
    assert found.total(DISK) > 0.85 * MODEL["rrandiops"]
    assert found.error(DISK) < 5
    found = check(host)
    assert (found.returncode, f"times {word} than its model" in found.stdout) == (WARNING, True)


def test_unmet_shares_are_reported(host, loads):
    set_model(host, 100, adaptive=False)
    said = "vm-iopolicy status | grep -q 'shares are not being met'"
    host.wait_until(said, "status to report the shares", 60)
    rows = json.loads(cli(host, "status", "--json", expect=3).stdout)["host"]
    assert [row["name"] for row in rows if row["state"] == "unenforceable"] == ["heavy"]
