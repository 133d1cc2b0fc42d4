"""A Ceph cluster of one monitor and one OSD, without authentication. Both keep little in memory."""

from tests.lab.harness import extras
from tests.lab.harness.storage import Storage

PORT = 6789
FSID = "5a0c7e1e-0000-4000-8000-000000000001"
DATA = "/var/lib/ceph/lab"

SETTINGS = f"""
[global]
fsid = {FSID}
mon host = {{address}}
public addr = {{address}}
auth cluster required = none
auth service required = none
auth client required = none
run dir = /run
log to file = false
mon cluster log to file = false
# These plugins use instructions that the emulated CPU does not have.
osd erasure code plugins =
osd pool default size = 1
osd pool default pg autoscale mode = off
[mon]
mon data = {DATA}/mon
[osd]
osd data = {DATA}/osd
osd class update on start = false
# The default scheduler measures the device when it starts, and then limits the clients itself.
osd op queue = wpq
osd scrub load threshold = 0
# The images are so small that BlueStore would soon answer every read from its cache.
bluestore default buffered read = false
bluestore cache autotune = false
bluestore cache size = 64M
"""

START = f"""
mkdir -p {DATA}/mon {DATA}/osd
monmaptool --create --fsid {FSID} --addv lab "[v2:$address:3300,v1:$address:{PORT}]" {DATA}/map
ceph-mon --mkfs --id lab --monmap {DATA}/map
systemd-run --collect --unit=lab-store-mon ceph-mon --foreground --id lab
ln -s "$block" {DATA}/osd/block
ceph-osd --mkfs --no-mon-config --id 0 --osd-uuid {FSID}
printf '%s\\n' 'osd new {FSID}' "osd pool create $pool 8" | ceph
systemd-run --collect --unit=lab-store-osd ceph-osd --foreground --id 0
"""


def start(server: Storage, block: str, pool: str) -> None:
    """Create a cluster with one pool, whose OSD is on the block device."""
    extras.install_ceph(server)
    address = f"192.0.2.{server.hardware.number}"
    server.write("/etc/ceph/ceph.conf", SETTINGS.format(address=address))
    server.run(f"address={address} block={block} pool={pool}\n{START}", timeout=900)
