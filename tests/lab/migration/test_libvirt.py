"""Live migration with local disks, under libvirt."""

import json
import time

import pytest

from tests.lab.harness import migration, observe
from tests.lab.harness.domain import Disk
from tests.lab.harness.guest_storage import shared_folder, two_tier
from tests.lab.harness.migration import VIA, WritingGuest
from tests.lab.harness.observe import cli, configure

LIMITED = "profile: steady\ndisks: {'*': {limit: {iops: 70}}}"


def there_and_back(writer, figures, *flags):
    """The policy is only on the first host, so it travels, and then finds its own files again."""
    home, guest = writer.host, writer.guest
    home.write("/etc/vm-iopolicy/profiles.d/steady.yaml", "disks: {'*': {discard: unmap}}")
    configure(home, mover=LIMITED)
    guest.virsh("autostart")
    writer.start()
    for way in ("there", "back"):
        result = writer.migrate(*flags)
        figures(way, {key: result[key] for key in ("seconds", "downtime", "steps", "warnings")})
        assert {each["iops"] for each in observe.drives(guest).values()} == {70}
        now = writer.check()
        figures("writes, and the longest in ms", (now.requests, now.devices["vda"].longest_ms))
        writer.check_tidy()
        assert set(observe.states(guest).values()) == {"enforced"}
        assert guest.host.run(["virsh", "list", "--autostart", "--name"]).stdout.split() == [
            "mover"
        ]
        files = json.loads(cli(guest.host, "explain", "--json", "mover").stdout)["files"]
        assert {each.startswith("/var/lib/") for each in files} == {way == "there"}
        writer.write()
    assert writer.host is home


@pytest.mark.smoke
@pytest.mark.release
@pytest.mark.debian12
def test_a_writing_guest_arrives_with_its_data_and_its_limit(cluster, figures):
    source, destination = cluster
    configure(source, gold="match: {tag: gold}\ndisks: {vda: {limit: {iops: 70}}}")
    writer = WritingGuest(cluster, size=16)
    cli(source, "tag", "add", "mover", "gold")
    writer.start()
    # A stall of the lab machine must not count as a dead link.
    result = writer.migrate("--link-timeout=120")
    figures("seconds, downtime", (result["seconds"], result["downtime"]))
    assert writer.host is destination
    assert observe.drives(writer.guest)["vda"]["iops"] == 70
    writer.check()
    writer.check_tidy()


@pytest.mark.parametrize(
    "kinds",
    [
        pytest.param(["two-tier"] * 2, marks=pytest.mark.debian12),
        pytest.param(["qcow2"], marks=[pytest.mark.release, pytest.mark.debian12]),
        *([kind] for kind in ("raw", "overlay", "pool", "lv", "thin", "two-tier-thin")),
        pytest.param(["two-tier", "overlay", "lv"], marks=pytest.mark.release),
    ],
    ids="+".join,
)
def test_there_and_back(cluster, figures, kinds):
    there_and_back(WritingGuest(cluster, kinds=kinds), figures)


def test_there_and_back_under_apparmor(cluster, figures):
    there_and_back(WritingGuest(cluster, kinds=["two-tier", "overlay"], confined=True), figures)


@pytest.mark.parametrize(("length", "confined"), [(59, True), (80, False)])
def test_a_guest_with_a_long_name_moves(cluster, length, confined):
    writer = WritingGuest(cluster, "mover".ljust(length, "x"), ["qcow2"], confined=confined)
    writer.start().migrate()
    writer.check()
    writer.check_tidy()


@pytest.mark.parametrize("kinds", [["shared"], ["shared", "qcow2"]], ids="+".join)
def test_there_and_back_with_shared_storage(cluster, figures, kinds):
    with shared_folder(cluster):
        writer = WritingGuest(cluster, kinds=kinds)
        inode = ["stat", "--format=%i", writer.paths["vda"]]
        before = cluster[0].run(inode).stdout
        there_and_back(writer, figures)
        assert cluster[0].run(inode).stdout == before


@pytest.mark.release
def test_there_and_back_through_a_third_machine(cluster, storage_server, figures):
    migration.export_lun(storage_server, cluster)
    there_and_back(WritingGuest(cluster, kinds=["two-tier"] * 2), figures, *VIA)
    storage_server.run(["cmp", "--bytes=512M", migration.LUN, "/dev/zero"])
    for host in cluster:
        assert migration.PASSWORD not in host.run("journalctl --all --output=export").stdout


def test_a_destination_keeps_its_own_policy_and_the_source_its_copy(cluster):
    source, destination = cluster
    configure(source, mover="disks: {vda: {limit: {iops: 70}}}")
    configure(destination, mover="disks: {vda: {limit: {iops: 50}}}")
    writer = WritingGuest(cluster).start()
    result = writer.migrate("--keep-source")
    assert "has a different policy" in result["warnings"][0]
    assert observe.drives(writer.guest)["vda"]["iops"] == 50
    writer.check()
    (old,) = json.loads(cli(source, "volume", "list", "--json").stdout)["volumes"]
    assert [old["outer"]] == result["kept"] and (old["domain"], old["state"]) == ("mover", "old")
    cli(source, "volume", "remove", "mover", "--old", "--yes")
    writer.check_tidy()


def test_all_guests_leave_and_a_second_run_finds_none(cluster):
    source, destination = cluster
    running = WritingGuest(cluster, "one", kinds=["lv"]).start()
    stopped = WritingGuest(cluster, "two")
    destination.run(
        "lvcreate --yes --name=filler --extents=100%FREE lab; lvreduce -f -L-48m lab/filler"
    )
    assert "cannot take all" in cli(source, "migrate", "--all", "host2", expect=1).stderr
    destination.run(["lvremove", "--yes", "lab/filler"])
    cli(source, "migrate", "--all", "--parallel=2", "host2")
    running.guest.host = stopped.guest.host = destination
    running.check()
    assert destination.audit(stopped.paths["vda"]).bad == []
    assert stopped.guest.state() == "shut off"
    running.check_tidy()
    assert "no guests" in cli(source, "migrate", "--all", "host2").stdout


def test_preflight_lists_every_reason_and_changes_nothing(cluster, storage_server):
    source, destination = cluster
    migration.export_lun(storage_server, cluster)
    storage_server.run(["mkswap", migration.LUN], check=False)
    storage_server.run(f"echo data | dd of={migration.LUN} bs=1M seek=2 conv=fsync")
    volume = two_tier(source, "mover", "vda", 32)
    cached = Disk("vda", volume, "cache='writeback'")
    source.run("ip link add br9 type bridge; lvcreate -s -L8m -n snap lab/vm-mover", check=False)
    nic = "<interface type='bridge'><source bridge='br9'/><model type='virtio'/></interface>"
    guest = source.guest("mover", disks=[cached, source.disk("vdb")], devices=nic)
    guest.virsh("start", "--paused")
    strict = "strict: true\nio: {weight: 300}\nhugepages: 2M"
    configure(destination, mover=strict, settings="steering: off")
    cli(source, "override", "mover", "disks.vda.limit.iops=50", "--for=1h")
    destination.run(["lvcreate", "--yes", "--name=filler", "--extents=100%FREE", "lab"])
    name = "/etc/iscsi/initiatorname.iscsi"
    own, before = destination.read(name), migration.on_each(cluster, migration.guest_data)
    destination.write(name, source.read(name))
    try:
        said = cli(source, "migrate", "--dry-run", *VIA, "mover", "host2", expect=1).stdout
        refusal = cli(source, "migrate", *VIA, "mover", "host2", expect=1).stderr
    finally:
        destination.write(name, own)
        cli(source, "override", "--end", "mover")
    assert "its override stays on this host: disks.vda.limit.iops=50" in said
    for reason in (
        *(
            "uses writeback",
            "outside the two-tier volume",
            "the snapshot snap",
            "the LUN holds data",
        ),
        *(
            "bridge br9 is missing",
            "lab has 0 KiB free",
            "iSCSI initiator name",
            "policy is strict",
        ),
    ):
        assert reason in said and reason in refusal
    assert migration.on_each(cluster, migration.guest_data) == before
    assert migration.on_each(cluster, migration.leftovers) == [[], []]


def test_a_shared_disk_is_refused_and_a_late_snapshot_is_kept(cluster):
    source = cluster[0]
    writer = WritingGuest(cluster).start()
    twin = source.guest("twin", disks=[Disk("vda", writer.paths["vda"])])
    assert "also a disk of twin" in cli(source, "migrate", "mover", "host2", expect=1).stderr
    twin.virsh("undefine")
    script = """
        vm-iopolicy migrate --json mover host2 >/run/said &
        until grep -qs '"handover"' /run/vm-iopolicy/events/mover; do sleep 0.3; done
        lvcreate --snapshot --size=8m --name=late lab/vm-mover >&2
        wait $!; cat /run/said
    """
    (result,) = json.loads(source.run(f"rm -f /run/vm-iopolicy/events/*; {script}").stdout)[
        "migrations"
    ]
    assert result["outcome"] == "moved"
    assert {"late", result["kept"][0].removeprefix("lab/")} <= set(migration.guest_data(source))
    writer.guest.host = cluster[1]
    writer.check()


def test_an_unknown_host_key_is_refused(cluster):
    source = cluster[0]
    WritingGuest(cluster)
    source.run("grep -q stranger /etc/hosts || echo 192.0.2.2 stranger >>/etc/hosts")
    said = cli(source, "migrate", "mover", "stranger", expect=1).stderr
    assert "Host key verification failed" in said


def test_a_bandwidth_holds_and_ctrl_c_leaves_the_copy_running(cluster, figures):
    source = cluster[0]
    writer = WritingGuest(cluster, size=256).start()
    script = """
        env --default-signal=INT vm-iopolicy migrate --bandwidth 4MB/s mover host2 2>/run/said &
        until grep -q 'MB/s' /run/said; do sleep 1; done
        kill -INT $!; wait $! || echo $?; cat /run/said
    """
    said = source.run(script).stdout
    assert said.startswith("130") and "migrate --resume mover" in said and " left" in said
    (unresolved,) = json.loads(cli(source, "status", "--json").stdout)["migrations"]
    assert (unresolved["peer"], unresolved["running"]) == ("host2", True)

    def copied():
        return time.monotonic(), int(source.read("/sys/class/net/eth1/statistics/tx_bytes"))

    time.sleep(10)
    then, before = copied()
    time.sleep(30)
    now, after = copied()
    figures("MB/s under a bandwidth of 4", rate := (after - before) / (now - then) / 1e6)
    aborted = json.loads(cli(source, "migrate", "--abort", "--json", "mover").stdout)
    assert aborted["migrations"][0]["outcome"] == "stayed"
    writer.check()
    writer.check_tidy()
    assert rate == pytest.approx(4, rel=0.2)
