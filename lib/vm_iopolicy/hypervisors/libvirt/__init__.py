"""The driver for QEMU domains under libvirt. Start at `driver`."""

# Of our element in a domain's <metadata>.
NAMESPACE = "urn:vm-iopolicy:originals"
