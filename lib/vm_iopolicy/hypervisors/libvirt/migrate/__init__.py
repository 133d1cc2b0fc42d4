"""The libvirt side of a migration."""
