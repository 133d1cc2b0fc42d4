"""The driver for Xen domains, under xl or libvirt's libxl driver. Start at `driver`."""

BLOCK_SCRIPT = "block-iopolicy"
