"""The Xen side of a migration."""
