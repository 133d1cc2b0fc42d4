"""A network disk's target can hold a key, which no message may show."""

import pytest

TARGETS = {
    "rbd:vms/root:id=xen:key=SECRET:auth_supported=cephx": "backendtype=qdisk",
    "iscsi://user%SECRET@192.0.2.9/iqn.2026-01.example:a/1": "backendtype=qdisk",
    "iqn=iqn.2026-01.example:a,user=xen,password=SECRET": "script=block-iscsi",
}
POLICIES = [
    "profile: general",
    "disks: {xvda: {backing: phy, discard: ignore, limit: {iops: 100}}}",
    "io: {class: idle, limit: {iops: 100}}\ndisks: {xvda: {backing: tap, read_ahead: 1M}}",
]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(("target", "option"), TARGETS.items())
def test_no_command_and_no_log_entry_shows_it(site, target, option, policy):
    config = site.config(f"vdev=xvda,format=raw,{option},target={target}")
    site.policy(policy)
    said = [site.run("render", str(config))[2]]
    for command in (["plan"], ["apply"], ["status"], ["status", "--json"], ["revert"]):
        said += site.run(*command)[1:]
    assert "disks.xvda" in "".join(said)
    assert "SECRET" not in "".join(said) + str(site.host.journal)
    assert target in config.read_text()


def test_a_warning_has_the_protocol(site):
    config = site.config(f"vdev=xvda,backendtype=qdisk,target={next(iter(TARGETS))}")
    site.policy("profile: general")
    assert "QEMU reaches rbd:... by" in site.run("render", str(config))[2]
