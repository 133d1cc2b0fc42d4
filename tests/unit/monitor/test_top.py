"""`top` under libvirt."""

import json
import threading

import libvirt
import pytest

from tests.unit.monitor.monitor_bench import TOP, by_name, shares
from vm_iopolicy.hypervisors.libvirt import connection, counters
from vm_iopolicy.monitor import sampler


@pytest.fixture
def never(monkeypatch):
    """Blocks until the test is over."""
    monkeypatch.setattr(sampler, "GUEST_TIMEOUT", 1)
    monkeypatch.setattr(sampler, "HYPERVISOR_TIMEOUT", 1)
    over = threading.Event()
    yield over.wait
    over.set()


def rounds(watched, count):
    status, out, _ = watched.site.run("top", "--json", f"--rounds={count}")
    return status, [json.loads(line) for line in out.splitlines()]


def test_the_noisy_guest_comes_first_without_any_policy(watched):
    for name, rate in (("a", 20), ("b", 80), ("idle", 0)):
        watched.boot(name)
        watched.keep_reading(name, rate)
    watched.site.define("off", "")
    before = watched.host.snapshot()
    report = watched.top()
    assert [each["name"] for each in report["guests"]] == ["b", "a", "idle"]
    assert shares(report) == {"b": 80, "a": 20, "idle": 0}
    assert set(shares(report, "wanted_percent").values()) == {None}
    (disk,) = report["guests"][0]["disks"]
    assert (disk["iops"], disk["read_bandwidth"], disk["latency_ms"]) == (80, 80 * 4096, 8)
    assert (disk["at_limit_percent"], disk["weight_wait_percent"]) == (None, None)
    assert report["guests"][2]["disks"][0]["latency_ms"] is None
    assert [(each["name"], each["iops"]) for each in report["disks"]] == [("sda", 100)]
    assert watched.host.snapshot() == before


def test_few_large_requests_are_noise_too(watched):
    for name, rate, size in (("small", 200, 4096), ("large", 100, 1 << 20)):
        watched.boot(name)
        watched.keep_reading(name, rate, size)
    assert shares(watched.top()) == {"large": 66.3, "small": 33.7}


def test_all_of_an_idle_disk_is_less_noise_than_half_of_a_busy_one(watched):
    for name, on in (("a", "sda"), ("b", "sda"), ("alone", "sdb")):
        watched.boot(name, on=[on])
        if on == "sda":
            watched.keep_reading(name, 50)

    def trickle():
        watched.in_cgroup(watched.site.scopes["alone"], "sdb", 1)
        watched.on_device("sdb", 1, busy=10)

    watched.each_second.append(trickle)
    assert list(shares(watched.top()).items()) == [("a", 50), ("b", 50), ("alone", 100)]


def test_with_iocost_shares_are_of_time_and_wanted_among_the_busy(watched):
    watched.boot("heavy", "io: {weight: 300}")
    watched.boot("plain")
    watched.boot("idle", "io: {weight: 1000}")
    watched.keep_reading("heavy", 10, usage=700_000)
    watched.keep_reading("plain", 90, usage=300_000, wait=600_000)
    report = watched.top()
    assert shares(report) == {"heavy": 70, "plain": 30, "idle": 0}
    assert shares(report, "wanted_percent") == {"heavy": 75, "plain": 25, "idle": None}
    waits = [each["disks"][0]["weight_wait_percent"] for each in report["guests"]]
    assert waits == [None, 60, None]


def test_a_disk_is_as_busy_as_iocost_has_charged_and_a_request_in_flight_is_not_the_hosts(watched):
    watched.boot("db", "io: {weight: 300}")
    scope = watched.site.scopes["db"]
    watched.in_cgroup(scope, "sda", 0, usage=0)
    watched.each_second.append(lambda: watched.in_cgroup(scope, "sda", 99, usage=900_000))
    watched.each_second.append(lambda: watched.on_device("sda", 100, busy=30))
    report = watched.top()
    assert (report["disks"][0]["busy_percent"], report["guests"][0]["noise"]) == (90, 90)
    assert report["others"] == []


def test_host_jobs_and_the_rest_of_the_host_have_rows(watched):
    watched.site.file("groups.d/backup.yaml", "io: {weight: 300}")
    job = watched.host.unit("restic.service", "backup")
    watched.boot("db")
    watched.keep_reading("db", 30)
    watched.in_cgroup(job, "sda", 0)
    watched.each_second.append(lambda: watched.in_cgroup(job, "sda", 50))
    watched.each_second.append(lambda: watched.on_device("sda", 50 + 20))
    report = watched.top()
    assert shares(report) == {"db": 30, "backup": 50, "host": 20}
    assert shares(report, "wanted_percent") == {"db": 25, "backup": 75, "host": None}
    (own,) = by_name(report)["host"]["disks"]
    assert (own["iops"], own["read_bandwidth"]) == (None, 20 * 4096)
    lines = watched.site.run("top", "--once")[1].splitlines()
    assert [line.split()[0] for line in lines[-3:]] == ["(jobs:backup)", "db", "(host)"]


LIMIT = "<total_iops_sec>100</total_iops_sec>"
BURST = f"{LIMIT}<total_iops_sec_max>500</total_iops_sec_max>"


@pytest.mark.parametrize(
    ("iotune", "each_second", "size", "percent"),
    [
        (LIMIT, [100, 99, 101, 100], 4096, 100),
        (LIMIT, [100, 30, 0, 60], 4096, 25),
        ("<write_iops_sec>100</write_iops_sec>", [100] * 4, 4096, 0),
        ("<read_bytes_sec>409600</read_bytes_sec>", [100, 100, 50, 50], 4096, 50),
        (f"{LIMIT}<size_iops_sec>4096</size_iops_sec>", [25] * 4, 16384, 100),
        (BURST, [300, 500, 100, 20], 4096, 50),
    ],
)
def test_time_at_a_limit_is_counted_by_the_second(watched, iotune, each_second, size, percent):
    watched.site.define("db", "")
    watched.limit("db", iotune)
    watched.site.start("db")
    watched.each_second.append(lambda: watched.read("db", each_second.pop(0), size))
    assert watched.top("--interval=4")["guests"][0]["disks"][0]["at_limit_percent"] == percent


def test_disks_of_one_throttle_group_reach_its_limit_together(watched):
    watched.site.define("db", "", on=("sda", "sdb"))
    watched.limit("db", f"{LIMIT}<group_name>both</group_name>")
    watched.site.start("db")
    watched.keep_reading("db", 60)
    watched.keep_reading("db", 40, disk="vdb", on="sdb")
    assert [each["at_limit_percent"] for each in watched.top()["guests"][0]["disks"]] == [100, 100]


def test_the_kernels_limit_counts_as_it_rounds_it(watched):
    watched.boot("db")
    scope, number = watched.site.scopes["db"], watched.host.number("sda")
    watched.host.write(f"sys/fs/cgroup{scope}/io.max", f"{number} rbps=max riops=29")
    watched.keep_reading("db", 20)
    assert "100%:limit" in watched.site.run("top", "--once")[1]


@pytest.mark.parametrize(
    ("io", "of_group", "shown"),
    [
        ("{}", "{iops: 900}", "iops=500"),
        ("{limit: {iops: 700}}", "{iops: 20}", "iops=20(group)"),
        ("{limit: {iops: 20}}", "{read_iops: 50}", "iops=20(io.limit)"),
        ("{}", "{read_bandwidth: 5MB/s}", "iops=500,read_bandwidth=5.0MB(group)"),
    ],
)
def test_the_limit_shown_is_the_one_that_holds_the_guest(watched, io, of_group, shown):
    watched.site.file("groups.d/acme.yaml", f"io: {{limit: {of_group}}}")
    own = "disks: {vda: {limit: {iops: 500}}, vdb: {limit: {write_iops: 10}}}"
    watched.boot("db", f"io: {io}\n{own}", on=("sda", "sdb"), group="acme")
    watched.keep_reading("db", 20)
    assert watched.site.run("top", "--once")[1].splitlines()[-2].split()[-1] == shown
    assert watched.top()["guests"][0]["disks"][0]["limit"] == {"iops": 500}


def test_the_limit_of_a_group_that_a_guest_has_not_joined_is_not_shown(watched):
    watched.site.file("groups.d/acme.yaml", "io: {limit: {iops: 20}}")
    watched.boot("member", "", group="acme")
    watched.boot("db")
    watched.site.policy("db", "group: acme")
    limits = {name: d["disks"][0]["lowest_limits"] for name, d in by_name(watched.top()).items()}
    assert limits == {"db": [], "member": [{"key": "iops", "rate": 20, "of": "group"}]}


def test_guests_come_and_go_and_start_their_counts_again(watched):
    for name in ("leaves", "resets", "restarts"):
        watched.boot(name)
        watched.read(name, 1000)
    watched.keep_reading("resets", 10)

    def change():
        watched.site.stop("leaves")
        watched.reads["resets", "vda"].clear()
        watched.site.stop("restarts")
        for name in ("restarts", "comes"):
            watched.boot(name)
            watched.read(name, 5000)

    watched.at[1] = change
    status, reports = rounds(watched, 2)
    iops = [{n: each["disks"][0]["iops"] for n, each in by_name(r).items()} for r in reports]
    assert status == 0
    assert iops[0] == {"resets": None, "restarts": None, "comes": None}
    assert iops[1] == {"resets": 10, "restarts": 0, "comes": 0}


def test_a_stuck_qemu_is_asked_once_and_keeps_its_share(watched, never):
    for name, rate in (("stuck", 75), ("well", 25)):
        watched.boot(name)
        watched.keep_reading(name, rate)
    watched.before_answer = lambda name: name == "stuck" and never()
    status, reports = rounds(watched, 3)
    stuck, well = reports[-1]["guests"]
    assert (status, watched.asked["stuck"]) == (0, 1)
    assert (stuck["disks"][0]["iops"], stuck["trouble"]) == (None, "no answer within 1 s")
    assert (well["disks"][0]["iops"], well["trouble"]) == (25, None)
    assert shares(reports[-1]) == {"stuck": 75, "well": 25}


def test_stuck_qemus_take_few_of_libvirts_workers(watched, never, monkeypatch):
    for number in range(counters.MOST_OPEN + 2):
        watched.boot(f"guest{number}")
    watched.before_answer = lambda name: never()
    assert len(watched.top()["guests"]) == counters.MOST_OPEN + 2
    assert watched.asked.total() == counters.MOST_OPEN

    def control(domain):
        return [libvirt.VIR_DOMAIN_CONTROL_OCCUPIED * (domain.name() in watched.asked), 0, 60_000]

    monkeypatch.setattr(libvirt.virDomain, "controlInfo", control)
    troubles = {each["trouble"] for each in watched.top()["guests"]}
    assert troubles == {counters.SILENT, "not asked, while 4 other QEMUs do not answer"}
    assert watched.asked.total() == counters.MOST_OPEN


@pytest.mark.parametrize(("on", "is_trouble"), [(["sda"], True), ([], False)])
def test_no_counts_are_trouble_only_where_there_is_a_disk(watched, monkeypatch, on, is_trouble):
    watched.boot("db", on=on)
    monkeypatch.setattr(counters, "RETRY_DELAY", 0)
    monkeypatch.setattr(watched.site.libvirt, "domainListGetStats", lambda *_: [(None, {})])
    assert bool(watched.top()["guests"][0]["trouble"]) == is_trouble


def test_a_silent_libvirt_is_an_error(watched, never, monkeypatch):
    monkeypatch.setattr(connection.api, "open", lambda _: never())
    assert watched.site.run("top") == (1, "", "libvirt: no answer within 1 s\n")


def test_libvirt_may_go_and_come_back(watched, monkeypatch):
    watched.boot("db")
    watched.keep_reading("db", 10)

    def lost(*_):
        raise libvirt.libvirtError("client socket is closed")

    watched.at[1] = lambda: monkeypatch.setattr(watched.site.libvirt, "listAllDomains", lost)
    watched.at[3] = lambda: delattr(watched.site.libvirt, "listAllDomains")
    status, reports = rounds(watched, 3)
    watched.site.libvirt.listAllDomains = None
    assert reports[0]["errors"] == ["libvirt: client socket is closed"]
    assert not by_name(reports[0])
    assert (status, reports[2]["guests"][0]["disks"][0]["iops"]) == (0, 10)


def test_a_broken_file_hides_no_guest(watched):
    watched.boot("db")
    watched.site.policy("db", "chache: none")
    watched.keep_reading("db", 10)
    assert shares(watched.top()) == {"db": 100}


def test_a_pipe_gets_whole_plain_lines(watched, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    name = "[red]" + "long" * 30
    watched.boot(name, on=("sda", "sda"))
    watched.keep_reading(name, 1500, 8192)
    out = watched.site.run("top", "--rounds=2")[1]
    heading, first, second = (line.split() for line in out.splitlines()[-3:])
    cells = dict(zip(heading, first, strict=True))
    assert [cells[each] for each in ("GUEST", "IOPS", "READ/S", "LATENCY", "SHARE")] == [
        *(name, "1500", "12MB", "8.0ms", "100%")
    ]
    assert dict(zip(heading, second, strict=True))["SHARE"] == '"'
    assert "\x1b" not in out


def test_a_host_without_guests_says_so(watched):
    assert watched.site.run("top", "--once")[1].endswith("\nno guest is running\n")


@pytest.mark.parametrize(
    "flags", ["--interval=0", "--interval=nan", "--interval=x", "--rounds=0", "--once --rounds=2"]
)
def test_bad_flags_are_refused(watched, flags):
    with pytest.raises(SystemExit, match="2"):
        watched.site.run("top", *flags.split())


def test_the_manual_shows_the_columns_that_are_printed(watched):
    def headings(text):
        lines = text.splitlines()
        return [line.split() for line in lines if line.startswith(("PHYSICAL ", "GUEST "))]

    watched.boot("loud")
    watched.keep_reading("loud", 30)
    disks, guests = headings(watched.site.run("top", "--once")[1])
    shown = headings((TOP / "docs/top.md").read_text())
    # A narrow terminal has no room for them all.
    assert shown == [disks, [each for each in guests if each in shown[1]]]


def test_a_filter_and_a_line_for_each_tenant(watched):
    watched.site.file("groups.d/acme.yaml", "")
    for name, group, rate in (("a1", "acme", 10), ("a2", "acme", 30), ("b", None, 60)):
        watched.boot(name, "", group=group)
        watched.keep_reading(name, rate)
    report = watched.top("a?", "c")
    assert (shares(report), report["unmatched"]) == ({"a1": 10, "a2": 30}, ["c"])
    groups = watched.top("--by=group")["groups"]
    assert [(g["name"], g["guests"], g["iops"], g["busiest"]) for g in groups] == [
        (None, 1, 60, "b"),
        ("acme", 2, 40, "a2"),
    ]
    assert "(none)" in watched.site.run("top", "--once", "--by=group")[1]
