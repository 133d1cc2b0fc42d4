"""Tests on one Xen host."""
