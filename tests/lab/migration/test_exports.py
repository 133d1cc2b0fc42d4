"""What the destination offers to the network during a migration."""

from contextlib import contextmanager
from ipaddress import ip_address

import pytest

from tests.lab.harness import emulator
from tests.lab.harness.migration import WritingGuest
from tests.lab.harness.observe import cli
from tests.lab.migration import crashes
from vm_iopolicy.storage import wireguard

LISTENERS = "ss --listening --tcp --numeric --no-header"
WATCH_PORTS = f"""
rm -f /run/enough
until [ -e /run/enough ]; do {LISTENERS}; sleep 0.5; done >/run/listeners 2>&1 </dev/null &
"""
# Every block of the journal begins with the first, and only the guest's memory has the second.
MARKERS = (b"LAB-JRNL", b"Linux version")


def addresses(listeners):
    return {line.split()[3] for line in listeners.splitlines()}


@contextmanager
def captured(host, other):
    """Yield a file in which the emulator records both directions of the link."""
    path, link = host.directory / "link.pcap", emulator.link_name(other.hardware.number)
    host.qmp("object-add", id="capture", netdev=link, file=str(path), **{"qom-type": "filter-dump"})
    try:
        yield path
    finally:
        host.qmp("object-del", id="capture")


@pytest.mark.release
def test_the_link_shows_neither_disks_nor_memory(cluster, figures):
    writer = WritingGuest(cluster, kinds=["two-tier", "overlay"], size=16).start()
    counts = []
    # The way back shows that the capture would have found the markers.
    for flags in ((), ("--no-encryption",)):
        with captured(*cluster) as path:
            writer.migrate(*flags)
        capture = path.read_bytes()
        counts.append([capture.count(marker) for marker in MARKERS])
        figures("MiB captured, and markers", (len(capture) >> 20, counts[-1]))
        assert len(capture) > 32 << 20
        writer.check()
        writer.write()
    assert counts[0] == [0, 0] and all(counts[1])


def test_the_only_new_port_is_inside_the_encrypted_link(cluster):
    destination = cluster[1]
    writer = WritingGuest(cluster, kinds=["two-tier", "lv"]).start()
    before = addresses(destination.run(LISTENERS).stdout)
    destination.run(WATCH_PORTS)
    try:
        writer.migrate("--bandwidth", "16MB/s")
    finally:
        destination.run(["touch", "/run/enough"])
    (portal,) = addresses(destination.read("/run/listeners")) - before
    assert ip_address(portal.removesuffix(":3260")) in wireguard.ADDRESSES


@pytest.mark.release
def test_the_export_asks_for_flushes_instead_of_fua(cluster):
    source = cluster[0]
    writer = WritingGuest(cluster).start()
    cgroup = crashes.freeze_at(writer, "mirror")
    lun = "/sys/class/iscsi_session/*/device/target*/*/block/*/queue"
    found = source.run(f"cat {lun}/write_cache {lun}/fua").stdout.splitlines()
    source.run(f"echo 1 >{cgroup}/cgroup.kill")
    cli(source, "migrate", "--abort", "mover")
    assert found == ["write back", "0"]
