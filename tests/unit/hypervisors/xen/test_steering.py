"""Xen guests on steered datastores."""

from tests.fakes.xl import Disk
from tests.unit.hypervisors.xen import weighted_dom0
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.engine.qos import steered_datastores
from vm_iopolicy.host.block import disks

dom0 = weighted_dom0.dom0
WEIGHT = "io: {weight: 400}\n"


def steer(site, path):
    site.file("host.yaml", f"datastores: {{san: {{match: [{path}], controller: throttle}}}}")


def caps(site):
    return {
        guest["name"]: (guest["weight"], [(d["device"], d["cgroup"]) for d in guest["disks"]])
        for each in steered_datastores.datastores(Ledger(site.paths))
        for guest in each.participants
    }


def test_guests_with_and_without_a_policy_are_capped_on_their_own_volumes(dom0):
    steer(dom0, dom0.host.raid5())
    dom0.policy("strict: true\n" + WEIGHT)
    db = dom0.create(Disk(dom0.add_volume("dm-1", "md0")))
    web = dom0.create(Disk(dom0.add_volume("dm-2", "md0")), name="web", domid=8)
    dom0.apply()
    assert caps(dom0) == {
        "db": (400, [(disks.describe("dm-1").number, db.cgroup())]),
        "web": (100, [(disks.describe("dm-2").number, web.cgroup())]),
    }
    assert dom0.states() == {"io.weight": "pending"}
    db.destroy()
    web.destroy()
    dom0.apply()
    assert dom0.leftovers() == []


def test_by_default_a_guest_is_capped_only_beside_one_with_a_weight(dom0):
    dom0.host.raid5()
    web = dom0.create(Disk(dom0.add_volume("dm-2", "md0")), name="web", domid=8)
    dom0.apply()
    assert Ledger(dom0.paths).is_empty()
    dom0.policy("strict: true\n" + WEIGHT)
    db = dom0.create(Disk(dom0.add_volume("dm-1", "md0")))
    dom0.apply()
    assert caps(dom0)["web"] == (100, [(disks.describe("dm-2").number, web.cgroup())])
    db.destroy()
    dom0.apply()
    dom0.apply()
    assert Ledger(dom0.paths).is_empty()


def test_an_image_on_nfs_is_capped_on_its_loop_device(dom0):
    image = dom0.host.nfs() / "db.img"
    image.touch()
    steer(dom0, image.parent)
    dom0.file("groups.d/acme.yaml", "io: {limit: {read_iops: 700}}")
    dom0.policy("strict: true\ngroup: acme\n" + WEIGHT)
    db = dom0.create(Disk(str(image)))
    dom0.apply()
    assert caps(dom0) == {"db": (400, [(disks.describe("loop0").number, db.cgroup())])}
    assert dom0.host.io_max("/machine.slice/machine-acme.slice") == {"loop0": {"riops": 700}}


def test_a_qdisk_on_nfs_cannot_be_steered(dom0):
    image = dom0.host.nfs() / "db.qcow2"
    image.touch()
    steer(dom0, image.parent)
    dom0.policy(WEIGHT)
    dom0.create(Disk(str(image), qdisk="qcow2"))
    dom0.apply()
    state, reason = dom0.findings()["io.weight"]
    assert (state, caps(dom0)) == ("unenforceable", {})
    assert reason.startswith("xvda cannot be steered: no block device of dom0 serves it")


def test_a_qdisk_that_is_steered_may_have_a_weight_that_iocost_would_stall(dom0):
    steer(dom0, dom0.images)
    dom0.policy("io: {weight: 10}")
    db = dom0.create(Disk(dom0.image, qdisk="raw", direct=True))
    dom0.apply()
    assert caps(dom0) == {"db": (10, [(dom0.sda.number, db.cgroup())])}
    assert dom0.states() == {"io.weight": "pending"}


def test_a_guest_whose_policy_is_refused_keeps_its_limit_and_joins_its_neighbour(dom0):
    dom0.host.raid5()
    dom0.policy("disks: {xvda: {limit: {read_iops: 500}}}", "web")
    web = dom0.create(Disk(dom0.add_volume("dm-2", "md0")), name="web", domid=8)
    dom0.apply()
    dom0.policy("iothreads: {cpus: 9}", "web")
    dom0.policy(WEIGHT)
    dom0.create(Disk(dom0.add_volume("dm-1", "md0")))
    assert dom0.run("apply", "web")[0]
    assert caps(dom0)["web"] == (100, [(disks.describe("dm-2").number, web.cgroup())])
    assert web.limit("dm-2") == {"riops": 500}
