"""Inspects and configures block devices and disk images."""
