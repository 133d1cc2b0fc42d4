"""The driver for QEMU domains under libvirt. Start at `driver`."""

# Of our element in a domain's <metadata>.
NAMESPACE = "urn:vm-iopolicy:originals"
# Of the element that has the domain's tags.
TAGS_NAMESPACE = "urn:vm-iopolicy:tags"
# Of the element that records the service's caps on a running guest's disks.
CAPS_NAMESPACE = "urn:vm-iopolicy:caps"
