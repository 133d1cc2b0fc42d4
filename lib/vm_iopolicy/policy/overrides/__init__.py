"""Temporary settings that take precedence over a domain's policy files."""
