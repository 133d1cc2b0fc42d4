"""Fake kernels, hypervisors and hosts for the unit tests."""
