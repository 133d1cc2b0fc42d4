"""Reads and writes cgroups."""
