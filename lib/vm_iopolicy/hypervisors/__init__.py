"""The drivers for libvirt and Xen. Each supplies only what differs between the two."""
