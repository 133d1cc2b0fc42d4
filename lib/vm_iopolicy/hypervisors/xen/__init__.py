"""Xen, under xl or libvirt's libxl driver."""

BLOCK_SCRIPT = "block-iopolicy"
