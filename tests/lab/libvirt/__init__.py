"""Tests on one libvirt host."""
