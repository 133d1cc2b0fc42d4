"""Backings and cache modes that would stop a Xen guest, or put its data at risk."""

import os

import pytest

from tests.fakes.xl import Disk
from vm_iopolicy.host.block import direct_io

TAP = "disks: {'*': {backing: tap}}\n"
DIRECT = "disks: {xvda: {cache: none}}\n"
SPECS = {"loop": "file:{},xvda,w", "tap": "vdev=xvda,backendtype=qdisk,target={}"}


def assert_left_alone(site, config, key, cause):
    text = config.read_text()
    site.apply()
    assert config.read_text() == text
    state, reason = site.findings()[key]
    assert state == "unenforceable"
    assert cause in reason


@pytest.mark.parametrize("running", [False, True])
@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("dm_restrict = 1", "dm_restrict"),
        ("device_model_version = 'qemu-xen-traditional'", "qemu-xen-traditional"),
        ("device_model_override = '/usr/lib/xen-4.1/bin/qemu-dm'", "qemu-dm, is missing"),
    ],
)
def test_a_guest_whose_config_rules_out_qemu_keeps_blkback(site, more, cause, running):
    config = site.config(f"phy:{site.volume},xvda,w", more=f"{more}\n")
    site.policy(TAP)
    if running:
        site.create(Disk(site.volume))
    assert_left_alone(site, config, "disks.xvda.backing", cause)


def test_dm_restrict_that_is_off_rules_out_nothing(site):
    config = site.config(f"phy:{site.volume},xvda,w", more="dm_restrict = 0\n")
    site.policy(TAP)
    site.apply()
    assert "backendtype=qdisk" in config.read_text()


def test_a_disk_that_is_named_by_number_keeps_blkback(site):
    config = site.config(f"phy:{site.volume},51712,w")
    site.policy(TAP)
    assert_left_alone(site, config, "disks.51712.backing", "does not take the vdev 51712")


@pytest.mark.parametrize(("spec", "wanted"), [("phy:{},xvda,w", "tap"), (SPECS["tap"], "phy")])
def test_a_change_of_backend_that_changes_the_sector_size_is_not_made(site, spec, wanted):
    site.host.set("dm-0", "queue/logical_block_size", 4096)
    config = site.config(spec.format(site.volume))
    site.policy(f"disks: {{xvda: {{backing: {wanted}}}}}\n")
    assert_left_alone(site, config, "disks.xvda.backing", "4096-byte sectors")


def test_qemu_is_not_switched_to_direct_io_on_an_image_of_an_unaligned_size(site, monkeypatch):
    monkeypatch.setattr(direct_io, "_alignment", lambda path: 4096)
    os.truncate(site.image, 4096 + 512)
    config = site.config(SPECS["tap"].format(site.image))
    site.policy(DIRECT)
    assert_left_alone(site, config, "disks.xvda.cache", "grow the image to 8192 bytes")


@pytest.mark.parametrize("kind", SPECS)
def test_direct_writes_to_btrfs_with_checksums_need_a_kernel_that_caches_them(
    site, monkeypatch, kind
):
    monkeypatch.setattr(direct_io, "_flags", lambda path: 0)
    image = site.host.mount("srv/btrfs", "btrfs", "sda1") / "db.img"
    image.touch()
    config = site.config(SPECS[kind].format(image))
    site.policy(DIRECT)
    site.host.write("proc/sys/kernel/osrelease", "6.1.0-37-amd64")
    assert_left_alone(site, config, "disks.xvda.cache", "wrong checksums")
    site.host.write("proc/sys/kernel/osrelease", "6.15.0")
    site.create(Disk(str(image), qdisk="raw" * (kind == "tap")))
    site.apply()
    assert site.findings()["disks.xvda.cache"] == ("enforced", direct_io.CACHED_BY_BTRFS)


@pytest.mark.parametrize(
    ("own", "other", "is_refused"), [("w", "w", 1), ("w", "r", 1), ("r", "w", 1), ("r", "r", 0)]
)
def test_a_disk_that_another_guest_has_too_stays_with_qemu(site, own, other, is_refused):
    config = site.config(f"access={own}," + SPECS["tap"].format(site.volume))
    second = site.config(f"access={other}," + SPECS["tap"].format(site.volume), name="second")
    site.policy("disks: {xvda: {backing: phy}}")
    if is_refused:
        assert_left_alone(site, config, "disks.xvda.backing", f"{second} has this one too")
    else:
        site.apply()
        assert "backendtype=phy" in config.read_text()


def test_a_volume_that_dom0_has_mounted_stays_with_qemu(site):
    folder = site.host.mount("mnt", "ocfs2", "dm-0")
    config = site.config(SPECS["tap"].format(site.volume))
    site.policy("disks: {xvda: {backing: phy}}")
    assert_left_alone(site, config, "disks.xvda.backing", f"dom0's {folder} has")


def test_an_image_with_a_read_only_mode_stays_with_qemu(site):
    os.chmod(site.image, 0o444)
    config = site.config(SPECS["tap"].format(site.image))
    site.policy("disks: {xvda: {backing: loop}}")
    assert_left_alone(site, config, "disks.xvda.backing", "whose mode is read-only")
