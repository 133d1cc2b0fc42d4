"""What `plan` and `status` say of minimums, classes, shares and the host's own settings."""

from tests.fakes import kvm_host

kvm = kvm_host.kvm


def test_plan_refuses_overbooking_as_if_all_ran_and_blames_the_newcomer(kvm):
    kvm.boot("z", "io: {minimum: {iops: 3000}}")
    kvm.define("a", "io: {minimum: {iops: 1000}}")
    assert kvm.run("plan")[0] == 0
    kvm.define("b", "io: {minimum: {iops: 1000}}")
    assert {each["name"]: each["error"] for each in kvm.report("plan")["domains"]} == {
        "a": None,
        "b": "sda cannot keep a minimum of 1000 IOPS: it can reserve 4500 IOPS in all, "
        "and has reserved 1000 for a, 3000 for z",
        "z": None,
    }
    assert (kvm.run("plan", "b")[0], kvm.run("plan", "z")[0]) == (1, 0)
    assert kvm.reservations() == {"sda": {"z": 3000}}


def test_plan_warns_of_a_class_that_another_guests_start_will_take_the_effect_from(kvm):
    kvm.boot("batch", "io: {class: idle}")
    kvm.define("elsewhere", "io: {class: idle}", on=["sdb"])
    kvm.define("db", "io: {minimum: {iops: 100}}")
    assert kvm.report("plan")["warnings"] == [
        "batch: io.class ranks nothing on sda once db runs, whose weight turns iocost on; "
        "give it an io.weight"
    ]
    kvm.start("db")
    assert kvm.findings("batch")["io.class"][0] == "unenforceable"


def test_plans_shares_follow_disks_weights_and_minimums(kvm):
    kvm.define("a", "io: {weight: 900}\ndisks: {vdb: {weight: 300}}", on=["sda", "sdb"])
    kvm.define("b", "io: {minimum: {iops: 2000}}")
    kvm.define("c", "io: {minimum: {iops: 100}}", on=["sdb"])
    shares = {
        disk["disk"]: {each["domain"]: each["percent"] for each in disk["guests"]}
        for disk in kvm.report("plan")["shares"]
    }
    assert shares["sdb"] == {"a": 75, "c": 25}
    assert 40 <= shares["sda"]["b"] <= 45
    assert round(sum(shares["sda"].values())) == 100


def test_plan_names_the_effect_of_a_target_and_changes_nothing(kvm):
    kvm.disks(sda="{latency: 2ms}", sdb="{latency: 2ms, controller: bfq}")
    report = kvm.report("plan")
    assert any(each.startswith("iocost on sda holds all") for each in report["host_effects"])
    assert report["warnings"] == [
        "sdb: latency is unenforceable "
        "(a latency target needs iocost, but host.yaml says controller: bfq)"
    ]
    assert kvm.is_clean()


def test_status_shows_a_rate_controlled_disk_and_a_target_that_it_misses(kvm):
    kvm.disks(sda="{latency: 1500us}")
    assert kvm.report("apply")["host"]["error"] is None
    assert kvm.run("status")[0] == 0
    kvm.host.governor_saw(kvm.sda, rate=62, latency=8250)
    report = kvm.report("status")
    assert report["disks"] == [
        {"name": "sda", "percent_of_model": 62, "wrong_model": None, "shares_unmet": False}
    ]
    assert report["host"] == [
        {
            "name": "sda",
            "key": "latency",
            "wanted": "1500us",
            "state": "unenforceable",
            "reason": "unmet: requests take 8.25 ms, and less load does not help",
            "found": "enable=1 ctrl=user rpct=90.00 rlat=1500 wpct=90.00 wlat=1500 "
            "min=90.00 max=10000.00",
        }
    ]
    status, out, _ = kvm.run("status")
    assert (status, "sda is running at 62% of its model" in out) == (3, True)
    kvm.host.stop_service()
    assert kvm.report("status")["disks"] == []
