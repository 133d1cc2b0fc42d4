"""Two-tier volumes, iSCSI, and moving guests with their disks."""
