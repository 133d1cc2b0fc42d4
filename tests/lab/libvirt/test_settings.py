"""Each setting reaches the kernel and QEMU, and is undone when its file is deleted."""

import pytest

from tests.lab.harness import observe
from tests.lab.harness.observe import GROUP_SLICE, HOST_WITH_MODEL, cli, configure

EVERYTHING = """
group: acme
io: {weight: 400, class: best-effort, priority: 2}
iothreads: {count: 2, cpus: 0}
hugepages: 2M
disks:
  "*": {cache: none, aio: native, discard: unmap, read_ahead: 512K, backing: phy}
  vda:
    limit: {iops: 30, write_bandwidth: 2MB/s}
  sda:
    limit: {read_iops: 10}
    burst: {read_iops: 20, for: 5s}
network:
  "*": {egress: 8Mbit/s, ingress: 16Mbit/s}
"""


@pytest.mark.smoke
@pytest.mark.release
@pytest.mark.debian12
def test_a_dropped_file_gives_every_setting_and_deleting_it_undoes_them(host, figures):
    disks = [host.disk(target, driver="") for target in ("vda", "sda")]
    guest = host.guest("db1", "randread", disks=disks, nics=1, confined=True)
    definition, untouched = guest.dumpxml(inactive=True), observe.host_state(host)
    assert "libvirtd (enforce)" in host.read("/sys/kernel/security/apparmor/profiles")
    configure(host, db1=EVERYTHING, group_acme="io: {weight: 200}", settings=HOST_WITH_MODEL)

    # Paused, the guest has not made its first request yet.
    guest.virsh("start", "--paused")
    vda, sda = observe.drives(guest).values()
    assert (vda["iops"], vda["bps_wr"]) == (30, 2_000_000)
    assert (sda["iops_rd"], sda["iops_rd_max"], sda["iops_rd_max_length"]) == (10, 20, 3)
    guest.virsh("resume")
    guest.wait_for_progress()

    for disk in disks:
        opened = observe.argument(guest, filename=disk.source)
        assert (opened["aio"], opened["discard"]) == ("native", "unmap")
        assert opened["cache"]["direct"]
        assert observe.read_ahead(host, disk.source) == 512
    assert observe.argument(guest, driver="virtio-blk-pci")["iothread"] == "iothread1"
    assert observe.argument(guest, driver="virtio-scsi-pci")["iothread"] == "iothread2"
    assert observe.iothread_cpus(guest) == ["0", "0"]
    assert observe.io_classes(guest) == {"best-effort: prio 2"}
    assert (observe.pages(host), observe.pages(host, kind="free")) == (80, 0)
    scope = guest.cgroup()
    assert scope.startswith(GROUP_SLICE.format("acme") + "/")
    assert observe.weight(host, scope) == {"default": 400}
    assert observe.weight(host, GROUP_SLICE.format("acme")) == {"default": 200}
    assert observe.iocost_is_on(host)
    to_guest, from_guest = observe.shaping(guest)
    assert "rate 16Mbit" in to_guest and "rate 8Mbit" in from_guest
    limited = host.measure([guest], 8, settle=2)
    figures("limited to 30", limited)
    assert limited.iops == pytest.approx(30, abs=2)
    states = observe.states(guest)
    assert states.pop("io.priority") == "not-applicable"
    assert set(states.values()) == {"enforced"}
    assert observe.applied_changes(host) == []

    before = guest.progress()
    host.remove_policy("db1")
    assert guest.dumpxml(inactive=True) == definition
    assert [drive["iops"] + drive["iops_rd"] for drive in observe.drives(guest).values()] == [0, 0]
    assert observe.weight(host, scope) == {"default": 100}
    assert observe.io_classes(guest) == {"none: prio 0"}
    assert "rate" not in "".join(observe.shaping(guest))
    assert not observe.iocost_is_on(host)
    assert observe.is_same_run(guest, before)
    guest.destroy()
    assert observe.host_state(host) == untouched


def test_an_edit_lands_live_and_the_guests_own_tuning_comes_back(host, figures):
    own = "<iotune><total_iops_sec>70</total_iops_sec></iotune>"
    vnc = "<graphics type='vnc' passwd='s3cret'><listen type='none'/></graphics>"
    guest = host.guest("edited", "randread", disks=[host.disk(extra=own)], nics=1, devices=vnc)
    guest.start()
    host.drop_policy(
        "edited",
        "disks: {vda: {limit: {iops: 10}, burst: {iops: 40, for: 60s}, cache: directsync}}\n"
        "network: {net0: {egress: 8Mbit/s, ingress: 16Mbit/s}}",
    )
    bursting = host.measure([guest], 6, settle=1)
    figures("bursting at 40", bursting)
    assert bursting.iops == pytest.approx(40, abs=3)
    assert observe.states(guest)["disks.vda.cache"] == "pending"
    assert "s3cret" in guest.virsh("dumpxml", "--inactive", "--security-info").stdout
    assert not host.run("grep -rl s3cret /var/lib/vm-iopolicy || true").stdout

    guest.work("idle")
    # On the bridge, since the tap device counts what the guest sends before any is dropped.
    for workload, counter, wanted in (("send", "rx", 1e6), ("receive", "tx", 2e6)):
        guest.work(workload)
        look = f"cat /proc/uptime /sys/class/net/br0/statistics/{counter}_bytes"
        start, _, first, end, _, last = host.run(f"sleep 3; {look}; sleep 8; {look}").stdout.split()
        found = (int(last) - int(first)) / (float(end) - float(start))
        figures(f"{workload}, limited to {wanted:.0f} B/s", found)
        assert 0.5 * wanted < found < 1.15 * wanted
    guest.work("idle", "eth0")

    host.drop_policy("edited", "disks: {vda: {limit: {}}}")
    assert observe.drives(guest)["vda"]["iops"] == 0
    host.remove_policy("edited")
    drive = observe.drives(guest)["vda"]
    assert (drive["iops"], drive.get("iops_max", 0)) == (70, 0)
    assert "iopolicy" not in guest.dumpxml() + guest.dumpxml(inactive=True)


@pytest.mark.release
@pytest.mark.debian12
def test_detect_zeroes_takes_effect_at_the_next_start(host):
    guest, key = host.guest("sparse"), "disks.vda.detect_zeroes"
    definition = guest.dumpxml(inactive=True)

    def mode_after_a_restart():
        guest.destroy()
        guest.virsh("start", "--paused")
        return observe.drives(guest)["vda"]["detect_zeroes"]

    guest.virsh("start", "--paused")
    configure(host, sparse="disks: {vda: {detect_zeroes: unmap}}")
    assert observe.states(guest, expect=3)[key] == "unenforceable"
    assert "detect_zeroes" not in guest.dumpxml(inactive=True)

    configure(host, sparse="disks: {vda: {discard: unmap, detect_zeroes: unmap}}")
    assert observe.states(guest)[key] == "pending"
    assert mode_after_a_restart() == "unmap"
    assert observe.states(guest)[key] == "enforced"

    cli(host, "revert", "sparse")
    assert guest.dumpxml(inactive=True) == definition
    assert mode_after_a_restart() == "off"


@pytest.mark.release
def test_class_ranks_guests_on_mq_deadline(host, figures):
    guests = [host.guest(name) for name in ("urgent", "plain")]
    host.write("/sys/block/vdb/queue/scheduler", "none")
    untouched = observe.host_state(host)
    host.drop_policy("urgent", "io: {class: realtime}")
    host.start_guests(guests)
    assert observe.io_classes(guests[0]) == {"realtime: prio 4"}
    assert "[mq-deadline]" in host.read("/sys/block/vdb/queue/scheduler")
    for guest in guests:
        guest.work("randread", depth=32)
    found = host.measure(guests, 8, settle=2)
    figures("realtime beside no class", found)
    assert found.shares[0] > 80
    host.remove_policy("urgent")
    assert observe.host_state(host) == untouched


@pytest.mark.release
def test_bfq_gets_the_policys_ratio_and_keeps_it(host):
    guest = host.guest("fair")
    untouched = observe.host_state(host)
    disk = host.read("/sys/block/vdb/dev").strip()
    configure(host, fair="io: {weight: 1000}", settings="disks: {/dev/vdb: {controller: bfq}}")
    guest.start()
    host.run(["systemctl", "daemon-reload"])
    assert observe.weight(host, guest.cgroup(), "io.bfq.weight")[disk] == 1000
    assert host.read("/sys/block/vdb/queue/iosched/low_latency").strip() == "0"
    assert observe.states(guest) == {"io.weight": "enforced"}

    configure(host, settings=HOST_WITH_MODEL)
    assert observe.weight(host, guest.cgroup()) == {"default": 1000}
    assert "[bfq]" not in host.read("/sys/block/vdb/queue/scheduler")
    assert observe.states(guest) == {"io.weight": "enforced"}
    guest.destroy()
    assert observe.host_state(host) == untouched


def test_each_storage_layout_is_enforced_or_says_why_not(host):
    image = host.disk("vdb", "file", size=8)
    loop = host.run(["losetup", "--find", "--show", host.disk("vdc", "file", size=8).source])
    host.run("mount -t tmpfs none /mnt; truncate -s 8M /mnt/volatile.img")
    kind = type(image)
    layouts = {
        "on-file": kind("vda", image.source),
        "on-loop": kind("vda", loop.stdout.strip()),
        "on-tmpfs": kind("vda", "/mnt/volatile.img", driver=""),
    }
    guests = {name: host.guest(name, disks=[disk]) for name, disk in layouts.items()}
    policy = 'match: "on-*"\nio: {weight: 300}\ndisks: {vda: {backing: loop}}'
    configure(host, layouts=policy, settings=HOST_WITH_MODEL)
    try:
        for name, weight, backing, status in (
            ("on-file", "enforced", "unenforceable", 3),
            ("on-loop", "enforced", "enforced", 0),
            ("on-tmpfs", "unenforceable", "unenforceable", 3),
        ):
            guest = guests[name].start(wait=False)
            found = observe.states(guest, expect=status)
            assert found == {"io.weight": weight, "disks.vda.backing": backing}
            assert observe.iocost_is_on(host) == (weight == "enforced")
            guest.destroy()
    finally:
        host.run(["losetup", "--detach", loop.stdout.strip()])
        host.run(["umount", "--lazy", "/mnt"])
