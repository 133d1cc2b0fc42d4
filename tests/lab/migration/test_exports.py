"""What the destination offers to the network during a migration."""

import pytest

from tests.lab.harness.migration import WritingGuest
from tests.lab.harness.observe import cli
from tests.lab.migration import crashes

# Prints each address at which a port of libvirt's range is open, until a file appears.
WATCH_PORTS = """
rm -f /run/enough
until [ -e /run/enough ]; do
    ss --listening --tcp --numeric --no-header 'sport >= :49152 and sport <= :49215'
    sleep 0.5
done >/run/listeners 2>&1 </dev/null &
"""


def test_qemu_listens_only_on_the_address_of_the_migration(cluster):
    destination = cluster[1]
    writer = WritingGuest(cluster, plain=True)
    writer.guest.virsh("start", "--paused")
    destination.run(WATCH_PORTS)
    try:
        writer.migrate("--bandwidth", "16MB/s")
    finally:
        destination.run(["touch", "/run/enough"])
    listeners = {line.split()[3] for line in destination.read("/run/listeners").splitlines()}
    # One is for the memory, and one for the disks.
    assert listeners == {"192.0.2.2:49152", "192.0.2.2:49153"}


@pytest.mark.release
def test_the_export_asks_for_flushes_instead_of_fua(cluster):
    source = cluster[0]
    writer = WritingGuest(cluster)
    cgroup = crashes.freeze_at(writer, "extend")
    lun = "/sys/class/iscsi_session/*/device/target*/*/block/*/queue"
    found = source.run(f"cat {lun}/write_cache {lun}/fua").stdout.splitlines()
    source.run(f"echo 1 >{cgroup}/cgroup.kill")
    cli(source, "migrate", "--abort", "mover")
    assert found == ["write back", "0"]
