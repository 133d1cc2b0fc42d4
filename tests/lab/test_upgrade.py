"""Upgrades from the real package of release 0.4.0, and migrations between the two releases."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.json_facts import facts
from tests.lab.harness import debs, observe
from tests.lab.harness.errors import CommandError
from tests.lab.harness.migration import WritingGuest, on_each
from tests.lab.harness.observe import HOST_WITH_MODEL, cli, configure
from tests.lab.migration import crashes

CODE = "/usr/lib/python3/dist-packages/vm_iopolicy"
OLD = "0.4.0"
POLICY = """
io: {weight: 300, class: best-effort, priority: 2}
disks:
  "*": {discard: unmap, read_ahead: 512K}
  vda: {limit: {iops: 70}}
"""
SETTINGS = {"weight": 300, "iocost": True, "iops": [70, 0], "discard": ["unmap", "unmap"]}


@pytest.fixture
def old_cluster(lab, shared_host):
    """Two new hosts that have release 0.4.0."""
    package = debs.released(OLD)
    shared_host.end()
    hosts = lab.cluster()
    on_each(hosts, lambda host: host.install(package))
    on_each(hosts, lambda host: configure(host, settings=HOST_WITH_MODEL))
    assert on_each(hosts, is_old) == [True, True]
    return hosts


def is_old(host):
    return OLD in cli(host, "--version").stdout


def settings_in_force(guest):
    """Read the settings from the kernel and from QEMU, without the product."""
    return {
        "weight": observe.weight(guest.host, guest.cgroup())["default"],
        "iocost": observe.iocost_is_on(guest.host),
        "iops": [drive["iops"] for drive in observe.drives(guest).values()],
        "discard": [observe.argument(guest, filename=d.source)["discard"] for d in guest.disks],
    }


def check_health(host):
    report = json.loads(cli(host, "status", "--json").stdout)
    assert report["service_running"] and report["governor_trouble"] is None
    for field in ("problems", "failures", "refused", "leftovers", "migrations"):
        assert report[field] == [], field
    # dpkg leaves the folder of a package that has moved if there is byte code in it.
    listed = host.run(["dpkg-query", "--listfiles", "vm-iopolicy"]).stdout.splitlines()
    assert set(host.run(f"find {CODE} -type d ! -name __pycache__").stdout.split()) <= set(listed)
    assert host.run("systemctl show -P NRestarts vm-iopolicy").stdout == "0\n"
    assert "Traceback" not in host.run(["journalctl", "--unit=vm-iopolicy*"]).stdout


def json_fields(writer):
    """Return the facts of the JSON that `volume` and `migrate --dry-run` print on its host."""
    commands = [
        ("migrate", "--dry-run", writer.name, writer.other.name),
        ("volume", "create", "spare", "root", "4M", "--vg", "lab"),
        ("volume", "grow", "spare", "root", "8M"),
        ("volume", "list"),
        ("volume", "remove", "spare", "root", "--yes"),
    ]
    return {
        f"{' '.join(command[:2])}: {fact}"
        for command in commands
        for fact in facts(json.loads(cli(writer.host, *command, "--json").stdout))
    }


def migrate_and_check(writer):
    result = writer.migrate()
    assert result["outcome"] == "moved"
    assert settings_in_force(writer.guest) == SETTINGS
    writer.check()
    writer.check_tidy()
    writer.write()
    return result


@pytest.mark.release
def test_a_guest_survives_the_upgrade_and_migrates_between_the_releases(old_cluster, figures):
    upgraded, old = old_cluster
    writer = WritingGuest(old_cluster, kinds=["two-tier"] * 2, size=16)
    guest = writer.guest
    definition, untouched = guest.dumpxml(inactive=True), observe.host_state(upgraded)
    configure(upgraded, mover=POLICY)
    writer.start()
    assert settings_in_force(guest) == SETTINGS
    old_fields = json_fields(writer)

    with upgraded.policy_change():
        upgraded.install()
    assert not is_old(upgraded)
    assert settings_in_force(guest) == SETTINGS
    assert observe.read_ahead(upgraded, writer.paths["vda"]) == 512
    assert set(observe.states(guest).values()) <= {"enforced", "not-applicable"}
    check_health(upgraded)
    writer.check()
    writer.write()
    assert old_fields - json_fields(writer) == set()

    # Only the records of 0.4.0 say what the original values were.
    cli(upgraded, "revert")
    assert guest.dumpxml(inactive=True) == definition
    assert observe.host_state(upgraded) == untouched
    assert observe.io_classes(guest) == {"none: prio 0"}
    # QEMU keeps its discard mode until the guest stops.
    assert settings_in_force(guest) == SETTINGS | {"weight": 100, "iocost": False, "iops": [0, 0]}
    cli(upgraded, "apply")
    assert settings_in_force(guest) == SETTINGS

    from_new = migrate_and_check(writer)
    assert writer.host is old
    from_old = migrate_and_check(writer)
    figures("seconds to 0.4.0 and back", (from_new["seconds"], from_old["seconds"]))
    assert facts(from_old) - facts(from_new) == set()
    check_health(upgraded)
    assert observe.status(old)["service_running"]


def check_that_an_upgrade_is_refused(host):
    with pytest.raises(CommandError, match="not upgraded"):
        host.install(VM_IOPOLICY_UPGRADE_WAIT="0")
    assert is_old(host)
    # Lab hosts do not install the documentation in /usr/share.
    differences = host.run(["dpkg", "--verify", "vm-iopolicy"]).stdout.splitlines()
    assert [line for line in differences if not re.match("missing +/usr/share/", line)] == []
    assert host.run(["systemctl", "is-active", "vm-iopolicy"]).stdout == "active\n"


@pytest.mark.release
def test_upgrades_of_the_source_and_the_destination_wait_for_a_running_migration(old_cluster):
    writer = WritingGuest(old_cluster, kinds=["two-tier"] * 2, size=16)
    configure(writer.host, mover=POLICY)
    writer.start()
    # At an early step, the worker and its peer have not yet imported all that they need.
    cgroup = crashes.freeze_at(writer, "extend")
    on_each(old_cluster, check_that_an_upgrade_is_refused)

    with ThreadPoolExecutor() as pool:
        upgrades = [pool.submit(host.install) for host in old_cluster]
        try:
            for host in old_cluster:
                host.wait_until(["pgrep", "--full", "[p]reinst upgrade"], timeout=300)
        finally:
            result = crashes.finish(writer, cgroup)
        for upgrade in upgrades:
            upgrade.result()

    assert (result["outcome"], result["status"]) == ("moved", 0), result
    assert on_each(old_cluster, is_old) == [False, False]
    assert settings_in_force(writer.guest) == SETTINGS
    writer.check()
    writer.check_tidy()
    on_each(old_cluster, check_health)
