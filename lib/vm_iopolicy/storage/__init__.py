"""Two-tier LVM volumes, and the mirrors and iSCSI connections that move them between hosts."""
