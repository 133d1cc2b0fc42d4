"""backing, cache and discard: the edit to the config, and how each stands for a running guest."""

import pytest

from tests.fakes.xen_host import QEMU
from tests.fakes.xl import Disk
from vm_iopolicy.host.block import direct_io
from vm_iopolicy.hypervisors.xen.xl import disk_spec
from vm_iopolicy.hypervisors.xen.xl.config import Config

ENFORCED, PENDING, NEVER, NO_SUCH = "enforced", "pending", "unenforceable", "not-applicable"
SPECS = {
    "phy": "phy:{volume},xvda,w",
    "loop": "file:{image},xvda,w",
    "tap": "vdev=xvda,backendtype=qdisk,target={image}",
    "direct": "vdev=xvda,backendtype=qdisk,direct-io-safe,target={image}",
    "qcow2": "{image},qcow2,xvda,w",
    "read-only": "phy:{volume},xvda,r",
    "ours": "script=block-iopolicy,phy:{volume},xvda,w",
    "drbd": "drbd:db,xvda,w",
}
QDISK = {"backendtype": "qdisk"}


def spec_of(config):
    return Config(config.read_text(), "").disks[0]


def started_from(site, config):
    """As libxl chooses a backend."""
    spec = spec_of(config)
    by_qemu = spec.backendtype == "qdisk" or spec.format != "raw"
    disk = Disk(spec.target, qdisk=spec.format * by_qemu, direct=spec.direct)
    disk.discard, disk.mode = spec.discard is not False, "w" if spec.writable else "r"
    if spec.script == "block-drbd":
        disk.target, disk.script = site.volume, "/etc/xen/scripts/block-drbd"
    return site.create(disk)


@pytest.mark.parametrize(
    ("kind", "setting", "edit", "state", "is_direct"),
    [
        ("phy", "backing: phy", {}, ENFORCED, None),
        ("phy", "backing: auto", {}, ENFORCED, None),
        ("phy", "backing: tap", QDISK, ENFORCED, True),
        ("phy", "backing: loop", {}, NEVER, None),
        ("phy", "cache: none", {}, ENFORCED, None),
        ("phy", "cache: writeback", {}, NO_SUCH, None),
        ("phy", "discard: unmap", {}, ENFORCED, None),
        ("phy", "discard: ignore", {"discard": False}, ENFORCED, None),
        ("phy", "aio: threads", {}, NO_SUCH, None),
        ("loop", "backing: phy", {}, NEVER, False),
        ("loop", "backing: loop", {}, ENFORCED, True),
        ("loop", "backing: auto", {}, ENFORCED, True),
        ("loop", "backing: tap", QDISK, ENFORCED, True),
        ("loop", "backing: tap, cache: writeback", QDISK, ENFORCED, False),
        ("loop", "backing: loop, cache: writeback", {}, ENFORCED, False),
        ("loop", "cache: directsync", {}, ENFORCED, True),
        ("loop", "cache: writethrough", {}, NO_SUCH, False),
        ("loop", "cache: unsafe", {}, NO_SUCH, False),
        ("tap", "backing: loop", {"backendtype": "phy"}, ENFORCED, True),
        ("tap", "cache: none", {}, ENFORCED, True),
        ("qcow2", "backing: auto", {}, ENFORCED, True),
        ("qcow2", "backing: loop", {}, NEVER, False),
        ("direct", "cache: none", {}, ENFORCED, True),
        ("direct", "cache: writeback", {"direct": False}, ENFORCED, False),
        ("read-only", "discard: unmap", {}, NO_SUCH, None),
        ("ours", "backing: tap", {**QDISK, "script": None}, ENFORCED, True),
        ("drbd", "backing: tap", {}, NEVER, None),
    ],
)
def test_a_setting_before_and_after_a_new_start(site, kind, setting, edit, state, is_direct):
    config = site.config(SPECS[kind].format(volume=site.volume, image=site.image))
    text, before = config.read_text(), spec_of(config)
    db = started_from(site, config)
    site.policy(f"disks: {{xvda: {{{setting}}}}}\n")
    site.apply()
    after = spec_of(config)
    assert after == before._replace(text=after.text, **edit)
    assert disk_spec.contradiction(after.text) is None
    key = f"disks.xvda.{setting.partition(':')[0]}"
    assert site.states()[key] == (PENDING if edit else state)
    db.destroy()
    db = started_from(site, config)
    site.run_watcher()
    found, reason = site.findings()[key]
    assert found == state
    assert reason or state == ENFORCED
    opened = (
        site.qemus[-1].direct.values() if db.qemu else map(site.host.is_direct, site.host.loops)
    )
    assert next(iter(opened), None) == is_direct
    assert site.run("revert")[0] == 0
    assert (config.read_text(), site.host.traces()) == (text, [])


def test_a_config_never_needs_a_qemu_that_is_not_installed(site):
    config = site.config(f"phy:{site.volume},xvda,w")
    text = config.read_text()
    site.policy("disks: {xvda: {backing: tap}}\n")
    site.apply()
    (site.host.root / QEMU).unlink()
    site.apply()
    assert config.read_text() == text
    assert "apt install qemu-system-xen" in site.findings()["disks.xvda.backing"][1]


@pytest.mark.parametrize(
    ("kind", "cause"), [("tap", "no direct I/O"), ("loop", "no direct I/O"), ("loop", "4096-byte")]
)
def test_direct_io_is_not_asked_of_storage_that_has_none(site, monkeypatch, kind, cause):
    if cause == "4096-byte":
        site.host.set("sda", "queue/logical_block_size", 4096)
    else:
        monkeypatch.setattr(direct_io, "opens_direct", lambda _: False)
    config = site.config(SPECS[kind].format(image=site.image))
    site.policy("disks: {xvda: {cache: none}}\n")
    site.apply()
    assert started_from(site, config).error is None
    state, reason = site.findings()["disks.xvda.cache"]
    assert (state, spec_of(config).direct, site.host.traces()) == (NEVER, False, [])
    assert cause in reason


def test_a_disk_that_no_config_names_is_not_left_pending_for_ever(site):
    site.policy("disks: {xvda: {backing: tap}}\n")
    site.create()
    state, reason = site.findings()["disks.xvda.backing"]
    assert state == NEVER
    assert "no xl config names this disk" in reason


@pytest.mark.parametrize(
    ("setting", "warned"),
    [("discard: unmap", True), ("backing: tap", False), ("backing: loop", False)],
)
def test_tap_aio_is_reported_until_the_policy_chooses(site, setting, warned):
    config = site.config(f"tap:aio:{site.image},xvda,w")
    site.policy(f"disks: {{xvda: {{{setting}}}}}\n")
    for words in (["render", str(config)], ["plan"], ["apply"], ["status"]):
        assert ("xl ignores tap:aio:" in "".join(site.run(*words)[1:])) == warned


def test_cd_roms_are_touched_only_when_named(site):
    config = site.config(f"{site.image},raw,xvdc,cdrom", ",,xvdd,cdrom")
    text = config.read_text()
    site.policy("disks: {'*': {backing: tap}, xvdd: {backing: tap}}\n")
    site.apply()
    assert config.read_text() == text
    assert site.findings() == {"disks.xvdd.backing": (NO_SUCH, "the drive is empty")}
