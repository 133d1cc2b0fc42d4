"""Measures the hook, `check` and the service, and compares them with the start of Python."""
