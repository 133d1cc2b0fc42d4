"""Each setting reaches a Xen guest, holds, and goes again."""

import pytest

from tests.lab.harness import observe, xen_observe
from tests.lab.harness.observe import GROUP_SLICE, HOST_WITH_MODEL, cli, configure, states
from tests.lab.harness.xen_observe import OURS, OURS_ON_FILE, backends, loops, wait_for, workers

EVERYTHING = """
group: acme-inc
hugepages: 2M
io: {weight: 400, class: best-effort, priority: 1}
iothreads: {count: 2, cpus: 0}
disks:
  "*": {cache: none, aio: native}
  xvda2: {backing: phy, discard: ignore, read_ahead: 0, limit: {iops: 40}, burst: {iops: 80}}
  xvdb: {backing: tap, limit: {write_iops: 30}}
  xvdc: {backing: loop, limit: {read_bandwidth: 1MB/s}}
network:
  br0: {egress: 2Mbit/s, ingress: 3Mbit/s}
"""
# The guest counts TCP's payload, and a rate counts whole frames.
PAYLOAD = 1448 / 1514
QOS = "(ovs-vsctl list qos; ovs-vsctl list queue) | sort"
NOT_ON_XEN = ("hugepages", "iothreads.count", "io.priority", ".aio", ".burst")


@pytest.mark.smoke
@pytest.mark.release
@pytest.mark.debian12
def test_a_plain_xl_create_has_every_setting(xen):
    files = [xen.disk("xvdb", "file"), xen.disk("xvdc", "file", spec="tap:aio:{path},{vdev},w")]
    guest = xen.guest("db1", "randread", disks=["xvda2", *files], nics=1)
    configure(
        xen, db1=EVERYTHING, settings=HOST_WITH_MODEL, **{"group_acme-inc": "io: {weight: 7}"}
    )
    guest.start()
    wait_for(guest, weight=400, io_class="best-effort: prio 1")

    group = GROUP_SLICE.format(r"acme\x2dinc")
    found = workers(guest)
    assert {name: each.limit for name, each in found.items()} == {
        "xvda2-0": "riops=40 wiops=40",
        "qemu": "wiops=30",
        "xvdc-0": "rbps=1000000",
    }
    assert all(f"/sys/fs/cgroup{each.cgroup}".startswith(group) for each in found.values())
    assert observe.weight(xen, group) == {"default": 7} and observe.iocost_is_on(xen)
    lv, tap, loop = (backends(guest)[vdev] for vdev in ("xvda2", "xvdb", "xvdc"))
    assert (lv["kind"], lv["discard-enable"]) == ("vbd", "0")
    assert (
        xen.run(["readlink", "-f", guest.disks[0].path]).stdout.strip()
        == lv["physical-device-path"]
    )
    assert (tap["kind"], tap["state"]) == ("qdisk", "4")
    assert set(xen_observe.opened_direct(guest, files[0].path)) == {True}
    assert loop["physical-device"].startswith("7:") and loops(xen) == {files[1].path: True}
    assert observe.read_ahead(xen, guest.disks[0].path) == 0
    shaped = xen_observe.shaping(guest)
    assert "tbf" in shaped and "rate 3Mbit" in shaped and "rate 2Mbit" in shaped
    for key, state in states(guest).items():
        lacking = key.endswith(NOT_ON_XEN)
        assert state == ("not-applicable" if lacking else "enforced"), key

    xen.remove_policy("db1")
    assert xen.read(guest.config_path) == guest.config
    assert xen_observe.remains(xen)[0] == "domain db1" and len(xen_observe.remains(xen)) == 2
    assert {each.io_class for each in workers(guest).values()} == {"none: prio 0"}
    assert set(xen_observe.opened_direct(guest, files[0].path)) == {False}
    assert loops(xen) == {files[1].path: False} and "rate" not in xen_observe.shaping(guest)
    assert "xl ignores tap:aio:" in cli(xen, "render", guest.config_path).stderr
    assert guest.wait_for_progress().errors == 0


@pytest.mark.parametrize("backing", [pytest.param("phy", marks=pytest.mark.release), "loop", "tap"])
def test_an_iops_limit_holds_on_each_backing(xen, figures, backing):
    disk = "xvda2" if backing == "phy" else xen.disk("xvda2", "file")
    guest = xen.guest("limited", "randread", disks=[disk], vcpus=2, flows=2)
    configure(xen, limited=f"disks: {{xvda2: {{backing: {backing}, limit: {{iops: 40}}}}}}")
    guest.start()
    wait_for(guest, limit="riops=40 wiops=40")
    assert len(workers(guest)) == (1 if backing == "tap" else 2)
    for workload in ("randread", "randwrite"):
        guest.work(workload, depth=2, flows=2)
        found = xen.measure([guest], 15, settle=2)
        figures(f"{workload}, limit 40", found.iops)
        assert found.iops == pytest.approx(40, rel=0.05)
    assert set(states(guest).values()) == {"enforced"}


@pytest.mark.parametrize(
    "switch", [pytest.param(False, marks=pytest.mark.release), True], ids=["bridge", "open-vswitch"]
)
def test_network_rates_hold_over_several_queues(xen, figures, switch):
    nic = "vifname=wide0"
    if switch:
        xen.run("""
            systemctl start openvswitch-switch
            ovs-vsctl --may-exist add-br ovs0
            ip link add up0 type veth peer name up1 || true
            ip link set up0 master br0 up; ip link set up1 up
            ovs-vsctl --may-exist add-port ovs0 up1
        """)
        nic += ",bridge=ovs0,script=vif-iopolicy"
        records = xen.run(QOS).stdout
    try:
        guest = xen.guest("wide", nics=[nic], vcpus=2)
        configure(xen, wide="network: {'*': {egress: 2Mbit/s, ingress: 3Mbit/s}}")
        xen.run(["xl", "create", "-p", guest.config_path])
        assert "rate 2Mbit" in xen_observe.shaping(guest, "wide0")
        guest.xl("unpause")
        guest.progress(timeout=120)
        queues = f"/local/domain/{guest.domid()}/device/vif/0/multi-queue-num-queues"
        assert xen.run(["xenstore-read", queues]).stdout == "2\n"
        for workload, field, bits in ("send", "sent_bps", 2e6), ("receive", "received_bps", 3e6):
            guest.work(workload, flows=6)
            guest.wait_for_progress()
            rate = 8 * getattr(xen.measure([guest], 30, settle=8)[guest.name], field)
            figures(f"{workload}, payload as % of the rate", 100 * rate / bits)
            assert rate == pytest.approx(bits * PAYLOAD, rel=0.05)
        assert set(states(guest).values()) == {"enforced"}
        configure(xen, wide="network: {'*': {ingress: 5Mbit/s}}")
        shaped = xen_observe.shaping(guest, "wide0")
        assert "rate 5Mbit" in shaped and "police" not in shaped
        guest.destroy()
        if switch:
            xen.wait_until(lambda: xen.run(QOS).stdout == records, "the QoS records to go", 30)
    finally:
        if switch:
            xen.run("ovs-vsctl del-br ovs0; ip link del up0; systemctl stop openvswitch-switch")


def test_pygrub_and_concurrent_disks_pass_through_our_block_script(xen):
    disks = [xen.disk("xvda2", spec=OURS)]
    disks += [xen.disk(vdev, "file", spec=OURS_ON_FILE) for vdev in ("xvdb", "xvdc", "xvdd")]
    guest = xen.guest("grubby", "randread", disks=disks, pygrub=True)
    configure(xen, grubby="disks: {'*': {backing: auto, limit: {iops: 50}}}")
    with xen.unthrottled():
        xen.run(["xl", "create", "-p", guest.config_path])
    assert loops(xen) == {disk.path: True for disk in disks[1:]}
    assert xen.run("cat /sys/fs/cgroup/machine.slice/xen-*/*/io.max").stdout.count("riops=50") == 4
    guest.xl("unpause")
    assert guest.wait_for_progress().errors == 0
    wait_for(guest, limit="riops=50 wiops=50")
    guest.destroy()
    xen_observe.wait_until_clean(xen)


def test_an_hvm_guests_qemu_is_adopted_before_it_runs(xen):
    guest = xen.guest("emulated", disks=["xvda"], type="hvm", nics=1)
    policy = (
        "io: {weight: 300}\ndisks: {xvda: {limit: {iops: 30}}}\nnetwork: {net0: {ingress: 1Mbit/s}}"
    )
    configure(xen, emulated=policy, settings=HOST_WITH_MODEL)
    xen.run(["xl", "create", "-p", guest.config_path])
    assert workers(guest)["qemu"][1:3] == (300, "riops=30 wiops=30")
    for device in (f"vif{guest.domid()}.0", f"vif{guest.domid()}.0-emu"):
        assert "rate 1Mbit" in xen_observe.shaping(guest, device)
    assert set(states(guest).values()) == {"enforced"}
    guest.destroy()
    xen_observe.wait_until_clean(xen)


def test_threads_are_pinned_and_a_user_process_is_left_alone(lab, shared_host):
    shared_host.end()
    xen = lab.xen_host(cpus=2)
    xen.install()
    guest = xen.guest("pinned", "randread", disks=["xvda2", xen.disk("xvdb", "file")])
    configure(xen, pinned="iothreads: {cpus: 1}\ndisks: {xvdb: {backing: tap}}")
    guest.start()
    wait_for(guest, cpus="1")
    name = f"/run/{guest.domid()}.xvda2-1"
    xen.run(f"cp /bin/sleep {name}; systemd-run --unit=namesake --uid=nobody {name} 600")
    configure(xen, pinned="iothreads: {cpus: 0}")
    wait_for(guest, cpus="0")
    namesake = "grep Cpus_allowed_list /proc/$(systemctl show -P MainPID namesake)/status"
    assert xen.run(namesake).stdout.split()[1] == "0-1"
    xen.remove_policy("pinned")
    wait_for(guest, cpus="0-1")
    assert guest.wait_for_progress().errors == 0


def test_libvirts_libxl_domains_get_their_policy(xen):
    guest = xen.guest("managed", "randread", nics=1)
    xen.run("systemctl start libvirtd")
    virsh = ["virsh", "--connect", "xen:///system"]
    xml = xen.run([*virsh, "domxml-from-native", "xen-xl", guest.config_path]).stdout
    xen.run(["rm", guest.config_path])
    xen.run([*virsh, "define", "/dev/stdin"], stdin=xml)

    configure(xen, managed="strict: true\nio: {weight: 300}", settings="steering: off")
    refusal = xen.run([*virsh, "start", "managed"], check=False)
    assert refusal.returncode and "vm-iopolicy calibrate vdb" in refusal.stderr
    xen_observe.wait_until_clean(xen)

    policy = "strict: true\nio: {weight: 300}\nnetwork: {br0: {egress: 1Mbit/s}}"
    configure(xen, managed=policy, settings=HOST_WITH_MODEL)
    xen.run([*virsh, "start", "managed"])
    guest.wait_for_progress()
    wait_for(guest, weight=300)
    assert "rate 1Mbit" in xen_observe.shaping(guest)
    assert set(states(guest).values()) == {"enforced"}
    xen.run([*virsh, "destroy", "managed"])
    xen_observe.wait_until_clean(xen)


@pytest.mark.parametrize("backing", ["loop", "tap"])
def test_a_write_limit_holds_behind_dom0s_cache_and_direct_io_can_follow(xen, figures, backing):
    guest = xen.guest("cached", disks=[xen.disk(backing="file")])
    policy = "disks: {xvda2: {backing: %s, cache: %s, limit: {write_bandwidth: 4MB/s}}}"
    configure(xen, cached=policy % (backing, "writeback"))
    with xen.unthrottled():
        guest.start()
        wait_for(guest, limit="wbps=4000000")
        guest.work("write")
        written = "awk '{ print $7 * 512 }' /sys/block/vdb/stat; cut -d' ' -f1 /proc/uptime"
        flushing = f"timeout 20 sh -c 'while :; do sync {guest.disks[0].path}; done' || true"
        first, began, last, ended = map(
            float, xen.run(f"sync; {written}; {flushing}; {written}").stdout.split()
        )
        figures("to the disk under a limit of 4, MB/s", (last - first) / (ended - began) / 1e6)
        assert 1e6 < (last - first) / (ended - began) < 4.2e6
        xen.run(["sleep", 40 if backing == "tap" else 0])  # Until QEMU has not just started.
        configure(xen, cached=policy % (backing, "none"))
        if backing == "tap":
            assert states(guest)["disks.xvda2.cache"] == "pending"
            guest.work("randread")
            xen.run("sync; vm-iopolicy apply")
        is_direct = [*loops(xen).values(), *xen_observe.opened_direct(guest, guest.disks[0].path)]
        assert is_direct == [True] and guest.wait_for_progress().errors == 0
