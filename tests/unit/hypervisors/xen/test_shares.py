"""Weights, groups, classes and limits: what the kernel holds, and what `status` says of it."""

import pytest

from tests.fakes.xen_host import LIMIT, WEIGHT
from tests.fakes.xl import Disk
from vm_iopolicy.host import kernel_files

ACME, BIG_CORP = "/machine.slice/machine-acme.slice", r"/machine.slice/machine-big\x2dcorp.slice"


def running(site, policy, *disks, **options):
    site.policy(policy)
    domain = site.create(*disks, **options)
    site.apply()
    return domain


def test_a_guest_changes_group_while_it_runs(site):
    site.file("groups.d/acme.yaml", "io: {weight: 200}\n")
    site.file("groups.d/big-corp.yaml", "io: {weight: 50}\n")
    site.policy("group: acme\n", "web")
    web, db = site.create(name="web", domid=8), site.create(rings=2)
    for group, cgroup in [("acme", ACME), ("big-corp", BIG_CORP), ("null", "/machine.slice")]:
        site.policy(f"group: {group}\n{WEIGHT}{LIMIT}")
        site.apply()
        assert [name for name in site.host.controllers if name.endswith("xen-7")] == [db.cgroup()]
        assert db.cgroup() == f"{cgroup}/xen-7"
        assert (db.weight(), db.limit("dm-0")) == (400, {"riops": 500})
        assert site.host.weight(cgroup) == {ACME: 200, BIG_CORP: 50}.get(cgroup, 100)
        assert (web.cgroup(), site.host.weight(ACME)) == (f"{ACME}/xen-8", 200)
        assert set(site.states().values()) == {"enforced"}
    db.destroy()
    web.destroy()
    assert site.leftovers() == []


def test_plan_divides_a_disk_among_groups_and_guests_without_a_policy(site):
    site.file("groups.d/acme.yaml", "io: {weight: 300}\n")
    for domid, name in enumerate(("a", "b", "plain"), 1):
        site.create(name=name, domid=domid)
    site.policy("group: acme\nio: {weight: 200}\n", "a")
    site.policy("group: acme\n", "b")
    report = site.report("plan")
    (disk,) = report["shares"]
    assert {g["domain"]: g["percent"] for g in disk["guests"]} == {"a": 50, "b": 25, "plain": 25}
    assert "iocost on sda" in " ".join(report["host_effects"])
    assert site.host.traces() == []


def test_the_commands_adopt_and_free_other_guests_without_the_service(site):
    plain, db = site.create(name="a-plain", domid=1), site.create()
    site.policy(WEIGHT)
    site.apply("db")
    assert (db.weight(), plain.weight()) == (400, 100)
    assert site.run("revert", "db")[0] == 0
    assert site.host.traces() == []


def test_a_disk_without_a_model_or_steering_has_no_weights_and_adopts_no_other_guest(site):
    site.file("host.yaml", "steering: off")
    site.host.drive("sdb")
    volume = site.add_volume("dm-1", "sdb")
    plain = site.create(Disk(volume), name="plain", domid=1)
    running(site, WEIGHT, Disk(volume))
    assert site.findings()["io.weight"][0] == "unenforceable"
    assert "calibrate sdb" in site.findings()["io.weight"][1]
    assert plain.cgroups() == {""}


def test_weights_on_bfq(site):
    site.file("host.yaml", f"disks: {{{site.host.node('sda')}: {{controller: bfq}}}}\n")
    db = running(site, WEIGHT)
    lines = kernel_files.read(f"/sys/fs/cgroup{db.cgroup()}/io.bfq.weight").splitlines()
    assert f"{site.sda.number} 400" in lines
    assert site.findings() == {"io.weight": ("enforced", "bfq on sda")}
    db.destroy()
    assert site.leftovers() == []


@pytest.mark.parametrize(
    ("qdisk", "held", "state"), [("", 5, "enforced"), ("raw", 20, "unenforceable")]
)
def test_no_weight_is_so_low_that_it_freezes_qemu(site, qdisk, held, state):
    db = running(site, "io: {weight: 5}\n", Disk(site.volume, qdisk=qdisk, direct=True))
    assert (db.weight(), site.states()) == (held, {"io.weight": state})


@pytest.mark.parametrize(
    ("target", "options", "device", "by_qemu"),
    [
        ("volume", {}, "dm-0", False),
        ("partition", {}, "sda", False),
        ("image", {}, "loop0", False),
        ("volume", {"qdisk": "raw", "direct": True}, "dm-0", True),
        ("image", {"qdisk": "qcow2", "direct": True}, "sda", True),
    ],
)
def test_a_limit_lies_on_the_device_that_the_backend_writes_to(
    site, target, options, device, by_qemu
):
    site.host.partition("sda2", "sda")
    site.partition = site.host.node("sda2")
    policy = "disks: {xvda: {limit: {iops: 500, write_bandwidth: 2MB/s}}}\n"
    db = running(site, policy, Disk(getattr(site, target), **options))
    worker = db.qemu if by_qemu else db.threads[0]
    assert site.host.limit(worker, device) == {"riops": 500, "wiops": 500, "wbps": 2_000_000}
    assert site.findings() == {
        "disks.xvda.limit": ("enforced", "reads and writes are each held to it")
    }
    site.policy("{}")
    site.apply()
    assert site.host.traces() == []


def test_partitions_of_one_disk_have_limits_of_their_own(site):
    for name in ("sda2", "sda3"):
        site.host.partition(name, "sda")
    policy = "disks: {xvda: {limit: {read_iops: 500}}, xvdb: {limit: {read_iops: 70}}}\n"
    db = running(site, policy, Disk(site.host.node("sda2")), Disk(site.host.node("sda3"), "xvdb"))
    assert (db.limit("sda"), db.limit("sda", "xvdb")) == ({"riops": 500}, {"riops": 70})


def test_an_hvm_guests_emulated_disk_is_limited_too(site):
    db = running(site, LIMIT, hvm=True)
    assert db.limit("dm-0") == site.host.limit(db.qemu, "dm-0") == {"riops": 500}


@pytest.mark.parametrize(("selector", "held"), [("'*'", {"riops": 1000}), ("xvda", {})])
def test_qdisks_on_one_filesystem_cannot_be_limited_apart(site, selector, held):
    disks = [Disk(site.add_image(v), v, qdisk="raw", direct=True) for v in ("xvda", "xvdb")]
    db = running(site, LIMIT.replace("xvda", selector), *disks)
    assert site.host.limit(db.qemu, "sda") == held
    assert set(site.states().values()) == {"unenforceable"}


@pytest.mark.parametrize(
    ("policy", "key", "state"),
    [
        ("hugepages: 2M", "hugepages", "not-applicable"),
        ("iothreads: {count: 2}", "iothreads.count", "not-applicable"),
        ("iothreads: {cpus: auto}", "iothreads.cpus", "enforced"),
        ("io: {priority: 2}", "io.priority", "not-applicable"),
        ("io: {class: idle, weight: 50}", "io.class", "not-applicable"),
        (
            "disks: {xvda: {limit: {iops: 9}, burst: {iops: 99}}}",
            "disks.xvda.burst",
            "not-applicable",
        ),
        ("disks: {xvda: {limit: {iops: 1}}}", "disks.xvda.limit", "unenforceable"),
    ],
)
def test_nothing_is_ignored_silently(site, policy, key, state):
    running(site, policy)
    found, reason = site.findings()[key]
    assert (found, bool(reason)) == (state, True)


@pytest.mark.parametrize(
    ("target", "qdisk", "settings", "state"),
    [
        ("volume", "", "", "enforced"),
        ("image", "", "", "unenforceable"),
        ("image", "", "cache: none", "enforced"),
        ("image", "raw", "", "unenforceable"),
        ("image", "raw", "cache: none", "enforced"),
        ("volume", "raw", "backing: phy", "unenforceable"),
    ],
)
def test_a_class_holds_only_past_dom0s_cache(site, target, qdisk, settings, state):
    policy = f"io: {{class: idle}}\ndisks: {{xvda: {{{settings}}}}}\n"
    running(site, policy, Disk(getattr(site, target), qdisk=qdisk))
    assert site.states()["io.class"] == state
    assert "[mq-deadline]" in kernel_files.read("/sys/class/block/sda/queue/scheduler")


def test_without_the_io_controller_nothing_that_needs_it_is_enforced(site):
    site.host.write("sys/fs/cgroup/cgroup.controllers", "cpu memory")
    site.file("groups.d/acme.yaml", "io: {weight: 200}\n")
    running(site, f"group: acme\n{WEIGHT}{LIMIT}")
    assert (set(site.states().values()), site.host.traces()) == ({"unenforceable"}, [])


def test_a_qdisk_whose_qemu_is_unknown_is_not_enforced(site):
    disks = Disk(site.image, qdisk="raw", direct=True), Disk(site.volume, "xvdb")
    running(site, WEIGHT + LIMIT, *disks)
    site.store.remove("/local/domain/7/image")
    site.apply()
    assert set(site.states().values()) == {"unenforceable"}


def test_devices_of_a_driver_domain_are_not_enforced(site):
    db = site.create()
    for kind, devid, values in [("vbd", 9, {"dev": "xvdb", "params": "/dev/x"}), ("vif", 0, {})]:
        node = f"/local/domain/3/backend/{kind}/7/{devid}"
        site.store.update(node, {"state": 4, "online": 1, **values})
        site.store.write(f"/libxl/7/device/{kind}/{devid}/backend", node)
    site.policy(WEIGHT + LIMIT.replace("xvda", "xvdb") + "network: {'*': {egress: 1Mbit/s}}\n")
    site.apply()
    assert (db.weight(), list(site.states().values())) == (400, ["unenforceable"] * 3)


@pytest.mark.parametrize(
    ("key", "tamper"),
    [
        ("io.weight", lambda host, pid: host.put(pid, "")),
        ("disks.xvda.limit", lambda host, pid: host.put(pid, "")),
        (
            "io.weight",
            lambda host, _: host.write("sys/fs/cgroup/machine.slice/xen-7/io.weight", "default 1"),
        ),
        (
            "disks.xvda.limit",
            lambda host, pid: host.write(f"sys/fs/cgroup{host.cgroup_of[pid]}/io.max", ""),
        ),
        ("io.class", lambda host, pid: host.priorities.update({pid: 0})),
        ("iothreads.cpus", lambda host, pid: host.cpus.update({pid: {0}})),
    ],
)
def test_drift_of_a_single_ring_is_seen_and_repaired(site, key, tamper):
    policy = "io: {weight: 400, class: best-effort}\niothreads: {cpus: 1}\n" + LIMIT
    db = running(site, policy, rings=2)
    tamper(site.host, db.threads[1])
    assert (site.run("status")[0], site.states()[key]) == (3, "drifted")
    site.apply()
    assert site.run("status")[0] == 0
