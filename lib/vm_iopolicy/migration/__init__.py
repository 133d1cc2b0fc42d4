"""Moving a guest and its local disks to another host. The source drives both hosts."""

# The destination exports its volume; a third machine's LUN is used; or QEMU copies plain LVs.
DIRECT, VIA, PLAIN = "direct", "via", "plain"
# Where a host's inner volume group rests: on its own outer LV, or on an iSCSI disk.
LOCAL, LUN = "local", "lun"
