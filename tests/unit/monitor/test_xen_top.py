"""`top` and `metrics` on Xen."""

import ssl  # noqa: F401 (metrics need it, and it cannot be imported once the socket is a fake)
from collections import Counter

import pytest

from tests.fakes.xl import Disk
from tests.unit.monitor.monitor_bench import Traffic, by_name, shares
from vm_iopolicy.hypervisors.libvirt import connection


@pytest.fixture
def io(site, monkeypatch):
    monkeypatch.setattr(connection.api, "open", lambda _: pytest.fail("this starts libvirtd"))
    return Traffic(site.host, monkeypatch)


def keep_reading(io, domain, rate, *devices):
    folder = f"sys/bus/xen-backend/devices/vbd-{domain.domid}-51712/statistics"
    counts = Counter()

    def read(count):
        counts.update(rd_req=count, rd_sect=8 * count, wr_req=0, wr_sect=0)
        for name, value in counts.items():
            io.host.write(f"{folder}/{name}", value)
        for device in devices:
            io.on_device(device, count)

    read(0)
    io.each_second.append(lambda: read(rate))


def test_guests_in_the_root_cgroup_are_told_apart(site, io):
    keep_reading(io, site.create(name="a"), 10, "dm-0", "sda")
    second = site.create(Disk(site.add_volume("dm-1")), name="b", domid=8)
    keep_reading(io, second, 70, "dm-1", "sda")
    io.each_second.append(lambda: io.on_device("sda", 20))
    report = site.report("top", "--once")
    assert list(shares(report).items()) == [("b", 70), ("a", 10), ("host", 20)]
    (disk,) = report["guests"][0]["disks"]
    assert (disk["name"], disk["on"], disk["iops"], disk["latency_ms"]) == ("xvda", ["sda"], 70, 5)
    assert not site.host.traces()


def test_reads_from_the_page_cache_are_no_share_of_the_disk(site, io):
    domain = site.create(Disk(site.image))
    keep_reading(io, domain, 900, domain.loop())
    (guest,) = site.report("top", "--once")["guests"]
    assert (guest["disks"][0]["iops"], guest["shares"][0]["percent"]) == (900, None)
    site.host.set(domain.loop(), "loop/dio", 1)
    assert shares(site.report("top", "--once")) == {"db": 100}


def test_on_a_mirror_guests_divide_it_and_the_host_is_not_guessed(site, io):
    site.host.drive("sdb")
    site.host.virtual("md0", ["sda", "sdb"], {"md/level": "raid1"})
    for domid, rate in ((1, 25), (2, 75)):
        disk = Disk(site.add_volume(f"dm-{domid}", "md0"))
        keep_reading(io, site.create(disk, name=f"g{domid}", domid=domid), rate, "sda")
    io.in_cgroup("/system.slice", "sda", 0)
    io.each_second.append(lambda: io.in_cgroup("/system.slice", "sda", 5))
    assert shares(site.report("top", "--once")) == {"g2": 75, "g1": 25, "host": None}


def test_a_limit_is_checked_at_the_disks_own_cgroup(site, io):
    site.policy("disks: {xvda: {limit: {read_iops: 50}}}")
    domain = site.create()
    site.apply()
    keep_reading(io, domain, 50, "dm-0", "sda")
    (leaf,) = domain.cgroups()
    io.each_second.append(lambda: io.in_cgroup(leaf, "dm-0", 50))
    (disk,) = site.report("top", "--once")["guests"][0]["disks"]
    assert (disk["limit"], disk["at_limit_percent"]) == ({"read_iops": 50}, 100)


def test_a_qdisk_is_counted_by_its_qemu_unless_that_is_silent(site, io):
    site.create(Disk(site.image, qdisk="raw"))
    (qemu,) = site.qemus
    usual = qemu.answer

    def answer(command, arguments):
        if command != "query-blockstats":
            return usual(command, arguments)
        stats = {"operations": 40, "bytes": 40 * 512, "total_time_ns": 80_000_000}
        counts = {f"{way}_{key}": n * io.now for key, n in stats.items() for way in ("rd", "wr")}
        return [{"node-name": "#raw0", "stats": counts}]

    qemu.answer = answer
    (disk,) = site.report("top", "--once")["guests"][0]["disks"]
    assert (disk["iops"], disk["write_bandwidth"], disk["latency_ms"]) == (80, 40 * 512, 2)
    qemu.answer = lambda *_: None
    (guest,) = site.report("top", "--once")["guests"]
    assert (guest["disks"][0]["iops"], guest["trouble"]) == (None, "its QEMU does not answer")


def test_a_guest_that_migrates_to_its_own_host_is_one_guest(site, io):
    keep_reading(io, site.create(), 10, "dm-0")
    site.create(name="db--incoming", domid=8, rings=0)
    report = site.report("top", "--once")
    assert len(report["guests"]) == 1
    assert by_name(report)["db"]["disks"][0]["iops"] == 10


def test_metrics_leave_libvirtd_alone_and_take_any_name(site, io):
    keep_reading(io, site.create(name='a"\\\n'), 10, "dm-0")
    io.sleep(3)
    status, out, _ = site.run("metrics")
    assert status == 0
    labels = r'direction="read",disk="xvda",domain="a\"\\\n"'
    assert f"vm_iopolicy_disk_requests_total{{{labels}}} 30.0\n" in out


def test_guests_on_parity_raid_have_shares_of_the_array(site, io):
    site.host.raid5()
    for domid, rate in ((1, 25), (2, 75)):
        disk = Disk(site.add_volume(f"dm-{domid}", "md0"))
        keep_reading(io, site.create(disk, name=f"g{domid}", domid=domid), rate, "md0")
    report = site.report("top", "--once")
    found = {name: each["datastore_shares"][0]["percent"] for name, each in by_name(report).items()}
    assert found == {"g1": 25, "g2": 75}
    assert [(d["name"], d["iops"], d["latency_ms"]) for d in report["datastores"]] == [
        ("md0", 100, 5)
    ]
