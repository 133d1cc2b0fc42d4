"""A newcomer's first hour on a fresh host, with the commands as the README gives them."""

import re
from xml.etree import ElementTree

import pytest

from tests.lab.harness import debs, monitor_probe, observe, xen_observe
from tests.lab.harness.volumes_probe import rates

README = (debs.PROJECT / "README.md").read_text()
START = README.partition("## Get started")[2].partition("\n## ")[0]
CAP = 100
BY_HAND = "<iotune><write_bytes_sec>10000000</write_bytes_sec></iotune>"


def typed(host, beginning, answer=""):
    """Runs the README's command that begins so."""
    (command,) = re.findall(rf"(?:^    |`)sudo ({beginning}[^#`\n]*)", START, re.MULTILINE)
    return host.run(f"cd /root; {command}", stdin=answer, timeout=600).stdout


def install(host, package):
    host.run("rm -rf /root/build; mkdir /root/build")
    host.copy(package, f"/root/build/{package.name}")
    typed(host, "apt install")


def libvirt_guests(lab):
    host = lab.host(disk_iops=3 * CAP)
    tuned = host.guest("db1", disks=[host.disk("vda", extra=BY_HAND)])
    return host, [tuned, host.guest("mail"), host.guest("web1")]


def xen_guests(lab):
    host = lab.xen_host(disk_iops=3 * CAP)
    tuned = host.guest("db1", disks=[host.disk(spec="no-discard,phy:{path},{vdev},w")])
    return host, [tuned, host.guest("mail"), host.guest("web1")]


def definition(guest):
    if hasattr(guest, "config_path"):
        return guest.host.read(guest.config_path)
    live = ElementTree.fromstring(guest.dumpxml())
    return guest.dumpxml(inactive=True), [*map(ElementTree.tostring, live.iter("iotune"))]


@pytest.mark.parametrize("build", [libvirt_guests, xen_guests])
def test_install_import_find_cap_upgrade_and_purge(build, lab, shared_host, tmp_path, figures):
    upgrade = debs.build_upgrade(tmp_path)
    shared_host.end()
    host, guests = build(lab)
    noisy = guests[-1]
    host.start_guests(guests)
    for guest in guests:
        guest.work("randmixed", depth=32 if guest is noisy else 1)
    runs, definitions = [g.progress() for g in guests], [*map(definition, guests)]
    untouched = observe.host_state(host)

    def noise(label):
        found = rates(host, guests, 20, settle=8)
        figures(label, found)
        assert all(map(observe.is_same_run, guests, runs))
        return found.iops[-1]

    install(host, debs.under_test())
    figures("doctor", typed(host, "vm-iopolicy doctor"))
    with host.policy_change():
        figures("import", typed(host, "vm-iopolicy import"))
    figures("plan", observe.cli(host, "plan").stdout)
    assert observe.applied_changes(host) == []
    assert [*map(definition, guests)] == definitions
    assert noise("imported") > 2 * CAP

    assert "\n    sudo vm-iopolicy top " in START
    status, screen = monitor_probe.on_a_terminal(host, 100, noisy.name)
    figures("top", f"\n{screen}")
    assert (status, re.search("db1|mail|web1", screen)[0]) == (0, noisy.name)

    figures("override", typed(host, "vm-iopolicy override"))
    figures("status", said := typed(host, "vm-iopolicy status"))
    assert re.search(r"web1 +io\.limit .* enforced", said)
    assert noise("overridden") == pytest.approx(CAP, rel=0.05)

    path, lines = re.search(r"```yaml\n# (\S+)\n(.*?)```", START, re.DOTALL).groups()
    with host.policy_change():
        host.write(path, host.read(path) + lines)
    observe.cli(host, "override", "--end", noisy.name)
    install(host, upgrade)
    assert observe.cli(host, "--version").stdout.split()[-1] == "99.0"
    assert re.search(r"web1 +io\.limit .* enforced", typed(host, "vm-iopolicy status"))
    assert noise("capped in its file, and upgraded") == pytest.approx(CAP, rel=0.05)

    typed(host, "apt purge", answer="y\n")
    assert not host.installed()
    assert noise("purged") > 2 * CAP
    assert [*map(definition, guests)] == definitions
    assert observe.host_state(host) == untouched
    if build is xen_guests:
        assert all(each.startswith("domain ") for each in xen_observe.remains(host))
