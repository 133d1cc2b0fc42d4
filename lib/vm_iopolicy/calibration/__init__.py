"""Measuring a disk, on scratch space of our own, for iocost's model."""
