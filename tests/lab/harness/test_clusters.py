"""The lab's clusters, their links and the journal workload."""

import time

import pytest

from tests.lab.harness.storage import Audit

SSH = ["ssh", "-o", "BatchMode=yes", "-o", "StrictHostKeyChecking=yes"]
MODULES = [
    *("configfs", "target_core_mod", "target_core_iblock", "iscsi_target_mod", "iscsi_tcp"),
    *("dm-mirror", "dm-flakey", "dm-delay", "dm-thin-pool"),
]
INITIATOR = "/etc/iscsi/initiatorname.iscsi"


def reaches(host, other) -> bool:
    command = ["nc", "-z", "-w", "3", other.name, "22"]
    return not host.run(command, check=False).returncode


def stop_journal(guest, *devices):
    for device in devices:
        guest.work("idle", device)
    return guest.progress().devices


def test_hosts_differ_and_know_each_other(cluster, storage_server):
    hosts = [*cluster, storage_server]
    for host in hosts:
        host.run(["modprobe", "--all", *MODULES])
        for other in set(hosts) - {host}:
            assert host.run([*SSH, f"root@{other.name}", "hostname"]).stdout.strip() == other.name
    for command in (["cat", INITIATOR], ["vgs", "--options=vg_uuid", "lab"]):
        assert len({host.run(command).stdout for host in hosts}) == 3


def test_a_link_carries_bulk_traffic_without_loss(cluster, figures):
    first, second = cluster
    retransmitted = "nstat --ignore --zeros --noupdate TcpRetransSegs | awk '/Tcp/ { print $2 }'"
    before, start = int(first.run(retransmitted).stdout), time.monotonic()
    first.run(f"dd if=/dev/zero bs=1M count=256 | nc -N {second.name} 9")
    figures("MB/s", (256 << 20) / 1e6 / (time.monotonic() - start))
    assert int(first.run(retransmitted).stdout) - before < 100


def test_a_cut_outlasts_a_power_cut(cluster, storage_server):
    first, second = cluster
    name = storage_server.read(INITIATOR)
    with first.link_cut(storage_server):
        assert not reaches(first, storage_server)
        assert reaches(second, storage_server)
        storage_server.write(INITIATOR, f"{name}# kept\n")
        storage_server.run(["sync"])
        storage_server.stop()
        assert reaches(first, second)
        storage_server.power_on()
        assert not reaches(storage_server, first)
        assert storage_server.read("/sys/class/net/eth1/carrier") == "0\n"
    first.wait_until(lambda: reaches(first, storage_server), "the link")
    assert storage_server.read(INITIATOR) == f"{name}# kept\n"


def test_an_audit_finds_zeroed_and_stale_blocks(cluster):
    host = cluster[0]
    # So small that the journal goes round it.
    disk = host.disk("vda", size=4)
    blocks, stride = 1024, 633
    host.stamp(disk.source)
    assert host.audit(disk.source) == Audit(0, [])
    guest = host.guest("writer", disks=[disk]).start()
    guest.work("journal")
    host.wait_until(lambda: guest.progress().requests > blocks, "a whole lap", 240)
    written = stop_journal(guest, "vda")["vda"].requests
    assert host.audit(disk.source) == Audit(written, [])
    host.run(["dd", f"if={disk.source}", "of=/tmp/earlier", "bs=1M", "iflag=direct"])

    guest.destroy()
    guest.start().work("journal")
    host.wait_until(lambda: guest.progress().requests > written + 20, "more writes")
    later = stop_journal(guest, "vda")["vda"]
    assert later.bytes == 4096 * (later.requests - written)
    assert host.audit(disk.source) == Audit(later.requests, [])

    stale, zeroed = ((written + step) * stride % blocks for step in (1, 2))
    one_block = ["dd", f"of={disk.source}", "bs=4096", "count=1", "oflag=direct"]
    host.run([*one_block, "if=/tmp/earlier", f"skip={stale}", f"seek={stale}"])
    host.run([*one_block, "if=/dev/zero", f"seek={zeroed}"])
    assert set(host.audit(disk.source).bad) == {
        f"block {stale} holds write {written + 1 - blocks}, not {written + 1}",
        f"block {zeroed} has a bad checksum",
    }


def test_journals_go_on_through_a_migration_with_the_disks(cluster, figures):
    source, destination = cluster
    disks = [source.disk(target, name=f"disk-{target}") for target in ("vda", "vdb")]
    guest = source.guest("mover", disks=disks).start()
    for disk in disks:
        destination.disk(disk.target, name=f"disk-{disk.target}")
        source.stamp(disk.source)
        guest.work("journal", disk.target)
    before, start = guest.wait_for_progress(), time.monotonic()
    guest.migrate(destination, "--copy-storage-all")
    figures("seconds", time.monotonic() - start)
    after = guest.wait_for_progress()
    assert (after.boot, after.errors) == (before.boot, 0)
    counters = stop_journal(guest, "vda", "vdb")
    figures("counters", counters)
    for disk in disks:
        assert destination.audit(disk.source) == Audit(counters[disk.target].requests, [])


def test_a_pvh_guest_migrates(xen_cluster, figures):
    source, destination = xen_cluster
    guest = source.guest("mover", disks=[], type="pvh").start()
    before, start = guest.progress(), time.monotonic()
    guest.migrate(destination)
    figures("seconds", time.monotonic() - start)
    assert guest.progress().boot == before.boot


@pytest.mark.parametrize("kind", ["pv", "pvh"])
def test_a_xen_guest_writes_a_journal(xen_cluster, kind):
    host = xen_cluster[0]
    guest = host.guest("writer", type=kind).start()
    host.stamp(guest.disks[0].path)
    guest.work("journal")
    guest.wait_for_progress()
    written = stop_journal(guest, "xvda2")["xvda2"].requests
    assert host.audit(guest.disks[0].path) == Audit(written, [])
