"""The service tells a script that it may skip its work only when that work is done."""

from tests.fakes.xen_host import IMPOSSIBLE, LIMIT, WEIGHT
from tests.fakes.xl import Disk, Domain


def arriving(site, policy, target):
    site.policy(policy)
    site.run_watcher()
    domain = Domain(site, "db--incoming", 7)
    domain.describe(Disk(target))
    site.run_watcher()
    return domain


def progress(domain, vdev="xvda"):
    return domain.store.read(f"{domain.nodes[vdev]}/iopolicy")


def test_a_block_device_is_ready_before_its_script_has_run(site):
    domain = arriving(site, WEIGHT + LIMIT, site.volume)
    assert progress(domain) == "ready" and site.host.weight("/machine.slice/xen-7") == 400


def test_a_files_loop_device_is_set_up_before_the_guest_connects(site):
    domain = arriving(site, "disks: {xvda: {backing: loop}}", site.image)
    assert progress(domain) == "ready"
    site.stock_add(domain.nodes["xvda"])
    site.run_watcher()
    assert site.states() == {"disks.xvda.backing": "enforced"}


def test_under_strict_a_file_is_ready_only_once_it_has_its_loop_device(site):
    domain = arriving(site, "strict: true\ndisks: {xvda: {backing: loop}}", site.image)
    assert progress(domain) == "working"
    site.stock_add(domain.nodes["xvda"])
    site.run_watcher()
    assert progress(domain) == "ready" and site.states() == {"disks.xvda.backing": "enforced"}


def test_a_missing_target_is_left_to_the_script(site):
    assert progress(arriving(site, LIMIT, "/dev/typo")) is None


def test_a_refusal_is_left_to_the_script(site):
    assert progress(arriving(site, IMPOSSIBLE, site.volume)) == "declined"


def test_so_is_a_strict_policy_that_does_not_hold(site):
    policy = "strict: true\ndisks: {xvda: {backing: loop}}"
    assert progress(arriving(site, policy, site.volume)) == "declined"


def test_a_hot_plugged_disk_is_left_to_its_script(site):
    domain = arriving(site, LIMIT, site.volume)
    domain.connect("xvda")
    domain.describe(Disk(site.image, "xvdb"))
    site.run_watcher()
    assert progress(domain, "xvdb") is None


def test_under_strict_a_disk_is_ready_only_once_all_disks_are_known(site):
    domain = arriving(site, "strict: true\ndisks: {'*': {backing: phy}}", site.volume)
    assert progress(domain) == "working"
    domain.describe(Disk(site.image, "xvdb"))
    site.stock_add(domain.nodes["xvda"])
    site.run_watcher()
    assert progress(domain) == "declined"


def test_under_strict_a_disk_is_ready_once_the_stock_script_has_run(site):
    domain = arriving(site, "strict: true\ndisks: {'*': {backing: phy}}", site.volume)
    site.stock_add(domain.nodes["xvda"])
    site.run_watcher()
    assert progress(domain) == "ready"


def test_a_refusal_after_the_stock_script_takes_the_disk_away_again(site):
    domain = arriving(site, IMPOSSIBLE, site.image)
    node = domain.nodes["xvda"]
    site.stock_add(node)
    assert domain.hook("block", "add", node)[0] == 1
    assert not site.host.loops and site.store.read(f"{node}/online") == "0"
