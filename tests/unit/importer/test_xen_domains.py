"""What is taken from xl's configs and from running Xen guests, and what is left out."""

import pytest

from tests.fakes.xl import STOCK, Disk, Domain
from tests.unit.importer.hand_made import outcome
from vm_iopolicy.host.block import disk_knobs, disks

CACHED_LOOP = {"backing": "loop", "cache": "writeback"}


@pytest.mark.parametrize("running", [False, True])
def test_each_backing_is_taken_with_the_cache_that_it_has(site, running):
    cached, direct = site.add_image("cached.qcow2"), site.add_image("direct.img")
    site.config(
        f"phy:{site.volume},xvda,w,no-discard",
        f"file:{site.image},xvdb,w,discard",
        f"{cached},qcow2,xvdc,w",
        f"{direct},raw,xvdd,r,backendtype=qdisk,direct-io-safe",
    )
    if running:
        site.create(
            Disk(site.volume, script=STOCK, discard=False),
            Disk(site.image, "xvdb", script=STOCK),
            Disk(cached, "xvdc", qdisk="qcow2"),
            Disk(direct, "xvdd", qdisk="raw", direct=True, mode="r"),
        )
    expected = {
        "xvda": {"backing": "phy", "discard": "ignore"},
        "xvdb": {**CACHED_LOOP, "discard": "unmap"},
        "xvdc": {"backing": "tap", "cache": "writeback"},
        "xvdd": {"backing": "tap", "cache": "none"},
    }
    assert outcome(site) == ({"disks": expected}, {})


def test_a_guest_that_starts_after_the_import_keeps_its_page_cache(site):
    site.config(f"file:{site.image},xvda,w")
    assert outcome(site)[0] == {"disks": {"xvda": CACHED_LOOP}}
    guest = site.create(Disk(site.image))
    assert not disk_knobs.LoopDirect.of(disks.describe(guest.loop())).read()
    assert site.run("apply")[1] == "the policy is already in force\n"


def test_direct_io_that_was_switched_on_by_hand_is_taken_only_without_a_config(site):
    guest = site.create(Disk(site.image, script=STOCK))
    disk_knobs.LoopDirect.of(disks.describe(guest.loop())).write(True)
    assert outcome(site)[0] == {"disks": {"xvda": {"backing": "loop", "cache": "none"}}}
    (site.etc / "domains.d/db.yaml").unlink()
    config = site.config(f"file:{site.image},xvda,w")
    differs = f"{config} has loop, cache: writeback, but the running guest has loop, cache: none"
    assert outcome(site) == ({}, {"disks.xvda.backing": differs})


def test_direct_io_that_a_deleted_policy_has_left_is_not_taken(site):
    policy = site.policy("disks: {xvda: {cache: none}}")
    site.create(Disk(site.image))
    policy.unlink()
    (report,) = site.report("import")["domains"]
    assert report["imported"] == [] and "hold up" in report["left_out"][0]["reason"]


def test_two_configs_that_disagree_give_only_what_they_share(site):
    site.config(f"phy:{site.volume},xvda,w,no-discard")
    site.host.write("etc/xen/rescue.cfg", f"name = 'db'\ndisk = ['phy:{site.volume},xvda,w']")
    document, left_out = outcome(site)
    assert document == {"disks": {"xvda": {"backing": "phy"}}}
    assert "rescue.cfg has unmap" in left_out["disks.xvda.discard"]


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ("tap:aio:{image},xvda,w", "the config says tap:aio:, which xl ignores"),
        ("phy:/dev/loop7,xvda,w", "the loop device is set up elsewhere"),
    ],
)
def test_a_backing_that_the_config_does_not_decide_is_left_out(site, spec, reason):
    site.config(spec.format(image=site.image))
    assert reason in outcome(site)[1]["disks.xvda.backing"]


def test_drives_scripts_and_driver_domains_give_nothing(site):
    site.config(",hdc:cdrom,r", "drbd:r0,xvda,w", "backend=store,phy:/dev/sdz,xvdb,w")
    assert outcome(site) == ({}, {})


@pytest.mark.parametrize("in_config", [True, False])
def test_a_vif_rate_is_offered_in_a_comment(site, in_config):
    if in_config:
        site.config(more="vif = ['bridge=xenbr0', 'bridge=xenbr0,rate=1MB/s@20ms']\n")
    site.create(Disk(site.volume, script=STOCK), nics=[{}, {"rate": "20000,20000"}])
    (rate,) = site.report("import", "--dry-run")["domains"][0]["left_out"]
    assert (rate["key"], rate["value"]) == ("network.net1.egress", "8Mbit/s")
    assert "for each queue" in outcome(site)[1]["network.net1.egress"]


def test_a_config_that_cannot_be_read_is_reported(site):
    site.host.write("etc/xen/bad.cfg", "name = 'bad'\ndisk = [")
    status, _, errors = site.run("import")
    assert status == 0 and "bad.cfg:" in errors


def test_a_name_that_is_not_text_is_refused(site):
    site.config()
    (site.host.root / "etc/xen/odd.cfg").write_bytes(b"name = 'caf\xe9'\n")
    status, output, errors = site.run("import")
    assert status == 1 and "cannot hold its name" in errors and "db: wrote" in output


def test_a_guest_is_not_imported_until_its_scripts_have_run(site):
    guest, disk = Domain(site, "db", 7), Disk(site.image, script=STOCK)
    guest.describe(disk)
    status, _, errors = site.run("import")
    assert status != 0 and "db: not imported: the domain is starting" in errors
    assert not (site.etc / "domains.d/db.yaml").exists()
    assert guest.add(disk)
    assert outcome(site)[0] == {"disks": {"xvda": CACHED_LOOP}}
