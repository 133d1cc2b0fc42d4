"""What `plan`, `status`, `top` and `metrics` show of datastores, beside the real service."""

import os
from types import SimpleNamespace

import libvirt
import pytest

from tests.unit.engine.test_steering import NBD, block, boot, image
from tests.unit.monitor.monitor_bench import TOP, by_name
from tests.unit.monitor.test_metrics import values
from tests.unit.service.steered_host import SteeredHost
from vm_iopolicy.engine.qos import steered_datastores
from vm_iopolicy.host import commands, hung_storage, kernel_files
from vm_iopolicy.monitor import datastore_report, top_reports, top_tables

LIMIT = "<total_iops_sec>900</total_iops_sec>"


@pytest.fixture
def host(kvm, monkeypatch):
    host = SteeredHost(kvm, monkeypatch)
    kvm.host.write("run/libvirtd.pid", kvm.host.process("libvirtd"))
    for module in (top_reports, datastore_report):
        clock = {**vars(module.time), "sleep": lambda _: host.run(1)}
        monkeypatch.setattr(module, "time", SimpleNamespace(**clock))
    return host


@pytest.fixture
def congested(host):
    host.kvm.file(
        "host.yaml",
        f"datastores: {{nfs: {{match: [{host.folder}], controller: throttle, latency: 10ms}}}}",
    )
    host.boot("db", "io: {weight: 400}")
    host.boot("web", None, iotune=LIMIT)
    host.run(20)
    return host


def cap_of(host):
    return host.report("web")["caps"]["vda"]["iops"]


def test_top_makes_no_qemu_examine_its_images_on_nfs(host, monkeypatch):
    host.boot("db", None, ["nfs", "nfs"])
    monkeypatch.delattr(libvirt.virConnect, "domainListGetStats")
    (guest,) = host.kvm.report("top", "--once")["guests"]
    assert ([disk["iops"] for disk in guest["disks"]], guest["trouble"]) == ([500, 500], None)


def test_top_tells_a_cap_from_a_limit_and_the_storages_latency_from_the_guests(congested):
    report = congested.kvm.report("top", "--once")
    (store,), web = report["datastores"], by_name(report)["web"]
    (disk,), (share,) = web["disks"], web["datastore_shares"]
    assert (store["name"], store["controller"], store["congested"]) == ("nfs", "throttle", True)
    assert (store["latency_by"], store["threshold_ms"]) == ("kernel", 10)
    assert store["latency_ms"] < disk["latency_ms"] / 2
    assert (share["wanted_percent"], share["percent"]) == (20, pytest.approx(20, abs=5))
    assert disk["cap"]["iops"] == cap_of(congested) < 900
    assert disk["limit"] == {"iops": 900}
    assert (disk["at_limit_percent"], disk["at_cap_percent"]) == (None, 100)


def test_shares_and_caps_fit_80_columns_as_the_manual_shows(congested):
    tables = top_tables.tables(congested.kvm.report("top", "--once"), str)
    stores = [
        line.plain for line in top_tables.fitted(top_tables.DATASTORES, tables.datastores, 80)
    ]
    heading, _, web = (
        line.plain.split() for line in top_tables.fitted(top_tables.GUESTS, tables.guests, 80)
    )
    cells = dict(zip(heading, web, strict=True))
    assert (cells["WANTED"], cells["THROTTLED"]) == ("20%", "100%:cap")
    assert int(cells["CAP"]) == cap_of(congested)
    manual = [line.split() for line in (TOP / "docs/datastores.md").read_text().splitlines()]
    assert stores[0].split() in manual
    assert heading in manual


def test_status_and_metrics_have_what_the_service_saw(congested):
    (store,) = congested.kvm.report("status")["datastores"]
    db, web = store["guests"]
    cap = cap_of(congested)
    assert (db["name"], db["wanted_percent"], web["caps"]["vda"]["iops"]) == ("db", 80, cap)
    assert store["iops"] == db["iops"] + web["iops"]
    assert "datastore nfs: controller throttle, congested" in congested.kvm.run("status")[1]
    (store,) = congested.kvm.report("status", "db")["datastores"]
    assert store["guests"] == [db]
    found = values(congested.kvm.run("metrics")[1])
    expected = {
        'datastore_congested{datastore="nfs"}': 1,
        'datastore_threshold_seconds{datastore="nfs"}': 0.01,
        'disk_cap_iops{direction="total",disk="vda",domain="web"}': cap,
        'disk_limit_iops{direction="total",disk="vda",domain="web"}': 900,
        'disk_datastore_info{datastore="nfs",disk="vda",domain="web"}': 1,
        'guest_datastore_wanted_share_ratio{datastore="nfs",domain="db"}': 0.8,
    }
    assert {name: found.get(name) for name in expected} == expected
    assert found['datastore_request_duration_seconds_count{datastore="nfs"}'] > 10_000


def test_the_last_report_of_a_stuck_service_is_not_shown_as_the_present(congested):
    os.utime(kernel_files.path(steered_datastores.REPORT), (0, 0))
    (store,) = congested.kvm.report("status", "db")["datastores"]
    assert (store["congested"], store["latency_ms"]) == (None, None)
    assert "has done nothing" in store["trouble"]


def test_a_cap_in_io_max_is_not_taken_for_a_limit_on_the_guests_other_disk(host):
    host.boot("db", "io: {weight: 400}", ["raid"])
    host.boot("web", "io: {weight: 100}", ["raid", "nfs"])
    host.demands["web", "vdb"] = 5
    host.run(12)
    capped, other = by_name(host.kvm.report("top", "--once"))["web"]["disks"]
    assert capped["cap"]["read_iops"] == pytest.approx(200, rel=0.2)
    assert (capped["at_cap_percent"], capped["lowest_limits"]) == (100, [])
    assert (other["cap"], other["at_limit_percent"]) == ({}, None)


def test_datastores_that_are_not_steered_are_measured_too(host):
    host.kvm.file("host.yaml", "steering: off")
    for name, storage in (("a", "nfs"), ("b", "nfs"), ("c", "raid")):
        host.boot(name, "io: {weight: 100}", [storage])
    host.demands["a", "vda"] = 250
    host.run(1)
    for command in (["status"], ["top", "--once"]):
        stores = host.kvm.report(*command)["datastores"]
        found = [(s["name"], s["iops"], s["latency_ms"], s["congested"]) for s in stores]
        assert found == [("md0", 1000, 16, None), ("nfs://filer", 1000, 21, None)]
    heading, *rows = (line.split() for line in host.kvm.run("top", "--once")[1].splitlines()[-4:])
    cells = {row[0]: [row[heading.index(title)] for title in ("ON", "SHARE")] for row in rows}
    assert cells == {"a": ["nfs://filer", "25%"], "b": ["nfs://filer", "75%"], "c": ["md0", "100%"]}
    assert "CAP" not in heading


def test_without_kernel_counters_the_latency_is_that_of_guests_without_a_throttle(watched):
    boot(watched.site, "free", None, NBD)
    boot(watched.site, "held", None, NBD.replace("</disk>", f"<iotune>{LIMIT}</iotune></disk>"))

    def read():
        watched.reads["free", "vda"].update(reqs=100, times=100 * 2_000_000)
        watched.reads["held", "vda"].update(reqs=900, times=900 * 70_000_000)

    watched.each_second.append(read)
    (store,) = watched.top()["datastores"]
    assert (store["iops"], store["latency_ms"], store["latency_by"]) == (1000, 2, "guests")


def test_reads_of_a_base_image_on_another_disk_are_the_guests(watched):
    folder = watched.host.mount("srv", "ext4", "sda")
    scope = boot(watched.site, "db", None, image(folder / "db", base=watched.host.node("sdb")))
    watched.in_cgroup(scope, "sdb", 0)
    watched.keep_reading("db", 95, on="sdb")
    report = watched.top()
    assert {each["disk"]: each["percent"] for each in report["guests"][0]["shares"]}["sdb"] == 100
    assert (report["others"], report["datastores"]) == ([], [])


@pytest.mark.parametrize("command", ["status", "plan", "top --once", "metrics", "doctor"])
def test_no_command_touches_a_file_on_a_server_that_does_not_answer(host, monkeypatch, command):
    host.boot("db", "io: {weight: 400}\ndisks: {vda: {cache: none}}")
    folder, touched = str(host.folder), []

    def watch(call):
        def watched(path, *rest, **named):
            touched.extend([path] if str(path).startswith(folder) else [])
            return call(path, *rest, **named)

        return watched

    def refuse(point):
        raise hung_storage.Hung(f"{point} does not answer")

    with monkeypatch.context() as patch:
        patch.setattr(hung_storage, "check_mount", refuse)
        patch.setattr(hung_storage, "hung", lambda: [folder])
        patch.setattr(commands, "run", lambda *_, **__: "")
        for name in ("stat", "lstat", "readlink", "open", "statvfs"):
            patch.setattr(os, name, watch(getattr(os, name)))
        report = host.kvm.report(*command.split())
    assert not touched
    if command == "status":
        assert [each["path"] for each in report["problems"]] == [folder]


def test_plan_divides_each_steered_datastore_and_explains_the_others(kvm):
    folder, disk = kvm.host.nfs(), kvm.host.node(kvm.host.drive("sdc").name)
    kvm.file(
        "host.yaml",
        f"datastores:\n san: {{match: [{disk}], controller: throttle, capacity: {{iops: 1020}}}}"
        "\n typo: {match: ['rbd:vsm']}\n filer: {match: ['nfs://filer'], controller: off}",
    )
    boot(kvm, "a", "io: {weight: 400}", block(disk) + image(folder / "a", "b"))
    boot(kvm, "b", "io: {minimum: {iops: 500}}", block(disk))
    report = kvm.report("plan")
    nfs, san = report["datastore_shares"]
    assert {each["domain"]: each["percent"] for each in san["guests"]} == {"a": 50, "b": 50}
    assert (san["controller"], nfs["controller"], report["shares"]) == ("throttle", None, [])
    assert report["unmatched"] == ["host.yaml: datastores.typo: no guest's disk is on rbd:vsm"]
    lines = kvm.run("plan")[1].splitlines()
    assert "weights have no effect on datastore filer" in lines
    assert "shares of datastore san, when all are busy" in lines


def test_metrics_and_the_plugin_do_not_wait_to_measure_a_datastore(host):
    host.kvm.file("host.yaml", "{}")
    host.boot("db", "disks: {vda: {limit: {iops: 50}}}")
    began = host.now
    host.kvm.run("metrics")
    host.kvm.run("status", "--check")
    assert host.now == began
    host.kvm.run("status")
    assert host.now > began


@pytest.mark.parametrize(("limit", "percent"), [("", 75), (", limit: {iops: 5000}", 66.7)])
def test_the_wanted_share_counts_each_cap_with_a_weight_of_its_own(host, limit, percent):
    host.boot("db", f"io: {{weight: 200{limit}}}\ndisks: {{vdb: {{weight: 100}}}}", ["nfs"] * 2)
    host.boot("web", None)
    host.run(16)
    assert host.run(2)["db"] == pytest.approx(10 * percent, abs=30)
    (planned,) = host.kvm.report("plan")["datastore_shares"]
    (watched,) = by_name(host.kvm.report("top", "--once"))["db"]["datastore_shares"]
    (store,) = (each for each in host.kvm.report("status")["datastores"] if each["guests"])
    shown = planned["guests"][0]["percent"], watched["wanted_percent"]
    assert (*shown, store["guests"][0]["wanted_percent"]) == pytest.approx([percent] * 3, abs=0.1)
