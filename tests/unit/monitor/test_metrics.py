"""`metrics`, its alert rules and its units."""

import json
import os
import re
import subprocess
import threading
import time

import libvirt
import pytest

from tests.unit.monitor.monitor_bench import TOP, promtool
from vm_iopolicy.hypervisors.libvirt import connection
from vm_iopolicy.monitor import prometheus, status_report
from vm_iopolicy.state import domain_files

RULES = TOP / "examples/prometheus/vm-iopolicy.rules.yml"
NAMES = {*prometheus.GAUGES, *prometheus.SUMMARIES, *(f"{n}_total" for n in prometheus.COUNTERS)}


def values(text):
    lines = (line.rpartition(" ") for line in text.splitlines() if not line.startswith("#"))
    return {name.removeprefix("vm_iopolicy_"): float(value) for name, _, value in lines}


@pytest.fixture
def eventful(watched):
    site = watched.site
    site.file("groups.d/acme.yaml", "io: {weight: 300, limit: {bandwidth: 5MB/s}}")
    watched.in_cgroup(watched.host.unit("restic.service", "acme"), "sda", 7)
    watched.boot("db", "io: {weight: 300, minimum: {iops: 1000}, limit: {read_iops: 3000}}")
    site.define('we"b\\', "")
    watched.limit('we"b\\', "<write_bytes_sec>1000000</write_bytes_sec>")
    site.start('we"b\\')
    scope = site.scopes["db"]
    watched.read("db", 25, usage=500_000, wait=250_000)
    watched.host.write(f"sys/fs/cgroup{scope}/io.pressure", "some avg10=0.00 total=1500000")
    watched.host.governor_saw(site.sda, rate=40, unmet={scope: 800})
    site.policy("typo", "chache: none")
    site.policy("late", "strict: true")
    domain_files.record_incident(site.paths, "late", "0" * 32, "prepare", "no pages", refused=True)
    return watched


def test_counters_policy_and_troubles_are_all_there(eventful):
    status, out, _ = eventful.site.run("metrics")
    found = values(out)
    broken = eventful.site.etc / "domains.d/typo.yaml"
    expected = {
        "service_up": 1,
        'collection_success{part="counters"}': 1,
        'collection_success{part="settings"}': 1,
        'guest_info{domain="db",group="",managed="true"}': 1,
        'disk_requests_total{direction="read",disk="vda",domain="db"}': 25,
        'disk_request_duration_seconds_sum{direction="read",disk="vda",domain="db"}': 0.2,
        'guest_device_bytes_total{device="sda",direction="read",domain="db"}': 25 * 4096,
        'guest_device_charged_seconds_total{device="sda",domain="db"}': 0.5,
        'guest_device_weight_wait_seconds_total{device="sda",domain="db"}': 0.25,
        'guest_stalled_seconds_total{domain="db"}': 1.5,
        'guest_weight{device="sda",domain="db"}': 300,
        'guest_wanted_share_ratio{device="sda",domain="db"}': 0.4286,
        'guest_limit_iops{direction="read",domain="db"}': 3000,
        r'disk_limit_bytes_per_second{direction="write",disk="vda",domain="we\"b\\"}': 1e6,
        'group_limit_bytes_per_second{direction="total",group="acme"}': 5e6,
        'jobs_device_requests_total{device="sda",direction="read",group="acme"}': 7,
        'guest_minimum_iops{domain="db"}': 1000,
        'guest_minimum_unmet{domain="db"}': 1,
        'setting_state{domain="db",key="io.weight",state="enforced"}': 1,
        'device_speed_ratio{device="sda"}': 0.4,
        f'broken_file_info{{last_valid_in_use="false",path="{broken}"}}': 1,
        "broken_files": 1,
        "paused": 0,
    }
    assert status == 0
    assert {name: found.get(name) for name in expected} == expected
    for name in ("collected_timestamp_seconds", 'refused_start_timestamp_seconds{domain="late"}'):
        assert found[name] == pytest.approx(time.time(), abs=600)
    assert len(eventful.site.report("metrics")["metrics"]) == len(found)


def test_promtool_accepts_the_output(eventful):
    assert promtool("check", "metrics", feed=eventful.site.run("metrics")[1]) == ""


def test_promtool_accepts_every_name():
    out = prometheus.Exposition()
    for name in prometheus.GAUGES | prometheus.COUNTERS:
        out.add(name, 1)
    assert promtool("check", "metrics", feed=out.text().decode()) == ""


def test_nothing_makes_node_exporter_drop_the_file():
    out = prometheus.Exposition()
    for value in (1, 0):
        out.add("guest_responsive", value, domain=os.fsdecode(b"caf\xe9"))
    assert values(out.text().decode()) == {r'guest_responsive{domain="caf\\udce9"}': 1}


def test_drift_a_pause_and_overrides_show(watched, monkeypatch):
    watched.boot("db", "io: {weight: 300}")
    watched.host.write(f"sys/fs/cgroup{watched.site.scopes['db']}/io.weight", "default 5")
    watched.host.stop_service()
    ends = ("1970-01-01T00:01:00Z", "1970-01-01T00:02:00Z")
    more = {"paused": {"since": ends[0]}, "overrides": [{"domain": "db", "until": e} for e in ends]}
    usual = status_report.report
    monkeypatch.setattr(status_report, "report", lambda *given, **_: usual(*given) | more)
    found = values(watched.site.run("metrics")[1])
    assert found['setting_state{domain="db",key="io.weight",state="drifted"}'] == 1
    assert (found['settings{state="drifted"}'], found['settings{state="enforced"}']) == (1, 0)
    assert (found["paused"], found["service_up"]) == (1, 0)
    assert found['override_end_timestamp_seconds{domain="db"}'] == 120


def test_the_file_is_replaced_whole_and_anyone_can_read_it(watched, tmp_path):
    watched.boot("db")
    (folder := tmp_path / "textfiles").mkdir()
    (path := folder / "a.prom").write_text("old")
    mask = os.umask(0o077)
    try:
        with path.open() as reader:
            assert watched.site.run("metrics", f"--output={path}") == (0, "", "")
            assert reader.read() == "old"
    finally:
        os.umask(mask)
    assert (os.listdir(folder), path.stat().st_mode & 0o777) == (["a.prom"], 0o644)
    assert 'domain="db"' in path.read_text()


@pytest.mark.parametrize("name", ["missing/a.prom", "etc", "link", "pipe", "new/"])
def test_only_a_regular_file_is_replaced(watched, tmp_path, name):
    (tmp_path / "link").symlink_to("node.xml")
    os.mkfifo(tmp_path / "pipe")
    before = {each: each.lstat().st_mode for each in tmp_path.iterdir()}
    status, _, errors = watched.site.run("metrics", f"--output={tmp_path}/{name}")
    assert (status, " is not a " in errors) == (1, True)
    assert {each: each.lstat().st_mode for each in tmp_path.iterdir()} == before


def test_without_the_hypervisor_no_old_value_stays(watched, tmp_path, monkeypatch):
    watched.boot("db", "io: {weight: 300}")
    path = tmp_path / "a.prom"
    watched.site.run("metrics", f"--output={path}")

    def refuse(_):
        raise libvirt.libvirtError("connection refused")

    monkeypatch.setattr(connection.api, "open", refuse)
    status, _, errors = watched.site.run("metrics", f"--output={path}")
    found = values(path.read_text())
    assert (status, errors.count("cannot connect to libvirt")) == (1, 1)
    assert [found[name] for name in found if name.startswith("collection_success")] == [0, 0]
    assert not [name for name in found if "db" in name.split('"') or name.startswith("setting")]


def test_settings_that_hang_cost_no_counters(watched, monkeypatch):
    watched.boot("db")
    over = threading.Event()
    monkeypatch.setattr(status_report, "report", lambda *_, **__: over.wait())
    status, out, errors = watched.site.run("metrics", "--timeout=2")
    over.set()
    assert (status, errors) == (1, "no settings: no answer within 2 s\n")
    assert values(out)['guest_responsive{domain="db"}'] == 1


def test_the_rules_are_valid_and_fire_as_they_should():
    assert "SUCCESS" in promtool("check", "rules", "--lint-fatal", RULES)
    assert "SUCCESS" in promtool("test", "rules", TOP / "tests/unit/monitor/rules_test.yml")


def test_every_alert_is_tested_and_documented():
    alerts = set(re.findall(r"alert: (\w+)", RULES.read_text()))
    for path in ("tests/unit/monitor/rules_test.yml", "docs/metrics.md"):
        assert set(re.findall(r"VmIopolicy\w+", (TOP / path).read_text())) == alerts


def test_the_rules_and_the_manual_name_the_metrics_that_there_are():
    assert set(re.findall(r"(?<!:)vm_iopolicy_(\w+)", RULES.read_text())) <= NAMES
    assert NAMES <= set(re.findall(r"`(\w+)`", (TOP / "docs/metrics.md").read_text()))


def test_the_dashboard_asks_only_for_metrics_that_there_are():
    (path,) = (TOP / "examples/grafana").glob("*.json")
    panels = json.loads(path.read_text())["panels"]
    queries = " ".join(each["expr"] for panel in panels for each in panel.get("targets", ()))
    names = set(re.findall(r"vm_iopolicy_(\w+?)(?:_sum|_count)?\b", queries))
    assert len(names) > 5 and names <= NAMES


@pytest.mark.parametrize(
    ("action", "stays"), [("upgrade", True), ("remove", False), ("purge", False)]
)
def test_the_timers_file_goes_with_the_package(tmp_path, action, stays):
    unit = (TOP / "debian/vm-iopolicy-metrics.service").read_text()
    ours = tmp_path / re.search(r"--output /(\S+)", unit)[1]
    ours.parent.mkdir(parents=True)
    for path in (ours, other := ours.with_name("apt.prom")):
        path.touch()
    environment = {"DPKG_ROOT": str(tmp_path), "PATH": os.defpath}
    subprocess.run(["sh", TOP / "debian/postrm", action], env=environment, check=True)
    assert (ours.exists(), other.exists()) == (stays, True)


def test_the_timer_starts_no_libvirtd_that_is_stopped(watched, tmp_path, monkeypatch):
    (watched.host.root / "run/libvirtd.pid").unlink()
    opened = []
    monkeypatch.setattr(connection.api, "open", opened.append)
    status, _, errors = watched.site.run("metrics", f"--output={tmp_path}/a.prom")
    assert (status, opened, errors.count("libvirtd is not running")) == (1, [], 1)
    assert values((tmp_path / "a.prom").read_text())['collection_success{part="settings"}'] == 0


@pytest.mark.parametrize(("command", "expected"), [("metrics", 1), ("status --check", 3)])
def test_repeated_reports_ask_no_qemu_while_four_are_stuck(watched, monkeypatch, command, expected):
    for name in ("a", "b", "c", "d", "well"):
        watched.boot(name, "io: {weight: 300}")

    def control(domain):
        return [libvirt.VIR_DOMAIN_CONTROL_OCCUPIED * (domain.name() != "well"), 0, 60_000]

    asked = []
    monkeypatch.setattr(libvirt.virDomain, "controlInfo", control)
    monkeypatch.setattr(libvirt.virDomain, "jobInfo", lambda domain: asked.append(domain) or [0])
    status, out, errors = watched.site.run(*command.split())
    assert (status, asked, watched.asked.total()) == (expected, [], 0)
    assert "the QEMUs of a, b, c, d do not answer" in out + errors


@pytest.mark.parametrize("policy", [None, "io: {weight: 300}"])
@pytest.mark.parametrize("command", ["metrics", "top --once", "status", "doctor", "plan"])
def test_not_even_the_xml_of_a_stalled_qemu_is_asked_for(watched, monkeypatch, command, policy):
    watched.boot("stalled", policy)
    watched.boot("well", "io: {weight: 300}")

    def control(domain):
        return [libvirt.VIR_DOMAIN_CONTROL_OCCUPIED * (domain.name() == "stalled"), 0, 60_000]

    def describe(domain, flags, real=libvirt.virDomain.XMLDesc):
        asked.add(domain.name())
        return real(domain, flags)

    asked = set()
    monkeypatch.setattr(libvirt.virDomain, "controlInfo", control)
    monkeypatch.setattr(libvirt.virDomain, "XMLDesc", describe)
    _, out, errors = watched.site.run(*command.split())
    assert asked == {"well"} and "stalled" in out + errors
