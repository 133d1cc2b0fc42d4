"""Moves a guest and its local disks to another host.

`worker` runs on the source and controls both hosts. `runner` asks `decision` which steps to take,
and `steps` performs them with a `Source` and a `Destination`. The `Destination` lives in
`peer_server` on the other host, which `transport` reaches through ssh.
"""

# The modes. DIRECT: the destination exports its new volume over iSCSI. VIA: the disks pass through
# a third machine's LUN. PLAIN: QEMU copies plain LVs.
DIRECT, VIA, PLAIN = "direct", "via", "plain"
# The places where a host can have the inner volume group: its own outer LV, or an iSCSI disk.
LOCAL, LUN = "local", "lun"

# libvirt's ports for migration, which a firewall between hypervisors usually lets through. They
# are tried from the last, because libvirt takes them from the first.
PORTS = range(49215, 49151, -1)
