"""Reads and validates the policy files, and compiles them for the hooks."""
