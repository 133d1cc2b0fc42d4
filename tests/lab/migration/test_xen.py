"""Migration with local disks, under Xen."""

import pytest

from tests.lab.harness import migration, xen_observe
from tests.lab.harness.migration import WritingGuest
from tests.lab.harness.observe import cli, configure


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        pytest.param("pvh", (), id="pvh", marks=pytest.mark.release),
        pytest.param("pv", ("--suspend",), id="pv-suspended"),
        pytest.param("pvh", migration.VIA, id="pvh-via"),
    ],
)
def test_there_and_back(xen_cluster, shared_host, figures, kind, flags):
    if flags == migration.VIA:
        migration.export_lun(shared_host.take_storage_server(), xen_cluster)
    configure(xen_cluster[0], mover="disks: {'*': {limit: {iops: 70}}}")
    writer = WritingGuest(xen_cluster, kinds=["two-tier"] * 2, type=kind)
    guest = writer.guest
    guest.autostart()
    writer.start()
    if kind == "pv":
        refusal = cli(guest.host, "migrate", "--dry-run", "mover", "host2", expect=1)
        assert "--suspend" in refusal.stdout
    for way in ("there", "back"):
        result = writer.migrate(*flags)
        figures(way, {key: result[key] for key in ("seconds", "downtime", "steps", "warnings")})
        guest.wait_for_progress()
        xen_observe.wait_for(guest, limit="riops=70 wiops=70")
        writer.check()
        writer.check_tidy()
        assert guest.host.read("/etc/xen/auto/mover.cfg") == guest.config
        writer.write()


def test_a_guest_that_a_killed_xl_has_left_suspended_runs_again(xen_cluster):
    source, destination = xen_cluster
    writer = WritingGuest(xen_cluster, type="pv").start()
    script = """
        vm-iopolicy migrate --suspend mover host2 >/run/said 2>&1 &
        until pgrep --full '^xl [s]ave|/xl [s]ave' >/dev/null; do sleep 0.5; done
        until xl list mover | grep -q ' ---ss- '; do :; done
        systemctl kill --signal=KILL 'vm-iopolicy-migrate-*'
        wait $! || true
    """
    source.run(script, timeout=600)
    for host in (source, destination):
        assert host.run(["xl", "create", writer.guest.config_path], check=False).returncode
    cli(source, "migrate", "--abort", "mover")
    writer.check()
    writer.check_tidy()
    assert source.read(writer.guest.config_path) == writer.guest.config


def test_a_guest_that_is_shut_off_moves_with_a_file_and_an_lv(xen_cluster):
    writer = WritingGuest(xen_cluster, kinds=["raw", "lv"], size=8)
    for _ in ("there", "back"):
        writer.start().check()
        writer.guest.destroy()
        before = [writer.audit(target) for target in writer.paths]
        assert writer.migrate()["state"] == "off"
        assert [writer.audit(target) for target in writer.paths] == before
        writer.check_tidy()


def test_a_guest_is_adopted_and_released(xen_cluster):
    host = xen_cluster[0]
    image = host.disk("xvda", "file", size=16)
    guest = host.guest("mover", disks=[image])
    host.stamp(image.path)
    guest.start()
    assert "volume adopt mover" in cli(host, "migrate", "mover", "host2", expect=1).stderr
    guest.destroy()
    for action, path in (("adopt", "/dev/vm-mover/xvda"), ("release", "/dev/lab/mover-xvda")):
        assert cli(host, "volume", action, "mover", "--vg", "lab").stdout.split() == [path]
        assert f"'phy:{path},xvda,w'" in host.read(guest.config_path)
        guest.start().work("journal", "xvda")
        guest.wait_for_progress()
        guest.destroy()
        found = host.audit(path)
        assert found.bad == [] and found.highest > 0
