"""libvirt with QEMU."""
