"""libvirt with QEMU."""

# Of our element in a domain's <metadata>.
NAMESPACE = "urn:vm-iopolicy:originals"
