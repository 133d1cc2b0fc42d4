"""As many guests as a real host has. They stay paused, since the emulator could not run them."""

import json
import time

import pytest

from tests.lab.harness.observe import HOST_WITH_MODEL, cli, configure

GUESTS = 80
KERNEL_DEFAULT, REQUESTS_A_RING = 65536, 1024
# With no kernel and few devices, a start takes the emulator less time.
DOMAIN = """<domain type='kvm'><name>{name}</name><memory unit='MiB'>16</memory>
<os><type arch='x86_64' machine='pc'>hvm</type></os><seclabel type='none'/>
<devices><controller type='usb' model='none'/><memballoon model='none'/>
<disk type='file' device='disk'><driver name='qemu' type='raw' {driver}/>
<source file='{folder}/disk-{name}'/><target dev='vda' bus='virtio'/></disk></devices></domain>"""
COUNT_RINGS = 'for name; do grep -cF "/[aio]" "/proc/$(cat /run/libvirt/qemu/$name.pid)/maps"; done'


def define(host, names, driver=""):
    for name in names:
        host.write(f"/tmp/{name}.xml", DOMAIN.format(name=name, driver=driver, folder=host.files))
    host.run(["truncate", "--size=1M", *(f"{host.files}/disk-{name}" for name in names)])
    host.run(["virsh", "; ".join(f"define /tmp/{name}.xml" for name in names)])


def rings(host, names):
    found = host.run(["sh", "-c", COUNT_RINGS, "sh", *names], check=False)
    return [int(count) for count in found.stdout.split()]


@pytest.mark.matrix
@pytest.mark.timeout(5400)
def test_eighty_guests_start_and_all_use_native_aio(lab, release, figures):
    host = lab.host(cpus=2, memory=6144, disk_iops=0)
    host.install()
    host.disk(backing="file", size=1)  # This mounts the file system for the images.
    names = [f"web{number}" for number in range(GUESTS)]
    define(host, names)
    define(host, ["unmanaged"], "cache='none' io='native'")
    with host.policy_change(timeout=600):
        configure(host, wait=False, settings=HOST_WITH_MODEL, web="match: web*\nprofile: general")
    cli(host, "apply")
    assert int(host.read("/proc/sys/fs/aio-max-nr")) == KERNEL_DEFAULT

    began = time.monotonic()
    start = ["xargs", "--max-procs=3", "--max-args=1", "virsh", "start", "--paused"]
    host.run(start, stdin="\n".join(names), timeout=3600)
    figures("seconds to start them all", time.monotonic() - began)
    in_use, held = int(host.read("/proc/sys/fs/aio-nr")), rings(host, names)
    figures("fs.aio-nr, and the fewest and most rings of a QEMU", (in_use, min(held), max(held)))
    assert set(host.run("virsh list --state-paused --name").stdout.split()) == set(names)
    assert len(held) == GUESTS and min(held) >= 1
    assert in_use == REQUESTS_A_RING * sum(held) > KERNEL_DEFAULT
    assert not host.run("grep -l 'falling back' /var/log/libvirt/qemu/*.log || true").stdout
    domains = json.loads(cli(host, "status", "--json").stdout)["domains"]
    assert len(domains) == GUESTS
    assert {each["state"] for domain in domains for each in domain["settings"]} == {"enforced"}

    # Under the kernel's own limit, one more guest would have gone without.
    host.write("/proc/sys/fs/aio-max-nr", str(KERNEL_DEFAULT))
    result = host.run(["virsh", "start", "--paused", "unmanaged"], check=False)
    if release == 12:
        assert "Unable to use native AIO" in result.stderr
    else:
        assert rings(host, ["unmanaged"]) == [0]
