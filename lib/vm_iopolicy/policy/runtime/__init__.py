"""Resolves a domain's policy from the compiled policy. It imports no third-party module."""
