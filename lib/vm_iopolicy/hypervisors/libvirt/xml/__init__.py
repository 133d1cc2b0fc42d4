"""Reads and edits a libvirt domain's XML."""
