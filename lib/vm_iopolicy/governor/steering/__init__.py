"""Steering holds weights with caps, on storage that iocost cannot share. It does no I/O."""
